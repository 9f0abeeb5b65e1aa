"""Seeded, stratified draws: the test set, the validation set, and the subset of a short run."""

import numpy as np

from hatchrun.data.images.arrays import Splits
from hatchrun.data.images.pool import Pool
from hatchrun.utils.errors import HatchrunError

TEST_SHARE = 0.2
MOST_HELD_OUT = 5000
FEWEST_TO_TRAIN = 2  # BatchNorm has no statistics for one image


def draw(labels: np.ndarray, count: int, seed: int, purpose: str) -> np.ndarray:
    """A mask of `count` images, stratified by label. One image of each class is drawn last."""
    drawn = np.zeros(len(labels), bool)
    if count:
        order, _ = _stratified_order(labels, np.arange(len(labels)), seed, purpose)
        drawn[order[len(labels) - count :]] = True
    return drawn


def draw_groups(
    labels: np.ndarray,
    groups: np.ndarray,
    count: int,
    seed: int,
    purpose: str,
    fixed: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of about `count` images in whole groups, stratified by label.

    Every class keeps one of its groups, and a group with a `fixed` image is never drawn.
    """
    if count == 0:
        return np.zeros(len(labels), bool)
    groups = np.unique(groups, return_inverse=True)[1]
    order, position = _stratified_order(labels, groups, seed, purpose)
    sizes = np.bincount(groups)
    if fixed is not None:
        position[groups[fixed]] = 0
    queue = [group for group in order[::-1].tolist() if position[group] > 0]
    chosen, total = np.zeros(len(sizes), bool), 0

    if purpose == "test":  # large groups could use up the count before each class has had a turn
        turn = np.full(len(sizes), len(sizes))
        turn[queue] = np.arange(len(queue))
        for label in np.unique(labels):
            own, images = np.unique(groups[labels == label], return_counts=True)
            fit = own[(turn[own] < len(queue)) & (2 * images <= images.sum())]
            if len(own) > 2 and len(fit) and not chosen[own].any():
                chosen[fit[turn[fit].argmin()]] = True
        total = int(sizes[chosen].sum())
    for group in queue:
        if not chosen[group] and total + sizes[group] / 2 <= count:  # it brings the total nearer
            chosen[group], total = True, total + sizes[group]
    # Rather too many images than none. The validation set needs a group for each of its halves.
    fewest = min(count, 2 if purpose == "validation" else 1)
    for group in queue:
        if 2 * total >= count and np.count_nonzero(chosen) >= fewest:
            break
        if not chosen[group] and 2 * sizes[group] <= len(labels):
            chosen[group], total = True, total + sizes[group]
    return chosen[groups]


def _stratified_order(
    labels: np.ndarray, groups: np.ndarray, seed: int, purpose: str
) -> tuple[np.ndarray, np.ndarray]:
    """The groups in an order in which any stretch is a stratified sample, and their positions.

    Each class's groups are spread evenly from 0 to 1, with one of them at exactly 0. A group that
    is in several classes takes its lowest position.
    """
    size, count = len(labels), groups.max() + 1
    rng = np.random.default_rng([seed % 2**64, *purpose.encode()])
    shuffled = rng.permutation(size)[:count]
    pair_label, pair_group = np.divmod(np.unique(labels * size + shuffled[groups]), size)
    rank = np.arange(len(pair_label)) - np.searchsorted(pair_label, pair_label)
    spread = np.where(rank == 0, 0, (rank + 0.5) / np.bincount(pair_label)[pair_label])
    position = np.ones(size)
    np.minimum.at(position, pair_group, spread)
    tie_break = rng.random(size)
    return np.lexsort((tie_break[shuffled], position[shuffled])), position[shuffled]


def divide(
    pool: Pool, count: int, seed: int, purpose: str, *, stratify: bool = True
) -> tuple[Pool, Pool]:
    """The images that are left, and `count` drawn ones, both in the pool's order."""
    labels = pool.labels if stratify else np.zeros(len(pool), np.int64)
    if (groups := pool.select(pool.groups)) is None:
        drawn = draw(labels, count, seed, purpose)
        return pool.take(~drawn), pool.take(drawn)
    drawn = draw_groups(labels, groups, count, seed, purpose, pool.select(pool.train_only))
    sizes = np.unique(groups, return_counts=True)[1]
    enough = min(count, 1) if purpose == "halves" else count / 4
    if drawn.sum() < enough and sizes.max() > 1:
        use = "conformal" if purpose == "halves" else purpose
        raise HatchrunError(
            f"Cannot set {count:,} {use} images aside: each group and each set of duplicates must "
            f"stay on one side, and these {len(pool):,} images form only {len(sizes):,}, the "
            f"largest with {sizes.max():,} images. Add images of other groups, or give your own "
            "train/, val/ and test/ folders, or hold none out with validation=0. If the groups "
            "mean nothing, use task.group_pattern='(.*)'. If different images were taken for "
            "duplicates, use task.near_duplicates=false."
        )
    return pool.take(~drawn), pool.take(drawn)


def split_off_test(pool: Pool, seed: int) -> tuple[Pool, Pool]:
    return divide(pool, round(len(pool) * TEST_SHARE), seed, "test")


def sample(labels: np.ndarray, most: int | None, seed: int = 0) -> np.ndarray:
    """The indices of a stratified sample of `most` images, or of all. Test sets use seed 0."""
    excess = 0 if most is None else max(len(labels) - most, 0)
    return np.flatnonzero(~draw(labels, excess, seed, "subset"))


def shorten(pool: Pool, subset: int | None, seed: int = 0) -> Pool:
    return pool.take(sample(pool.labels, subset, seed))


def usual_validation(images: int) -> int:
    """The default size of the validation set."""
    return min(MOST_HELD_OUT, images // 10)


def hold_out(pool: Pool, validation: int | None, default: int, seed: int) -> tuple[Pool, Pool]:
    """The images to train on, and the held-out ones."""
    # One image of each class must remain. But a tenth is always allowed, even in a tiny subset.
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
    """Halve the validation set, and compute the training images' statistics."""
    # Not stratified: conformal coverage assumes that its images are a plain random sample.
    tuning, conformal = divide(held_out, len(held_out) // 2, seed, "halves", stratify=False)
    parts = train.images(), tuning.images(), conformal.images(), test.images()
    return Splits(classes, *parts, *train.mean_and_std())
