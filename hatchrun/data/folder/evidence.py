"""What the pictures show about a column or a level of folders that might name groups.

Each candidate is given as a number for each image, which is -1 for an image that it leaves out.
"""

import statistics
from dataclasses import dataclass

import numpy as np

from hatchrun.data.splitting.separation import join

# A typical class needs two groups to train on, one to hold out and one to test on.
FEWEST_GROUPS = 4
MANY_GROUPS = 20  # in a typical class; this many are not kinds of it, however large they are
# Groups are alike if an image's nearest neighbour is in its own group this many times as often as
# by chance, and for at least this fraction of the images.
TIMES_CHANCE = 3
LEAST_FRACTION = 0.1
FEWEST_MATCHES = 8
# The most images to compare, and the most from one group.
SAMPLE, SAMPLE_OF_GROUP = 3000, 30


@dataclass(frozen=True)
class Evidence:
    labels: np.ndarray  # each image's class
    prints: np.ndarray  # each image's fingerprint

    def per_class(self, ids: np.ndarray) -> int:
        """How many groups a typical class has, of the classes that have more than one."""
        pairs = np.unique(np.stack([self.labels, ids])[:, ids >= 0], axis=1)
        counts = np.bincount(pairs[0]).tolist()
        return statistics.median_high([count for count in counts if count > 1] or [1])

    def are_many_and_small(self, ids: np.ndarray) -> bool:
        """Whether they could be patients or bursts, unlike a few large clinics or grades."""
        sizes = sizes_of(ids)
        if not len(sizes) or sizes.max() < 2 or 4 * sizes.max() > len(ids):
            return False
        per_class = self.per_class(ids)
        outnumber_images = len(sizes) >= max(np.median(sizes), 2 * FEWEST_GROUPS)
        return per_class >= MANY_GROUPS or (per_class >= FEWEST_GROUPS and outnumber_images)

    def share_a_class(self, ids: np.ndarray, always: bool = False) -> bool:
        """Whether a group's images have one class, always or nearly, and far beyond chance."""
        rows = np.flatnonzero(ids >= 0)
        rows = rows[np.argsort(ids[rows], kind="stable")]
        together = ids[rows[1:]] == ids[rows[:-1]]
        differ = (self.labels[rows[1:]] != self.labels[rows[:-1]])[together]
        chance = 1 - np.square(np.bincount(self.labels) / len(ids)).sum()
        most = 0 if always else chance / 5
        return bool(chance * len(differ) >= FEWEST_MATCHES and differ.mean() <= most)

    def look_alike(
        self, ids: np.ndarray, known: np.ndarray | None = None, ordered: bool = False
    ) -> bool:
        """Whether an image's nearest neighbour is in its group far more often than by chance.

        Args:
            ids: The candidate.
            known: Groups that are already kept together. Likeness within them does not count.
            ordered: Whether the ids are the ranks of numbers. If the next number's images are as
                alike as its own, the column measures something, such as an angle or an age.
        """
        rows = self._sample(ids)
        if len(rows) < FEWEST_MATCHES:
            return False
        copies = np.unique(self.prints["hash"][rows], return_inverse=True)[1]
        apart = copies if known is None else join(copies, known[rows])
        ids, labels = ids[rows], self.labels[rows]
        allowed = apart[:, None] != apart
        pixels = _features(self.prints["thumbnail"][rows])
        nearest = np.where(allowed, pixels @ pixels.T, -2).argmax(axis=1)
        mates = allowed & (ids[:, None] == ids)
        matches = mates[np.arange(len(rows)), nearest].sum()
        # Chance is judged within the neighbour's class, so that following the class counts for
        # nothing.
        pool = allowed & (labels[nearest, None] == labels)
        chance = ((pool & mates).sum(axis=1) / np.maximum(pool.sum(axis=1), 1)).sum()
        possible = mates.any(axis=1).sum()
        if ordered and 2 * (np.abs(ids[nearest] - ids) == 1).sum() > matches:
            return False
        # A few large groups match so often by chance that a multiple of it is out of reach.
        needed = min(TIMES_CHANCE * chance, (chance + possible) / 2)
        margin = max(4 * np.sqrt(chance), LEAST_FRACTION * possible, FEWEST_MATCHES)
        return bool(matches >= max(needed, chance + margin))

    def _sample(self, ids: np.ndarray) -> np.ndarray:
        """Some images of as many groups as fit, chosen by their contents and not their names."""
        groups: dict[int, list[int]] = {}
        order = np.argsort(self.prints["hash"], kind="stable")
        for row, group in zip(order.tolist(), ids[order].tolist(), strict=True):
            if group >= 0:
                groups.setdefault(group, []).append(row)
        rows = [row for each in groups.values() for row in each[:SAMPLE_OF_GROUP]]
        return np.array(rows[:SAMPLE], np.int64)


def sizes_of(ids: np.ndarray) -> np.ndarray:
    return np.unique(ids[ids >= 0], return_counts=True)[1]


def merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The groups that keep both those of `a` and those of `b` together."""
    return np.where((a >= 0) | (b >= 0), join(join(np.arange(len(a)), a), b), -1)


def _features(thumbnails: np.ndarray) -> np.ndarray:
    """Each thumbnail at half its size, as a vector whose products are correlations."""
    count, side = len(thumbnails), thumbnails.shape[1] // 2
    halved = thumbnails.reshape(count, side, 2, side, 2).mean(axis=(2, 4), dtype=np.float32)
    pixels = halved.reshape(count, -1) - halved.mean(axis=(1, 2))[:, None]
    return pixels / (np.linalg.norm(pixels, axis=1, keepdims=True) + 1e-9)
