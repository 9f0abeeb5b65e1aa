"""Draws that last: each picture's place in a draw follows from its own hash.

A draw takes the clusters of each class in the order of their hashes. Adding pictures or correcting
labels leaves that order alone, and only moves the boundaries between the splits a little.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from hatchrun.utils.files import seed_from

_TOP_BIT = np.uint64(2**63)


class Keys(NamedTuple):
    """Two uint64 values for each sample. A cluster's key is the lowest of its samples' keys."""

    contents: np.ndarray
    # From the name of the sample's group if it has one, so that a patient stays on their side
    # however many pictures they gain. Otherwise from the contents.
    sides: np.ndarray

    @classmethod
    def of(cls, hashes: np.ndarray, groups: Sequence[str | None]) -> Keys:
        """`hashes` has 16 bytes for each picture, and `groups` the name of its group."""
        contents = np.ascontiguousarray(hashes).view(">u8")[::2].astype(np.uint64)
        sides = contents | _TOP_BIT  # a name's key is lower, and so decides for its cluster
        for row, name in enumerate(groups):
            if name is not None:
                text = str(name).casefold().encode(errors="backslashreplace")
                sides[row] = xxhash.xxh3_64_intdigest(text) >> 1
        return cls(contents, sides)


def lowest(keys: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """For each sample, the lowest key in its cluster."""
    found = np.full(clusters.max(initial=0) + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(found, clusters, keys)
    return found[clusters]


def scrambled(keys: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A uniform random number for each key, which depends on no other key."""
    salt = seed_from([int(seed), purpose])
    hashes = (xxhash.xxh3_64_intdigest(key.to_bytes(8), salt) for key in keys.tolist())
    return np.fromiter(hashes, np.uint64, len(keys))
