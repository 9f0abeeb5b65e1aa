"""Finding repeated shots: pictures of one object under another light, or from another angle.

No fixed distance suits every set. So two pictures are linked when their features are much closer
to each other than either is to its other neighbours. Look-alikes have many neighbours that are
equally close, and stay apart.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from hatchrun.data.splitting.separation import linked
from hatchrun.utils.bars import Bar

if TYPE_CHECKING:
    from hatchrun.data.batches import BatchSource

type Links = tuple[np.ndarray, np.ndarray]  # the indices of the two samples of each pair

VERSION = 1  # raise it when the same pictures and backbone would give other neighbours
# Two pictures are linked if their distance is under this fraction of the distance from either to
# its neighbour of this rank. The second entry finds objects with dozens of shots.
FRACTIONS = {20: 0.65, 60: 0.3}
# A class needs two clusters to train on, one to hold out and one to test on. So links never join
# more than a quarter of a class, nor more than a tenth of a large set.
CLASS_FRACTION, SET_FRACTION = 1 / 4, 1 / 10
TIGHTENINGS = 0.8, 0.6, 0  # the factors on the limit, for a cluster that is too large
# Two named groups are joined only if this fraction of either is linked to the other.
GROUP_FRACTION = 1 / 4


class Backbone(Protocol):
    """A pretrained network that describes pictures."""

    @property
    def digest(self) -> str: ...

    def features(self, source: BatchSource) -> np.ndarray:
        """One vector for each picture."""


class Neighbours(NamedTuple):
    """Each picture's nearest others, the nearest first. Both arrays are [pictures, neighbours]."""

    indices: np.ndarray
    distances: np.ndarray


def nearest(features: np.ndarray) -> Neighbours:
    """By the cosine distance between standardised `features`, which has a row for each picture."""
    x = features - features.mean(axis=0, dtype=np.float64).astype(np.float32)
    deviation = x.std(axis=0)
    x /= deviation + 0.1 * deviation.mean() + 1e-12  # a constant feature's noise must stay small
    x /= np.linalg.norm(x, axis=1, keepdims=True) + 1e-12
    shape = len(x), min(max(FRACTIONS), len(x) - 1)
    found = Neighbours(np.empty(shape, np.int32), np.empty(shape, np.float32))
    for start in Bar(range(0, len(x), 256), "Finding repeated shots", delay=1):
        rows = slice(start, start + 256)
        distances = np.maximum(1 - x[rows] @ x.T, 0)
        np.fill_diagonal(distances[:, rows], np.inf)
        best = distances.argpartition(shape[1])[:, : shape[1]]
        distances = np.take_along_axis(distances, best, 1)
        order = np.lexsort((best, distances))
        found.indices[rows] = np.take_along_axis(best, order, 1)
        found.distances[rows] = np.take_along_axis(distances, order, 1)
    return found


def link(
    neighbours: Neighbours,
    samples: np.ndarray,
    labels: np.ndarray,
    clusters: np.ndarray,
    named: np.ndarray,
) -> Links:
    """The pairs of samples that are repeated shots, and not yet in one cluster.

    Args:
        neighbours: The result of `nearest`.
        samples: For each of its pictures, the index of a sample that has that picture.
        labels: Each sample's class. Shots of one object need not have the same.
        clusters: Each sample's cluster, from its copies and its named group.
        named: Whether each sample is in a named group.
    """
    closeness = _closeness(neighbours, labels[samples])
    a, ranks = np.nonzero(closeness < 1)
    a, b, closeness = samples[a], samples[neighbours.indices[a, ranks]], closeness[a, ranks]
    kept = (clusters[a] != clusters[b]) & _overrule_names(a, b, clusters, named)
    for factor in TIGHTENINGS:
        too_large = _too_large(linked(clusters, a[kept], b[kept]), labels, samples)
        kept &= ~too_large[a] | (closeness < factor)
    return a[kept], b[kept]


def _closeness(neighbours: Neighbours, labels: np.ndarray) -> np.ndarray:
    """Each distance as a fraction of the most that would link the pair."""
    indices, distances = neighbours
    closeness = np.full(distances.shape, np.inf)
    # The neighbour that sets the scale must not lie beyond a small class, or all of that class
    # would seem to be one object.
    furthest = np.maximum(np.bincount(labels)[labels] * CLASS_FRACTION, 2).astype(int)
    for rank, fraction in FRACTIONS.items() if distances.size else ():
        column = np.minimum(furthest, min(rank, distances.shape[1])) - 1
        scale = distances[np.arange(len(distances)), column]
        limit = fraction * np.minimum(scale[:, None], scale[indices])
        closeness = np.minimum(closeness, (distances + 1e-6) / (limit + 1e-12))
    return closeness


def _overrule_names(
    a: np.ndarray, b: np.ndarray, clusters: np.ndarray, named: np.ndarray
) -> np.ndarray:
    """False for a stray link between two named groups, which would otherwise all chain up."""
    count, sizes = len(clusters), np.bincount(clusters)
    sample, other = np.divmod(np.unique([a * count + clusters[b], b * count + clusters[a]]), count)
    pairs, samples = np.unique(clusters[sample] * count + other, return_counts=True)
    joined = pairs[samples >= GROUP_FRACTION * sizes[pairs // count]]
    either = clusters[a] * count + clusters[b], clusters[b] * count + clusters[a]
    return ~(named[a] & named[b]) | np.isin(either, joined).any(axis=0)


def _too_large(joined: np.ndarray, labels: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """For each sample, whether its `joined` cluster has too many pictures to be one object."""
    ids, labels = joined[samples], labels[samples]
    _, pair, in_class = np.unique(
        ids * (labels.max() + 1) + labels, return_inverse=True, return_counts=True
    )
    large = in_class[pair] > np.maximum(CLASS_FRACTION * np.bincount(labels)[labels], 2)
    large |= np.bincount(ids)[ids] > max(SET_FRACTION * len(ids), max(FRACTIONS))
    return np.isin(joined, ids[large])
