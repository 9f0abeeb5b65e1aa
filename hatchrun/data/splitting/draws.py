"""Seeded draws that are stratified by class.

Each takes optional `priorities`, a random number for each sample that is equal within a cluster.
They replace the seed, and the highest of each class are drawn first.
"""

import numpy as np

NEAR_ENOUGH = 0.8  # the fraction of its count at which a draw by priorities may end


def draw(
    labels: np.ndarray, count: int, seed: int, purpose: str, priorities: np.ndarray | None = None
) -> np.ndarray:
    """A mask of `count` samples, stratified by label. Each `purpose` has different random numbers.

    No class is drawn completely while another still has two samples left.
    """
    drawn = np.zeros(len(labels), bool)
    if count:
        order, _ = _stratified_order(labels, np.arange(len(labels)), seed, purpose, priorities)
        drawn[order[len(labels) - count :]] = True
    return drawn


def draw_clusters(
    labels: np.ndarray,
    clusters: np.ndarray,
    count: int,
    seed: int,
    purpose: str,
    train_only: np.ndarray,
    priorities: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of about `count` samples in whole clusters, stratified by label.

    One cluster of each class is never drawn, and neither is a cluster with a `train_only` sample.
    """
    if count == 0:
        return np.zeros(len(labels), bool)
    clusters = np.unique(clusters, return_inverse=True)[1]
    order, position = _stratified_order(labels, clusters, seed, purpose, priorities)
    sizes = np.bincount(clusters)
    position[clusters[train_only]] = 0
    queue = [cluster for cluster in order[::-1].tolist() if position[cluster] > 0]
    chosen, total = np.zeros(len(sizes), bool), 0

    if purpose == "test":
        # Large clusters could use up the count before every class is tested. So each class with
        # three or more clusters first gives one that holds at most half of its samples.
        turn = np.full(len(sizes), len(sizes))
        turn[queue] = np.arange(len(queue))
        for label in np.unique(labels):
            in_class, samples = np.unique(clusters[labels == label], return_counts=True)
            fit = in_class[(turn[in_class] < len(queue)) & (2 * samples <= samples.sum())]
            if len(in_class) > 2 and len(fit) and not chosen[in_class].any():
                chosen[fit[turn[fit].argmin()]] = True
        total = int(sizes[chosen].sum())
    for cluster in queue:
        # A cluster is taken if that brings the total nearer to the count.
        if not chosen[cluster] and total + sizes[cluster] / 2 <= count:
            chosen[cluster], total = True, total + sizes[cluster]
        elif not chosen[cluster] and priorities is not None and total >= NEAR_ENOUGH * count:
            break  # a small cluster from far down the queue would change sides as the set grows
    # Too many samples are better than none, and each half of the validation set needs a cluster.
    fewest = min(count, 2 if purpose == "validation" else 1)
    for cluster in queue:
        if 2 * total >= count and np.count_nonzero(chosen) >= fewest:
            break
        if not chosen[cluster] and 2 * sizes[cluster] <= len(labels):
            chosen[cluster], total = True, total + sizes[cluster]
    return chosen[clusters]


def _stratified_order(
    labels: np.ndarray, clusters: np.ndarray, seed: int, purpose: str, priorities: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The clusters in an order in which any stretch is a stratified sample, and their positions.

    Each class's clusters are spread evenly from 0 to 1, with one of them at exactly 0. A cluster
    that is in several classes takes its lowest position.
    """
    size, count = len(labels), clusters.max() + 1
    rng = np.random.default_rng([seed % 2**64, *purpose.encode()])
    shuffled, tie_break = rng.permutation(size)[:count], rng.random(size)
    if priorities is not None:
        first = np.unique(clusters, return_index=True)[1]
        shuffled, tie_break = priorities[first].argsort(stable=True).argsort(), np.sort(tie_break)
    pair_label, pair_group = np.divmod(np.unique(labels * size + shuffled[clusters]), size)
    rank = np.arange(len(pair_label)) - np.searchsorted(pair_label, pair_label)
    spread = np.where(rank == 0, 0, (rank + 0.5) / np.bincount(pair_label)[pair_label])
    position = np.ones(size)
    np.minimum.at(position, pair_group, spread)
    return np.lexsort((tie_break[shuffled], position[shuffled])), position[shuffled]


def sample(
    labels: np.ndarray, most: int | None, seed: int = 0, priorities: np.ndarray | None = None
) -> np.ndarray:
    """The indices of a stratified sample of at most `most` labels. Test sets use seed 0."""
    excess = 0 if most is None else max(len(labels) - most, 0)
    return np.flatnonzero(~draw(labels, excess, seed, "subset", priorities))
