"""The kinds of target. Each is a subclass of `Target`, in a file of this folder."""

from hatchrun.targets.base import Target
from hatchrun.targets.classes import Classes, Prediction
from hatchrun.targets.multilabel import Labels, MultiLabel
from hatchrun.targets.regression import Estimate, Regression

KINDS: dict[str, type[Target]] = {kind.name: kind for kind in (Classes, MultiLabel, Regression)}

__all__ = [
    "KINDS",
    "Classes",
    "Estimate",
    "Labels",
    "MultiLabel",
    "Prediction",
    "Regression",
    "Target",
]
