"""Corrupted test sets: the published ones, or ones generated from any test images."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from hatchrun.data.benchmarks import corruptions
from hatchrun.data.benchmarks.download import Archive, provide
from hatchrun.data.images import cache, scan
from hatchrun.data.images.arrays import Geometry, Images, Splits
from hatchrun.data.images.files import examples
from hatchrun.data.splitting.draws import sample
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

SEVERITIES = range(1, 6)
VALUES_AT_ONCE = 2**20  # pixel values in a batch, which corruptions hold as floats

CIFAR_C = Archive(
    "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar", "56bf5dcef84df0e2308c6dcbcbbd8499"
)
TINY_C = Archive(
    "https://zenodo.org/record/8206060/files/Tiny-ImageNet-C.tar",
    "f9c9a9dbdc11469f0b850190f7ad8be1",
)
TINY_C_EXTRA = Archive(
    "https://zenodo.org/record/8206060/files/Tiny-ImageNet-C-extra.tar",
    "0db0588d243cf403ef93449ec52b70eb",
)


@dataclass(frozen=True)
class Shift:
    """One corruption at one severity. It holds no pixels until it is loaded."""

    corruption: str
    severity: int
    source: str  # "CIFAR-10-C", "TinyImageNet-C" or "generated"
    digest: str
    make: Callable[[], tuple[np.ndarray, np.ndarray]] = field(repr=False)  # pixels and labels

    def load(self) -> Images:
        pixels, labels = self.make()
        return Images(pixels, np.arange(len(labels)), labels, self.digest)


def shifted(
    dataset: str | None, splits: Splits, data_dir: Path, source: str = "auto"
) -> list[Shift]:
    """Every corruption at every severity. Files are fetched and checked now, not at `load`."""
    published = {"cifar10": _cifar_shifts, "tiny_imagenet": _tiny_shifts}.get(dataset or "")
    if source == "generated" or (source == "auto" and published is None):
        return list(_generated_shifts(splits.test, data_dir))
    remedy = "Or use shift_source=generated, which corrupts the test images itself."
    if published is None:
        raise HatchrunError(
            f"shift_source=published needs a CIFAR-10 or TinyImageNet task. {remedy}"
        )
    # With task.subset, use only as many corrupted images as there are test images.
    most = len(splits.test) if len(splits.test) < len(splits.test.pixels) else None
    try:
        return published(splits, data_dir, most)
    except HatchrunError as error:
        raise HatchrunError(f"{error} {remedy}") from error


def _generated_shifts(test: Images, data_dir: Path) -> Iterator[Shift]:
    for corruption in corruptions.CORRUPTIONS:
        for severity in SEVERITIES:
            name = digest([corruptions.VERSION, test.digest, corruption, severity])
            make = partial(_generate, test, corruption, severity, data_dir)
            yield Shift(corruption, severity, "generated", name, make)


def _generate(
    test: Images, corruption: str, severity: int, data_dir: Path
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([severity, *corruption.encode()])
    shape = test.pixels.shape[1:]
    step = max(VALUES_AT_ONCE // math.prod(shape), 1)
    batches = (
        corruptions.corrupt(test[start : start + step], corruption, severity, rng)
        for start in range(0, len(test), step)
    )
    return cache.gather(data_dir, (len(test), *shape), batches), test.labels


def _cifar_shifts(splits: Splits, data_dir: Path, most: int | None) -> list[Shift]:
    root = data_dir / "CIFAR-10-C"
    provide(root, CIFAR_C)
    labels_file = root / "labels.npy"
    labels = np.array(_open_array(labels_file), np.int64)
    count, odd = divmod(labels.size, len(SEVERITIES))
    if odd or not count or not np.isin(labels, range(len(splits.classes))).all():
        raise _damaged(labels_file, "does not hold a class for each image at five severities")

    shifts = []
    files = [file for file in sorted(root.glob("[!.]*.npy")) if file != labels_file]
    for file in Bar(files, "Checking CIFAR-10-C"):
        pixels, shape = _open_array(file), (len(labels), *splits.test.pixels.shape[1:])
        if pixels.shape != shape or pixels.dtype != np.uint8:
            raise _damaged(file, f"holds {pixels.dtype} {pixels.shape}, not uint8 {shape}")
        contents = cache.contents_digest(data_dir, [str(file), str(labels_file)])
        for severity in SEVERITIES:
            start = (severity - 1) * count
            rows = start + sample(labels[start : start + count], most)
            make = partial(_read_rows, file, rows, labels[rows])
            name = digest([contents, severity, most])
            shifts.append(Shift(file.stem, severity, "CIFAR-10-C", name, make))
    if not shifts:
        raise _damaged(root, "holds no corruption")
    return shifts


def _open_array(file: Path) -> np.ndarray:
    try:
        return np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise _damaged(file, f"cannot be read ({error})") from error


def _read_rows(file: Path, rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _open_array(file)[rows], labels


def _tiny_shifts(splits: Splits, data_dir: Path, most: int | None) -> list[Shift]:
    """TinyImageNet-C's images are not those of TinyImageNet's val/, so labels come from folders."""
    root, extra = data_dir / "Tiny-ImageNet-C", data_dir / "Tiny-ImageNet-C-extra"
    # Fetch the four extra corruptions first, because an existing `root` stops all downloads.
    if not root.exists() or (data_dir / TINY_C_EXTRA.name).exists():
        provide(extra, TINY_C_EXTRA)
    provide(root, TINY_C)
    folders = {f.name: f for top in (extra, root) if top.is_dir() for f in scan.subfolders(top)}
    slices = [
        (corruption, severity, folder / str(severity))
        for corruption, folder in sorted(folders.items())
        for severity in SEVERITIES
        if (folder / str(severity)).is_dir()
    ]
    if not slices:
        raise _damaged(root, "holds no corruption")

    shifts = []
    geometry = Geometry(splits.test.pixels.shape[1])
    for corruption, severity, folder in Bar(slices, "Checking TinyImageNet-C"):
        files = _tiny_files(folder, splits.classes, most)
        contents = cache.contents_digest(data_dir, [file for file, _ in files])
        name = digest([cache.VERSION, contents, [label for _, label in files]])
        # The files are listed again on loading, to avoid keeping a million names in memory.
        make = partial(_read_tiny, folder, splits.classes, most, geometry, data_dir)
        shifts.append(Shift(corruption, severity, "TinyImageNet-C", name, make))
    return shifts


def _tiny_files(folder: Path, classes: list[str], most: int | None) -> list[tuple[str, int]]:
    # Classes match by name, because the first release of the frost corruption had
    # folders for all of ImageNet's 1,000 classes.
    files = scan.match_classes(scan.files_by_class(folder), classes)
    if not files:
        raise _damaged(folder, "holds no image of TinyImageNet's classes")
    return [files[row] for row in sample(np.array([label for _, label in files]), most)]


def _read_tiny(
    folder: Path, classes: list[str], most: int | None, geometry: Geometry, data_dir: Path
) -> tuple[np.ndarray, np.ndarray]:
    files = _tiny_files(folder, classes, most)
    images = (image for image, *_ in examples(folder, files, geometry))
    pixels = cache.gather(data_dir, (len(files), *geometry.shape), images)
    return pixels, np.array([label for _, label in files])


def _damaged(path: Path, fault: str) -> HatchrunError:
    return HatchrunError(f"{path} {fault}. Delete the set's folder, and it is fetched again.")
