"""What a finished run knows, before it is scored and written to its folder."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hatchrun.inference.calibration import HeldOut


@dataclass(frozen=True)
class Outputs:
    """An ensemble's raw outputs on N images, as natural logarithms of probabilities."""

    log_probs: np.ndarray  # [N, K], pooled; over all samples, if the method samples
    member_log_probs: np.ndarray  # [M, N, K]
    mutual_information: np.ndarray  # [N], in nats


@dataclass(frozen=True)
class NetworkSummary:
    """One network that an ensemble needed, whether this run trained it or found it stored."""

    name: str  # "SeedNet", "member 1", ...
    key: str  # its folder in the store
    is_member: bool  # false for a SeedNet
    existed: bool  # trained before the ensemble was thought of, so left out of `extra_cost`
    widths: dict[str, int]
    epochs: float  # as trained; 0 for the user's own checkpoint, whose cost is unknown
    seconds: float
    parameters: int
    multiply_adds: int  # of one forward pass on one image
    history: list[dict[str, float]]  # epoch, loss, seconds; val_acc and val_nll if held out


@dataclass(frozen=True)
class Result:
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
    classes: list[str]
    labels: np.ndarray  # [N] of the test images
    test: Outputs
    single_log_probs: np.ndarray  # [N, K]: the SeedNet, or without one the first network, alone
    networks: list[NetworkSummary]
    unit_epochs: float  # `train.epochs`, the unit of cost
    unit_multiply_adds: int  # of one forward pass of the task's own, unwidened network
    train_images: int
    prediction_multiply_adds: int  # of the whole ensemble on one image
    ece_bins: int
    coverage: float  # the level at which conformal sets are reported
    # Held-out images: the first part may have stopped training and sets the temperature; the
    # second only sets conformal thresholds. Each is (pooled log_probs, labels); None if empty.
    tuning: HeldOut | None
    conformal: HeldOut | None
    test_images: Any = None  # indexable like uint8 [N, H, W, C]; None keeps them out of the report
    # Rows of: corruption, severity, source ("CIFAR-10-C" or "generated"), acc, nll, brier, ece.
    shift: list[dict[str, Any]] = field(default_factory=list)
    ood: tuple[str, Outputs] | None = (
        None  # the out-of-distribution set's name, and the outputs on it
    )
    features: list[np.ndarray] | None = None  # each member's [n, D] on the first n test images
