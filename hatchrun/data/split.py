"""Seeded, stratified draws: a shortened run's images, the test images and the held-out ones."""

import numpy as np

from hatchrun.data.images import Splits
from hatchrun.data.pool import Pool
from hatchrun.utils.errors import HatchrunError

TEST_SHARE = 0.2
MOST_HELD_OUT = 5000
FEWEST_TO_TRAIN = 2  # BatchNorm has no statistics for one image


def draw(
    labels: np.ndarray, count: int, seed: int, purpose: str, hashes: np.ndarray | None = None
) -> np.ndarray:
    """A mask of `count` images, stratified by label. One image of each class is the last to go.

    Given `hashes`, equal images are drawn together and no class loses its last one, so fewer than
    `count` may be drawn.
    """
    size = len(labels)
    if count == 0:
        return np.zeros(size, bool)
    rng = np.random.default_rng([seed % 2**64, *purpose.encode()])
    group = np.arange(size) if hashes is None else np.unique(hashes, return_inverse=True)[1]
    group = rng.permutation(size)[group]

    # Spread each class's groups evenly from 0 to 1: any stretch is then a stratified sample.
    pair_label, pair_group = np.divmod(np.unique(labels * size + group), size)
    rank = np.arange(len(pair_label)) - np.searchsorted(pair_label, pair_label)
    spread = np.where(rank == 0, 0, (rank + 0.5) / np.bincount(pair_label)[pair_label])
    place = np.ones(size)
    np.minimum.at(place, pair_group, spread)
    tie_break = rng.random(size)

    order = np.lexsort((tie_break[group], place[group]))
    drawn = ~np.isin(group, group[order[: size - count]])
    return drawn if hashes is None else drawn & (place[group] > 0)


def divide(
    pool: Pool, count: int, seed: int, purpose: str, *, stratify: bool = True
) -> tuple[Pool, Pool]:
    """The images that are left, and `count` drawn ones, both in the pool's order."""
    labels = pool.labels if stratify else np.zeros(len(pool), np.int64)
    drawn = draw(labels, count, seed, purpose, pool.hashes if pool.joins_twins else None)
    return pool.take(~drawn), pool.take(drawn)


def split_off_test(pool: Pool, seed: int) -> tuple[Pool, Pool]:
    return divide(pool, round(len(pool) * TEST_SHARE), seed, "test")


def sample(labels: np.ndarray, most: int | None, seed: int = 0) -> np.ndarray:
    """The places of a stratified `most` images, or of all. Test sets keep the default seed."""
    excess = 0 if most is None else max(len(labels) - most, 0)
    return np.flatnonzero(~draw(labels, excess, seed, "subset"))


def shorten(pool: Pool, subset: int | None, seed: int = 0) -> Pool:
    return pool.take(sample(pool.labels, subset, seed))


def usual_validation(images: int) -> int:
    return min(MOST_HELD_OUT, images // 10)


def hold_out(pool: Pool, validation: int | None, default: int, seed: int) -> tuple[Pool, Pool]:
    """The images to train on, and the held-out ones."""
    # Leave one image a class, though a very short run that has no more may give up a tenth.
    needed = max(len(np.unique(pool.labels)), FEWEST_TO_TRAIN)
    most = max(len(pool) - needed, usual_validation(len(pool)))
    if validation is None:
        validation = min(default, most)
    if validation > most:
        raise HatchrunError(
            f"validation={validation} leaves too few of the {len(pool):,} training images to "
            f"train on. Use validation={most} or less."
        )
    return divide(pool, validation, seed, "validation")


def assemble(classes: list[str], train: Pool, held_out: Pool, test: Pool, seed: int) -> Splits:
    # Not stratified: conformal coverage assumes that its images are a plain random sample.
    tuning, conformal = divide(held_out, len(held_out) // 2, seed, "halves", stratify=False)
    parts = train.images(), tuning.images(), conformal.images(), test.images()
    return Splits(classes, *parts, *train.mean_and_std())
