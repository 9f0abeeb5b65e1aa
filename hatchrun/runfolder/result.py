"""What a finished run knows, before it is scored and written to its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hatchrun.calibration.outputs import OutOfFold, Outputs

if TYPE_CHECKING:  # it loads PyTorch, which `hatchrun report` does without
    from hatchrun.targets import Target


class Suspect(NamedTuple):
    """An image whose label is likely wrong."""

    path: str
    label: str  # the one that it was given
    suggested_label: str
    score: float  # higher is more likely wrong


@dataclass(frozen=True)
class NetworkSummary:
    """One network that an ensemble needed, whether this run trained it or found it stored."""

    name: str  # "SeedNet", "member 1", ...
    key: str  # its folder in the store
    is_member: bool  # false for a SeedNet or a trunk
    existed: bool  # the user had it already, so it is left out of `extra_cost`
    widths: dict[str, int]
    epochs: float  # as trained; 0 for the user's own checkpoint, whose cost is unknown
    seconds: float
    parameters: int
    multiply_adds: int  # of one forward pass on one image
    history: list[dict[str, float]]  # epoch, loss, seconds; val_acc and val_nll if held out
    # The frozen first layers that all the networks share. They ran once over the images, which
    # counts as a third of an epoch, and the other networks' sizes leave them out.
    is_trunk: bool = False
    is_single: bool = False  # what the ensemble is compared with; if none is, the first


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What `run.json` takes from a `Result` as it is."""

    task: str
    method: str
    recipe: str
    ensemble_size: int  # 1 for vanilla
    seed: int
    # Every other setting that affects this run's results, by dotted key ("method.noise",
    # "widening", "budget", "train.epochs"), and "data", the digest of its images. A setting that
    # this method or recipe ignores is absent.
    settings: dict[str, Any]
    # The keys of `settings` whose values are not the defaults for this task, method and recipe.
    changed: list[str]
    shortened: bool  # fewer epochs or images than the task has
    classes: list[str]  # or the labels of multi-label targets; a regression has none
    train_images: int
    unit_epochs: float  # `train.epochs`, the unit of cost
    ece_bins: int
    coverage: float  # the level at which conformal sets are reported
    # The other settings that matter, for the tables' columns. They do not tell runs apart.
    defaults: dict[str, Any] = field(default_factory=dict)
    own_images: bool = False  # the user's, as opposed to a built-in data set
    notes: list[str] = field(default_factory=list)  # what the split grouped or left out
    # Rows of: corruption, severity, source ("CIFAR-10-C" or "generated"), acc, nll, brier, ece.
    shift: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Scored:
    """An ensemble's outputs on labelled images that it has not seen."""

    target: Target  # calibrated
    classes: list[str]
    test: Outputs
    coverage: float
    ece_bins: int = 15
    test_paths: list[str] | None = None
    train_counts: Sequence[int] | np.ndarray | None = None  # [K]: training images of each class

    @property
    def labels(self) -> np.ndarray:
        """Of the test images."""
        return self.test.targets


@dataclass(frozen=True, kw_only=True)
class Result(RunInfo, Scored):
    single: np.ndarray  # like `test.pooled`, of the network that the ensemble is compared with
    networks: list[NetworkSummary]  # each comes after its parent, and a trunk last
    unit_multiply_adds: int  # of one forward pass of the task's own, unwidened network
    prediction_multiply_adds: int  # of the whole ensemble on one image
    # The two halves of the held-out images, each None if it is empty, and what they gave.
    tuning: Outputs | None
    conformal: Outputs | None
    out_of_fold: OutOfFold | None = None
    test_images: Any = None  # indexable like uint8 [N, H, W, C]; None keeps them out of the report
    ood: tuple[str, Outputs] | None = None  # an out-of-distribution set's name and outputs
    features: list[np.ndarray] | None = None  # each member's [n, D] on the first n test images
    checked: frozenset[str] = frozenset()  # the paths whose labels the user has checked
    left_out: list[tuple[str, str]] = field(default_factory=list)  # path, reason
    split: list[tuple[str, str, int, str]] = field(default_factory=list)  # split.csv's rows
    # How `run.json` and the report show the paths that would name a group, such as a patient.
    masked_paths: dict[str, str] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)  # the likeliest first
    suspect_images: Any = None  # like `test_images`, in the order of `suspects`
