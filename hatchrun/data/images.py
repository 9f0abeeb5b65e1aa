"""Labelled images held as one uint8 array, and the parts that a task divides them into."""

import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Geometry:
    """How a picture of any size becomes a network's square input."""

    size: int
    channels: int = 3  # 1 or 3
    crop: float = 1.0  # the shorter side is resized to size / crop, then the centre is cut out
    interpolation: str = "bilinear"
    squash: bool = False  # both sides are resized so, whatever that does to the proportions

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels


@dataclass(frozen=True)
class Images:
    """Some rows of an array of images. Taking fewer rows copies no pixels."""

    pixels: np.ndarray  # uint8 [all, H, W, C], usually mapped from a file
    rows: np.ndarray  # int64 [N], into `pixels`
    labels: np.ndarray  # int64 [N]
    digest: str  # of these images' contents, labels and order

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: int | slice | np.ndarray) -> np.ndarray:
        return self.pixels[self.rows[which]]

    def __reduce__(self) -> tuple[Any, ...]:
        """Send a worker the file's name, so that all processes share one copy of the pixels."""
        rest = (self.rows, self.labels, self.digest)
        file = getattr(self.pixels, "filename", None)
        # A view of a mapped array also knows the file's name, but is not what the file holds.
        if file and isinstance(self.pixels.base, mmap.mmap):
            return _reopen, (file, *rest)
        return Images, (self.pixels, *rest)


def _reopen(file: str, rows: np.ndarray, labels: np.ndarray, digest: str) -> Images:
    return Images(np.load(file, mmap_mode="r"), rows, labels, digest)


@dataclass(frozen=True)
class Splits:
    classes: list[str]
    train: Images
    tuning: Images  # held out: may stop training, and sets the temperature
    conformal: Images  # held out: sets conformal thresholds and nothing else
    test: Images
    mean: tuple[float, ...]  # of each channel of the training images, on a scale of 0 to 1
    std: tuple[float, ...]
