"""What calibration and scoring start from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hatchrun.clusters import numbered

UNMEASURED = -np.inf  # in place of a distance. Such a sample is never unfamiliar.


class Outputs(NamedTuple):
    """An ensemble's uncalibrated outputs on N samples that it was not trained on."""

    pooled: np.ndarray  # [N, ...]: the members' mean. For labels, the log of mean probabilities.
    targets: np.ndarray  # [N, ...]
    distances: np.ndarray | None = None  # [N], to the training set in feature space
    # The variance between the members. For classes, their mutual information in nats.
    disagreement: np.ndarray = np.zeros(0)
    members: Sequence[Any] | np.ndarray = ()  # M of them, whose slices are like those of `pooled`
    # [N]: equal for copies and within a group. All the splits of a task have one numbering.
    clusters: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> Outputs:
        """Some of the samples, without `members`."""
        columns = self._replace(members=())._asdict().items()
        return Outputs(**{k: x if x is None or not len(x) else x[rows] for k, x in columns})


class OutOfFold(NamedTuple):
    """Under cross-fitting, the outputs on training samples of the members that left them out."""

    outputs: Outputs
    rows: np.ndarray  # [N]: which of the training samples they are
    members: int  # in the ensemble


def joined(*halves: Outputs | None) -> Outputs | None:
    """The samples of all the halves that exist, without `disagreement` and `members`."""
    if not (present := [half for half in halves if half is not None]):
        return None

    def of_all(field: str) -> np.ndarray | None:
        arrays = [getattr(half, field) for half in present]
        return None if any(each is None for each in arrays) else np.concatenate(arrays)

    pooled = np.concatenate([half.pooled for half in present])
    targets = np.concatenate([half.targets for half in present])
    return Outputs(pooled, targets, of_all("distances"), clusters=of_all("clusters"))


def stored_clusters(clusters: np.ndarray | None) -> tuple[int, ...]:
    """Clusters as a calibration holds them: empty if every sample is alone."""
    index = numbered(clusters, 0)
    return tuple(index.tolist()) if len(index) > len(np.unique(index)) else ()


def read_clusters(stored: tuple[int, ...], count: int) -> np.ndarray:
    return np.array(stored) if stored else np.arange(count)
