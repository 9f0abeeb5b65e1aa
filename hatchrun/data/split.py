"""Seeded, stratified draws: a shortened run's images, the test images and the held-out ones."""

import numpy as np

from hatchrun.data.images import Splits
from hatchrun.data.pool import Pool
from hatchrun.errors import HatchrunError

TEST_SHARE = 0.2
MOST_HELD_OUT = 5000
FEWEST_TO_TRAIN = 2  # BatchNorm has no statistics for one image


def divide(
    pool: Pool, count: int, seed: int, purpose: str, *, stratify: bool = True, twins: bool = False
) -> tuple[Pool, Pool]:
    """Draw `count` images. Return the rest and the drawn, both in the pool's order.

    One image of each class is the last to be drawn. With `twins`, images with equal pixels stay
    on one side, so a few less than `count` may be drawn.
    """
    if count == 0:
        return pool, pool.take(slice(0))
    rng = np.random.default_rng([seed % 2**64, *purpose.encode()])
    labels = pool.labels if stratify else np.zeros(len(pool), np.int64)
    group = np.unique(pool.hashes, return_inverse=True)[1] if twins else np.arange(len(pool))
    group = rng.permutation(len(pool))[group]

    # Spread each class's groups evenly from 0 to 1: any stretch is then a stratified sample.
    pair_label, pair_group = np.divmod(np.unique(labels * len(pool) + group), len(pool))
    rank = np.arange(len(pair_label)) - np.searchsorted(pair_label, pair_label)
    spread = np.where(rank == 0, 0, (rank + 0.5) / np.bincount(pair_label)[pair_label])
    place = np.ones(len(pool))
    np.minimum.at(place, pair_group, spread)
    tie_break = rng.random(len(pool))

    order = np.lexsort((tie_break[group], place[group]))
    stays = np.isin(group, group[order[: len(pool) - count]])
    if twins:  # however many copies there are, no class loses its last image
        stays |= place[group] == 0
    return pool.take(stays), pool.take(~stays)


def split_off_test(pool: Pool, seed: int, *, twins: bool = False) -> tuple[Pool, Pool]:
    return divide(pool, round(len(pool) * TEST_SHARE), seed, "test", twins=twins)


def shorten(pool: Pool, subset: int | None, seed: int = 0) -> Pool:
    """At most `subset` of the images. Test sets keep the default seed, so that runs compare."""
    if subset is None:
        return pool
    if subset < FEWEST_TO_TRAIN:
        raise HatchrunError(
            f"task.subset={subset} is too few images. Use {FEWEST_TO_TRAIN} or more, "
            "or null for all of them."
        )
    return divide(pool, max(len(pool) - subset, 0), seed, "subset")[0]


def usual_validation(images: int) -> int:
    return min(MOST_HELD_OUT, images // 10)


def hold_out(pool: Pool, validation: int, seed: int, *, twins: bool = False) -> tuple[Pool, Pool]:
    """The images to train on, and `validation` held-out ones."""
    if validation < 0:
        raise HatchrunError(f"validation={validation} is negative. It is a number of images.")
    most = most_to_hold_out(pool)
    if validation > most:
        raise HatchrunError(
            f"validation={validation} leaves too few of the {len(pool):,} training images to "
            f"train on. Use validation={most} or less."
        )
    return divide(pool, validation, seed, "validation", twins=twins)


def most_to_hold_out(pool: Pool) -> int:
    """Leave one image a class. A very short run, with no more than that, may give up a tenth."""
    needed = max(len(np.unique(pool.labels)), FEWEST_TO_TRAIN)
    return max(len(pool) - needed, usual_validation(len(pool)))


def assemble(
    classes: list[str], train: Pool, held_out: Pool, test: Pool, seed: int, *, twins: bool = False
) -> Splits:
    # Not stratified: conformal coverage assumes that its images are a plain random sample.
    tuning, conformal = divide(
        held_out, len(held_out) // 2, seed, "halves", stratify=False, twins=twins
    )
    parts = train.images(), tuning.images(), conformal.images(), test.images()
    return Splits(classes, *parts, *train.mean_and_std())
