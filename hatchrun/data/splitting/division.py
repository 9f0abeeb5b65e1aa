"""The second step of splitting: drawing the test set, the held-out set and its two halves."""

from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

import numpy as np

from hatchrun.data.splitting import draws
from hatchrun.data.splitting.keys import Keys, lowest, scrambled, side_priorities
from hatchrun.data.splitting.separation import TEST, TRAIN, VAL, Separation
from hatchrun.utils.errors import HatchrunError

TEST_FRACTION = 0.2
ENOUGH_HELD_OUT = 100
MOST_HELD_OUT = 5000
FEWEST_TO_TRAIN = 2  # BatchNorm has no statistics for one sample


class TooFewClusters(HatchrunError):
    """A split cannot be made of whole clusters. The caller adds the remedy to the message."""


class Division(NamedTuple):
    """The indices of each split's samples. All those of one split come from one given split."""

    train: np.ndarray
    tuning: np.ndarray
    conformal: np.ndarray
    test: np.ndarray


def tenth(samples: int) -> int:
    return min(samples // 10, MOST_HELD_OUT)


def fifth_then_tenth(samples: int) -> int:
    """How many samples to hold out. A tenth of a small set would be too few to calibrate on."""
    return max(min(samples // 5, ENOUGH_HELD_OUT), tenth(samples))


def divide(
    labels: np.ndarray,
    given: np.ndarray,
    separation: Separation | None,
    validation: int | None,
    seed: int,
    subset: int | None = None,
    *,
    needs_test: bool = False,
    order: np.ndarray | None = None,
    keys: Keys | None = None,
    default: Callable[[int], int] = fifth_then_tenth,
) -> Division:
    """Draw the splits that the user did not give, stratified by label and in whole clusters.

    Args:
        labels: Each sample's class. Equal labels turn stratification off.
        given: The split that the user gave each sample.
        separation: The result of `separate`, or None to treat all the samples as independent.
        validation: How many samples to hold out, or None for the default.
        seed: Chooses the samples.
        subset: The most samples to use in each split, for a short run.
        needs_test: Whether to draw a test set if none was given.
        order: The order in which to take the samples. The test set is always in ascending order.
        keys: With these, a sample keeps its side when other samples come or go.
        default: How many to hold out of a given number of training samples.
    """
    rows = np.arange(len(labels)) if order is None else order
    rows = rows[separation.usable[rows]] if separation else rows
    train, val, test = (rows[given[rows] == split] for split in (TRAIN, VAL, TEST))
    needs_test = needs_test and not len(test)

    def shortened(rows: np.ndarray, most: int | None, seed: int = seed) -> np.ndarray:
        priorities = scrambled(keys.contents[rows], seed, "subset") if keys and most else None
        return rows[draws.sample(labels[rows], most, seed, priorities)]

    def set_aside(rows: np.ndarray, count: int, purpose: str) -> tuple[np.ndarray, np.ndarray]:
        # The halves are not stratified, because conformal coverage assumes a plain random sample.
        strata = np.zeros_like(rows) if purpose == "halves" else labels[rows]
        if separation is None:
            drawn = draws.draw(strata, count, seed, purpose)
        else:
            clusters, train_only = separation.clusters[rows], separation.conflicts[rows]
            priorities = _priorities(keys, rows, clusters, seed, purpose) if keys else None
            drawn = draws.draw_clusters(
                strata, clusters, count, seed, purpose, train_only, priorities
            )
            # A held-out set that cannot be halved is no error, since it can still be tuned on.
            if purpose != "halves" and drawn.sum() < count / 4:
                _refuse_if_clustered(clusters, count, purpose)
        return rows[~drawn], rows[drawn]

    if needs_test and not len(val):
        train, test = set_aside(train, round(len(train) * TEST_FRACTION), "test")
    train = shortened(train, subset)
    if not len(val):
        # A sample of each class must remain. But a tenth is always allowed, even in a tiny subset.
        needed = max(len(np.unique(labels[train])), FEWEST_TO_TRAIN)
        most = max(len(train) - needed, tenth(len(train)))
        train, val = set_aside(train, _count(validation, default(len(train)), most), "validation")
    elif needs_test:
        half, most = min(len(val) // 2, MOST_HELD_OUT), len(val) - len(np.unique(labels[val]))
        test, val = set_aside(val, _count(validation, half, most), "validation")
    else:
        val = shortened(val, _count(validation, len(val), len(val)))
    val = shortened(val, subset)
    tuning, conformal = set_aside(val, len(val) // 2, "halves")
    return Division(train, tuning, conformal, np.sort(shortened(test, subset, seed=0)))


def locate[T: Sized](sources: Sequence[T], rows: np.ndarray) -> tuple[T, np.ndarray]:
    """Which of the given splits holds one split of a `Division`, and the indices within it."""
    starts = np.cumsum([0, *map(len, sources)])
    index = np.searchsorted(starts, rows[0], "right") - 1 if len(rows) else 0
    return sources[index], rows - starts[index]


def _priorities(
    keys: Keys, rows: np.ndarray, clusters: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    if purpose == "halves":
        # These depend on the held-out pictures alone, so that a list of those repeats the halves.
        return scrambled(lowest(keys.contents[rows], clusters), 0, purpose)
    # The test set and the validation set are drawn from one queue, in that order. When the test
    # set's boundary moves, it therefore takes samples that were held out, and not trained on.
    return side_priorities(keys, rows, clusters, seed)


def _count(validation: int | None, default: int, most: int) -> int:
    if validation is not None and validation > most:
        raise HatchrunError(
            f"validation={validation} is too many for this data. Use validation={most} or less."
        )
    return min(default, most) if validation is None else validation


def _refuse_if_clustered(clusters: np.ndarray, count: int, purpose: str) -> None:
    if (sizes := np.unique(clusters, return_counts=True)[1]).max() > 1:
        raise TooFewClusters(
            f"Cannot set {count:,} {purpose} samples aside: there are too few groups and sets of "
            f"copies, each of which must stay on one side. These {len(clusters):,} samples form "
            f"only {len(sizes):,}, the largest with {sizes.max():,} samples."
        )
