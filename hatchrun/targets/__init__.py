"""The kinds of target. Each is a subclass of `Target`, in a file of this folder."""

from hatchrun.targets.base import Target
from hatchrun.targets.classes import Classes, Prediction
from hatchrun.targets.multilabel import MultiLabel
from hatchrun.targets.regression import Estimate, Regression

__all__ = ["Classes", "Estimate", "MultiLabel", "Prediction", "Regression", "Target"]
