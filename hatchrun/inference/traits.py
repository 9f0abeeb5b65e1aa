"""What can be told about inputs without a network: which they are, and what they look like."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash
from torch import Tensor

from hatchrun.data.images.properties import properties
from hatchrun.data.splitting.duplicates import FINGERPRINT, fingerprint


class Traits(NamedTuple):
    hashes: np.ndarray  # int64 [N], equal for equal inputs
    properties: np.ndarray  # [N, P]; without columns unless the inputs are images
    prints: np.ndarray  # [N] of `FINGERPRINT`, if near-copies are looked for; otherwise empty

    @classmethod
    def of(cls, x: Tensor, with_prints: bool) -> Traits:
        """Of a batch as `predict` runs it."""
        x = x.detach().cpu()
        prints = np.fromiter(map(fingerprint, _rows(x) if with_prints else ()), FINGERPRINT)
        return cls(hashes_of(x), properties(x).numpy(), prints)

    @classmethod
    def joined(cls, pieces: Iterable[Traits]) -> Traits:
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def take(self, rows: np.ndarray) -> Traits:
        return Traits(*(each[rows] if len(each) else each for each in self))


def hashes_of(x: Tensor) -> np.ndarray:
    digests = map(xxhash.xxh3_64_digest, _rows(x).reshape(len(x), -1))
    return np.frombuffer(b"".join(digests), "<i8")


def _rows(x: Tensor) -> np.ndarray:
    """Images are usually channels_last, and are then read without a copy."""
    return np.ascontiguousarray((x.movedim(1, -1) if x.ndim == 4 else x).float().numpy())


def name_hash(name: str) -> int:
    """Stands for a file's name, which may be a patient's."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="backslashreplace")) >> 1
