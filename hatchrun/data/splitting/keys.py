"""Draws that last: each picture's place in a draw follows from its own hash.

A draw takes the clusters of each class in the order of their hashes. Adding pictures or correcting
labels leaves that order alone, and only moves the boundaries between the splits a little.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from hatchrun.utils.files import seed_from

_HIGHEST = np.uint64(2**64 - 1)


class Keys(NamedTuple):
    """Two uint64 values for each sample."""

    contents: np.ndarray  # from its picture
    names: np.ndarray  # from the name of its group, or 0 if it is in none

    @classmethod
    def of(cls, hashes: np.ndarray, groups: Sequence[str | None]) -> Keys:
        """`hashes` has 16 bytes for each picture, and `groups` the name of its group."""
        contents = np.ascontiguousarray(hashes).view(">u8")[::2].astype(np.uint64)
        texts = (x and x.casefold().encode(errors="backslashreplace") for x in groups)
        names = (xxhash.xxh3_64_intdigest(text) if text else 0 for text in texts)
        return cls(contents, np.fromiter(names, np.uint64))


def side_priorities(keys: Keys, rows: np.ndarray, clusters: np.ndarray, seed: int) -> np.ndarray:
    """For each of `rows`, a uniform random number from its cluster. The lowest are trained on.

    A cluster with a named group goes by that name, so that a patient stays on their side however
    many pictures they gain. Any other goes by the lowest number among its pictures. A new picture
    can only lower that, so a cluster that was trained on is seldom tested on later.
    """
    names = keys.names[rows]
    deciding = (names > 0) | ~np.isin(clusters, clusters[names > 0])
    numbers = scrambled(np.where(names > 0, names, keys.contents[rows]), seed, "sides")
    # The lowest of n numbers tends to be small. Correct for that, or no large cluster is tested.
    distinct = np.unique(numbers[deciding], return_index=True)[1]
    counts = np.bincount(clusters[deciding][distinct], minlength=clusters.max(initial=0) + 1)
    least = lowest(np.where(deciding, numbers, _HIGHEST), clusters) / 2.0**64
    return 1 - (1 - least) ** counts[clusters]


def lowest(keys: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """For each sample, the lowest key in its cluster."""
    found = np.full(clusters.max(initial=0) + 1, _HIGHEST)
    np.minimum.at(found, clusters, keys)
    return found[clusters]


def scrambled(keys: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A uniform random number for each key, which depends on no other key."""
    salt = seed_from([int(seed), purpose])
    hashes = (xxhash.xxh3_64_intdigest(key.to_bytes(8), salt) for key in keys.tolist())
    return np.fromiter(hashes, np.uint64, len(keys))
