"""Labelled images held as one uint8 array, and the splits that a task divides them into."""

import mmap
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hatchrun.data.splitting.shots import Neighbours

if TYPE_CHECKING:
    from hatchrun.data.folder.grouping import Grouping

type ValueRange = tuple[float, float]

MOST_RESIDENT = 2**28  # bytes; a larger mapped file's pages do not stay in the process once read
DECODER = 3  # the `Geometry.decoder` of new ensembles


@dataclass(frozen=True)
class Geometry:
    """How a picture of any size becomes a network's square input."""

    size: int
    channels: int = 3  # 1 or 3
    crop: float = 1.0  # the shorter side is resized to size / crop, then the centre is cut out
    interpolation: str = "bilinear"
    squash: bool = False  # both sides are resized to size / crop, which changes the proportions
    # The values that become black and white, in files with more than 8 bits a channel.
    # None means 0 to 65,535, or 0 to 1 for floats.
    value_range: ValueRange | None = None
    # A saved ensemble always uses the decoder that it was trained with. Version 2 reads large JPEGs
    # at a reduced size, preserves a picture that only the alpha channel shows, and refuses stacks
    # and extra channels. Version 3 heeds WhiteIsZero in a TIFF with more than 8 bits.
    decoder: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels

    @property
    def key(self) -> tuple[Any, ...]:
        """All the fields, for a digest."""
        return astuple(self)


@dataclass(frozen=True)
class Images:
    """Some rows of an array of images. Taking fewer rows copies no pixels."""

    pixels: np.ndarray  # uint8 [all, H, W, C], usually mapped from a file
    rows: np.ndarray  # int64 [N], into `pixels`
    labels: np.ndarray  # int64 [N]: the classes, or with `values` their strata
    digest: str  # of these images' contents, labels and order
    # Only a user's folder has these.
    paths: list[str] | None = None  # [N], relative to the folder, with forward slashes
    groups: np.ndarray | None = None  # int64 [N]; equal within a cluster
    values: np.ndarray | None = None  # float32 [N, outputs]: the targets, unless they are classes

    @property
    def targets(self) -> np.ndarray:
        return self.labels if self.values is None else self.values

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: int | slice | np.ndarray) -> np.ndarray:
        found = self.pixels[self.rows[which]]
        if isinstance(self.pixels.base, mmap.mmap) and self.pixels.nbytes > MOST_RESIDENT:
            with suppress(AttributeError):  # Windows has no madvise
                self.pixels.base.madvise(mmap.MADV_DONTNEED)  # the system's cache still has them
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """Send a worker the file's name, so that all processes map one copy of the pixels."""
        rest = (self.rows, self.labels, self.digest, self.paths, self.groups, self.values)
        file = getattr(self.pixels, "filename", None)
        # A slice of a mapped array has the filename too, so check that this is the whole file.
        if file and isinstance(self.pixels.base, mmap.mmap):
            return _reopen, (file, *rest)
        return Images, (self.pixels, *rest)


def _reopen(file: str, *rest: Any) -> Images:
    return Images(np.load(file, mmap_mode="r"), *rest)


@dataclass(frozen=True)
class Splits:
    """A task's images. `tuning` and `conformal` are the two halves of the validation set."""

    classes: list[str]  # or the labels of multi-label targets; a regression has none
    train: Images
    tuning: Images  # held out: may stop training, and calibrates
    conformal: Images  # held out: calibrates, and alone sets conformal thresholds
    test: Images
    mean: tuple[float, ...]  # of each channel of the training images, on a scale of 0 to 1
    std: tuple[float, ...]
    folds: np.ndarray | None = None  # of the training images, under cross-fitting
    notes: list[str] = field(default_factory=list)  # sentences on what was grouped or left out
    left_out: list[tuple[str, str]] = field(default_factory=list)  # each path, with the reason
    decoded_with: Geometry | None = None  # None for a built-in set, whose pixels are as published
    pictures: str | None = None  # a digest of a folder's splits that is equal at any input size
    private_notes: list[str] = field(default_factory=list)  # sentences that name the groups
    masked_paths: dict[str, str] = field(default_factory=dict)  # without their groups' names
    record: list[tuple[str, str, int, str]] = field(default_factory=list)  # the rows of split.csv
    checked: frozenset[str] = frozenset()  # the paths whose labels the user has checked
    label_headers: list[str] = field(default_factory=list)  # of the sheet's label columns
    grouping: Grouping | None = None
    # What a backbone found, if one looked for repeated shots, as `ShotSearch.known` holds it.
    neighbours: dict[str, Neighbours] = field(default_factory=dict)

    @property
    def geometry(self) -> Geometry:
        """How to turn a new image into an input like these. Save it with the ensemble."""
        size, channels = self.train.pixels.shape[2:]
        return self.decoded_with or Geometry(size, channels, decoder=DECODER)
