"""How much evidence samples hold when they come in clusters, such as one patient's images.

`clusters` has a number for each sample, which is equal within a cluster. None means that the
samples are independent.
"""

import numpy as np

# A spread that was measured on few clusters may have missed the bad ones. So it is measured as if
# this many more clusters had been seen, whose samples all lie as far out as the furthest one.
_UNSEEN_CLUSTERS = 2


def numbered(clusters: np.ndarray | None, count: int) -> np.ndarray:
    """The clusters of `count` samples, numbered from 0 without gaps."""
    return np.arange(count) if clusters is None else np.unique(clusters, return_inverse=True)[1]


def cluster_count(clusters: np.ndarray | None, count: int) -> int:
    return count if clusters is None else len(np.unique(clusters))


def effective_count(clusters: np.ndarray | None, count: int) -> float:
    """How many independent samples these are worth if a cluster's samples are alike (Kish 1965).

    Clusters of equal size count once each. Unequal ones count less, since the large ones dominate.
    """
    sizes = np.bincount(numbered(clusters, count))
    return count**2 / float(sizes @ sizes) if count else 0.0


def design_effect(values: np.ndarray, clusters: np.ndarray | None) -> float:
    """By what factor clusters raise the variance of the mean of `values`, which are [N, ...].

    It is 1 if the samples of a cluster are unrelated, and the clusters' size if they are copies.
    """
    count, groups = len(values), cluster_count(clusters, len(values))
    if groups == count:
        return 1.0
    of_copies = count / effective_count(clusters, count)
    if groups == 1 or not np.isfinite(values).all() or not np.ptp(values, axis=0).any():
        return of_copies
    alone, together = _squared_deviations(values, clusters)
    unseen = _UNSEEN_CLUSTERS * alone.max()
    # Deviations from the samples' own mean are too small, and more so if a few clusters set it.
    together = together * (1 - 1 / count) / (1 - of_copies / count)
    return max(1.0, float((together.sum() + unseen * of_copies) / (alone.sum() + unseen)))


def interval_factor(values: np.ndarray, clusters: np.ndarray | None) -> float:
    """By what factor clusters widen the 95 % interval of the mean of `values`.

    Besides the design effect, it allows for a variance that rests on few clusters.
    """
    factor = design_effect(values, clusters) ** 0.5
    groups = cluster_count(clusters, len(values))
    if not (1 < groups < len(values) and np.isfinite(values).all() and np.ptp(values)):
        return factor
    from scipy.special import stdtrit  # the quantiles of t; slow to import

    # The degrees of freedom are about the number of terms that make up most of the variance.
    alone, together = (
        stdtrit(squares.sum() ** 2 / (squares @ squares) if squares.any() else groups - 1, 0.975)
        for squares in _squared_deviations(values, clusters)
    )
    return factor * max(1.0, float(together / alone))


def unseen_fraction(clusters: np.ndarray | None, count: int) -> float:
    """The further fraction of new inputs that clusters may hide from `count` samples.

    A kind of input that n independent samples all missed can still be 3 in n of new inputs, at
    95 % confidence. This is by how much that grows when the clusters' effective count replaces n.
    """
    return 3 / effective_count(clusters, count) - 3 / count


def _squared_deviations(
    values: np.ndarray, clusters: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The square of each sample's deviation from the mean, and of each cluster's total one."""
    deviations = (values - values.mean(0)).reshape(len(values), -1)
    index = numbered(clusters, len(values))
    totals = np.zeros((index.max() + 1, deviations.shape[1]))
    np.add.at(totals, index, deviations)
    return np.square(deviations).sum(1), np.square(totals).sum(1)
