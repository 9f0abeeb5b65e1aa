"""What calibration and scoring start from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Outputs(NamedTuple):
    """An ensemble's uncalibrated outputs on N samples that it was not trained on."""

    pooled: np.ndarray  # [N, ...]: the members' mean. For classes, the log of mean probabilities.
    targets: np.ndarray  # [N, ...]
    distances: np.ndarray | None = None  # [N], to the training set in feature space
    # The variance between the members. For classes, their mutual information in nats.
    disagreement: np.ndarray = np.zeros(0)
    members: Sequence[np.ndarray] | np.ndarray = ()  # [M, N, ...], each like `pooled`
    clusters: np.ndarray | None = None  # [N]: equal for copies and within a group
