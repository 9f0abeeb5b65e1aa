"""Decoded images with a summary of each, so that digests and statistics need no pixels."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from hatchrun.data.images import Images
from hatchrun.utils.files import digest


def summary_type(channels: int) -> np.dtype:
    # The sums are whole numbers far below 2**53, so they are exact in whatever order they add.
    sums = ("<f8", (channels,))
    return np.dtype([("label", "<i8"), ("hash", "S16"), ("sum", *sums), ("squares", *sums)])


def summarise(image: np.ndarray, label: int) -> tuple[int, bytes, np.ndarray, np.ndarray]:
    """One record of `summary_type`."""
    values = image.reshape(-1, image.shape[-1]).T.astype(np.float64, order="C")
    content = hashlib.sha256(image.tobytes()).digest()[:16]
    return label, content, values.sum(axis=1), np.einsum("cn,cn->c", values, values)


@dataclass(frozen=True)
class Pool:
    """Images that splits are drawn from."""

    pixels: np.ndarray  # uint8 [all, H, W, C]
    summaries: np.ndarray  # summary_type [all]
    rows: np.ndarray  # int64 [N], into both
    joins_twins: bool = False  # whether a split keeps equal images on one side

    @classmethod
    def in_memory(cls, pixels: np.ndarray, labels: np.ndarray) -> "Pool":
        summaries = np.fromiter(map(summarise, pixels, labels), summary_type(pixels.shape[-1]))
        return cls(pixels, summaries, np.arange(len(pixels)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.summaries["label"][self.rows]

    @property
    def hashes(self) -> np.ndarray:
        return self.summaries["hash"][self.rows]

    def take(self, which: np.ndarray | slice) -> "Pool":
        return replace(self, rows=self.rows[which])

    def by_content(self) -> "Pool":
        """The same images in an order that owes nothing to their file names."""
        return replace(self.take(np.lexsort((self.labels, self.hashes))), joins_twins=True)

    def as_stored(self) -> "Pool":
        return replace(self, rows=np.sort(self.rows))

    def images(self) -> Images:
        contents = hashlib.sha256(self.hashes.tobytes() + self.labels.tobytes()).hexdigest()
        return Images(
            self.pixels, self.rows, self.labels, digest([self.pixels.shape[1:], contents])
        )

    def mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Of each channel, on a scale of 0 to 1. A constant channel gets a deviation of 1."""
        count = len(self) * self.pixels.shape[1] * self.pixels.shape[2]
        mean = self.summaries["sum"][self.rows].sum(axis=0) / count
        variance = self.summaries["squares"][self.rows].sum(axis=0) / count - mean**2
        std = np.sqrt(np.where(variance > 0, variance, 255.0**2))
        return tuple((mean / 255).tolist()), tuple((std / 255).tolist())
