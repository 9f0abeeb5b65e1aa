"""Decoded images with a summary of each, so that digests and statistics need no pixels."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from hatchrun.data.images.arrays import Images, Splits
from hatchrun.data.splitting.division import Division, locate
from hatchrun.data.splitting.draws import sample
from hatchrun.data.splitting.duplicates import FINGERPRINT
from hatchrun.utils.files import digest


def summary_type(channels: int, fingerprints: bool = False) -> np.dtype:
    # The sums are whole numbers far below 2**53, so they are exact in whatever order they add.
    sums = ("<f8", (channels,))
    fields = [("label", "<i8"), ("hash", "S16"), ("sum", *sums), ("squares", *sums)]
    return np.dtype([*fields, ("fingerprint", FINGERPRINT)] if fingerprints else fields)


def summarise(image: np.ndarray, label: int) -> tuple[int, bytes, np.ndarray, np.ndarray]:
    """One record of `summary_type`, without the fingerprint."""
    values = image.reshape(-1, image.shape[-1]).T.astype(np.float64, order="C")
    content = hashlib.sha256(image.tobytes()).digest()[:16]
    return label, content, values.sum(axis=1), np.einsum("cn,cn->c", values, values)


@dataclass(frozen=True)
class Pool:
    """Some rows of an array of decoded images."""

    pixels: np.ndarray  # uint8 [all, H, W, C]
    summaries: np.ndarray  # summary_type [all]
    rows: np.ndarray  # int64 [N], indices into `pixels` and `summaries`

    @classmethod
    def in_memory(cls, pixels: np.ndarray, labels: np.ndarray) -> Pool:
        records = map(summarise, pixels, labels, strict=True)
        summaries = np.fromiter(records, summary_type(pixels.shape[-1]))
        return cls(pixels, summaries, np.arange(len(pixels)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.summaries["label"][self.rows]

    @property
    def hashes(self) -> np.ndarray:
        return self.summaries["hash"][self.rows]

    def take(self, which: np.ndarray | slice) -> Pool:
        return replace(self, rows=self.rows[which])

    def shortened(self, most: int | None) -> Pool:
        """A stratified sample of at most `most` images, which is always the same."""
        return self.take(sample(self.labels, most))

    def images(self, values: np.ndarray | None = None) -> Images:
        """`values` are their targets, if their labels are only strata."""
        targets = self.labels if values is None else values
        contents = hashlib.sha256(self.hashes.tobytes() + targets.tobytes()).hexdigest()
        name = digest([self.pixels.shape[1:], contents])
        return Images(self.pixels, self.rows, self.labels, name, values=values)

    def mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's statistics, from 0 to 1. A constant channel gets a deviation of 1."""
        count = len(self) * self.pixels.shape[1] * self.pixels.shape[2]
        mean = self.summaries["sum"][self.rows].sum(axis=0) / count
        variance = self.summaries["squares"][self.rows].sum(axis=0) / count - mean**2
        std = np.sqrt(np.where(variance > 0, variance, 255.0**2))
        return tuple((mean / 255).tolist()), tuple((std / 255).tolist())


def assemble(
    classes: list[str], pools: list[Pool], division: Division, values: np.ndarray | None = None
) -> Splits:
    """The images of each split. The indices of `division` run through the `pools` in turn."""
    taken = [(Pool.take(*locate(pools, rows)), rows) for rows in division]
    train, tuning, conformal, test = (
        pool.images(None if values is None else values[rows]) for pool, rows in taken
    )
    return Splits(classes, train, tuning, conformal, test, *taken[0][0].mean_and_std())
