"""Dealing the training samples into folds, for cross-validation and for cross-fitting."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from hatchrun.data.splitting.division import Division, TooFewClusters
from hatchrun.data.splitting.separation import VAL, Separation

type Validation = int | Literal["folds"] | None  # the values of the setting `validation`

FOLDS = 5
NO_FOLD = -1  # such a sample is never left out


def deal(labels: np.ndarray, clusters: np.ndarray | None) -> np.ndarray:
    """Each sample's fold. A cluster stays in one, and each class is spread evenly over them.

    No fold gets more than half of a class, since too little would be left to learn it from. A
    cluster that fits nowhere gets `NO_FOLD`. The first fold has the most clusters.
    """
    clusters = np.arange(len(labels)) if clusters is None else clusters
    rows = np.argsort(clusters, kind="stable")
    members = np.split(rows, np.flatnonzero(np.diff(clusters[rows])) + 1)
    # The largest go first. Chance depends on a cluster's place, and not on how it was numbered.
    chance = np.random.default_rng(0).random(len(labels))
    members.sort(key=lambda rows: (-len(rows), chance[rows[0]]))
    totals = np.bincount(labels)
    folds = np.full(len(labels), NO_FOLD)
    counts, sizes = np.zeros((FOLDS, len(totals))), np.zeros(FOLDS)
    for rows in members:
        classes, added = np.unique(labels[rows], return_counts=True)
        fractions = ((counts[:, classes] + added) / totals[classes]).max(1)
        fold = np.lexsort((sizes, fractions))[0]
        if fractions[fold] <= 0.5:
            folds[rows] = fold
            counts[fold, classes] += added
            sizes[fold] += len(rows)
    dealt = np.array([folds[rows[0]] for rows in members])
    order = np.argsort(-np.bincount(dealt[dealt != NO_FOLD], minlength=FOLDS), kind="stable")
    return np.where(folds == NO_FOLD, NO_FOLD, np.argsort(order)[folds])


def are_enough(folds: np.ndarray) -> bool:
    """Whether at least half of the samples are in a fold."""
    return bool(2 * np.count_nonzero(folds != NO_FOLD) >= len(folds))


def fold_or_hold_out(
    divide: Callable[[int | None], Division],
    labels: np.ndarray,
    given: np.ndarray,
    separation: Separation | None,
    validation: Validation,
    prefers_folds: bool,
) -> tuple[Division, np.ndarray | None]:
    """The splits, and the training samples' folds if the members are to be cross-fitted.

    Args:
        divide: Draws the splits, and holds out so many samples: see `division.divide`.
        labels: Each sample's class.
        given: The split that the user gave each sample.
        separation: The samples' clusters, or None if they are independent.
        validation: The setting.
        prefers_folds: Whether folds are the default. They are not if the user gave held-out
            samples, or if the clusters are too few or too large for them.
    """
    has_own = VAL in (given[separation.usable] if separation else given)
    if validation != "folds" and (validation is not None or has_own or not prefers_folds):
        return divide(validation), None
    division = divide(None if has_own else 0)
    rows = division.train
    clusters = separation.clusters[rows] if separation else rows
    folds = deal(labels[rows], clusters)
    # The first fold sets the limit for unfamiliar inputs, which a single cluster cannot.
    if are_enough(folds) and (validation or len(np.unique(clusters[folds == 0])) > 1):
        return division, folds
    if validation is None:
        return divide(None), None
    raise TooFewClusters(
        "validation=folds needs more samples, or more groups and sets of copies. Each of those "
        "stays in one fold, and no fold may have more than half of a class."
    )
