"""The built-in data sets, in torchvision's layout."""

import importlib.util
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from hatchrun.data.benchmarks.download import Archive, fetch, provide, verify
from hatchrun.data.images import scan
from hatchrun.data.images.arrays import Geometry, Splits
from hatchrun.data.images.cache import cached, contents_digest
from hatchrun.data.images.files import decode_files
from hatchrun.data.images.pool import Pool, assemble
from hatchrun.data.splitting.division import divide, tenth
from hatchrun.data.splitting.folds import Validation, fold_or_hold_out
from hatchrun.data.splitting.separation import TEST, TRAIN
from hatchrun.utils.errors import HatchrunError

type Split = Literal["train", "test"]
NUMERALS = tuple("0123456789")
SVHN = "http://ufldl.stanford.edu/housenumbers/"


class Source(Protocol):
    def load(self, data_dir: Path, split: Split) -> tuple[list[str], Pool]:
        """The class names, and the split's images in their published order."""


class Digits:
    def load(self, data_dir: Path, split: Split) -> tuple[list[str], Pool]:
        # Read scikit-learn's file directly, because importing the package takes a second.
        package = importlib.util.find_spec("sklearn")
        assert package is not None and package.origin is not None
        file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
        table = np.loadtxt(file, delimiter=",")
        pixels = (table[:, :-1] * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8, 1)
        pool = Pool.in_memory(pixels, table[:, -1].astype(np.int64))
        given = np.full(len(pool), TRAIN)
        fixed = divide(pool.labels, given, None, validation=0, seed=0, needs_test=True)
        return list(NUMERALS), pool.take(fixed.train if split == "train" else fixed.test)


@dataclass(frozen=True)
class Idx:
    """MNIST's format: an images file and a labels file for each split."""

    folder: str
    url: str
    classes: tuple[str, ...]
    md5s: dict[str, tuple[str, str]]  # of each file: compressed, and not

    def load(self, data_dir: Path, split: Split) -> tuple[list[str], Pool]:
        raw = data_dir / self.folder / "raw"
        prefix = "train" if split == "train" else "t10k"
        files = raw / f"{prefix}-images-idx3-ubyte", raw / f"{prefix}-labels-idx1-ubyte"
        for file in files:
            provide(file, Archive(f"{self.url}{file.name}.gz", self.md5s[file.name][0]))

        def examples() -> Iterator[tuple[np.ndarray, int]]:
            for file in files:
                verify(file, self.md5s[file.name][1], "Delete it, and it is fetched again.")
            pixels = np.fromfile(files[0], np.uint8, offset=16).reshape(-1, 28, 28, 1)
            yield from zip(pixels, np.fromfile(files[1], np.uint8, offset=8), strict=True)

        shape = (max(files[1].stat().st_size - 8, 0), 28, 28, 1)
        source = contents_digest(data_dir, [*map(str, files)])
        return list(self.classes), cached(
            data_dir, f"{self.folder}-{split}", source, shape, examples()
        )


@dataclass(frozen=True)
class Cifar:
    folder: str
    archive: Archive
    files: dict[Split, dict[str, str]]  # each with its md5
    sizes: dict[Split, int]
    meta: tuple[str, str]  # the file that names the classes, and its md5
    prefix: str = ""  # of the keys that hold the labels and their names

    def load(self, data_dir: Path, split: Split) -> tuple[list[str], Pool]:
        root = data_dir / self.folder
        provide(root, self.archive)

        def read(name: str, md5: str) -> dict[str, Any]:
            # Unpickling can run code, so the checksum comes first.
            verify(root / name, md5, f"Delete {root}, and it is fetched again.")
            return pickle.loads((root / name).read_bytes(), encoding="latin1")

        def examples() -> Iterator[tuple[np.ndarray, int]]:
            for batch in starmap(read, self.files[split].items()):
                pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                labels = batch[f"{self.prefix}labels"]
                yield from zip(np.ascontiguousarray(pixels), labels, strict=True)

        classes = read(*self.meta)[f"{self.prefix}label_names"]
        source = contents_digest(data_dir, [str(root / name) for name in self.files[split]])
        name, shape = f"CIFAR{len(classes)}-{split}", (self.sizes[split], 32, 32, 3)
        return classes, cached(data_dir, name, source, shape, examples())


@dataclass(frozen=True)
class Svhn:
    """The cropped digits, in MATLAB's format."""

    archives: dict[Split, Archive]
    sizes: dict[Split, int]

    def load(self, data_dir: Path, split: Split) -> tuple[list[str], Pool]:
        file = fetch(self.archives[split], data_dir)

        def examples() -> Iterator[tuple[np.ndarray, int]]:
            from scipy.io import loadmat

            arrays = loadmat(file)
            pixels = np.ascontiguousarray(arrays["X"].transpose(3, 0, 1, 2))
            yield from zip(pixels, arrays["y"].ravel() % 10, strict=True)  # zero is labelled 10

        shape, source = (self.sizes[split], 32, 32, 3), contents_digest(data_dir, [str(file)])
        return list(NUMERALS), cached(data_dir, f"SVHN-{split}", source, shape, examples())


@dataclass(frozen=True)
class TinyImageNet:
    """The published test images have no labels, so the published val/ is the test set."""

    archive: Archive

    def load(self, data_dir: Path, split: Split) -> tuple[list[str], Pool]:
        root = data_dir / "tiny-imagenet-200"
        provide(root, self.archive)
        if not ((root / "train").is_dir() and (root / "val").is_dir()):
            raise HatchrunError(f"{root} lacks train/ or val/. Delete it, and it is fetched again.")
        classes = [folder.name for folder in scan.subfolders(root / "train")]
        files = scan.labelled(root / ("train" if split == "train" else "val"), classes)
        if split == "test":
            files.sort(key=_published_order)
        return classes, decode_files(root, files, Geometry(64), data_dir, f"TinyImageNet-{split}")


def _published_order(file: tuple[str, int]) -> tuple[int, str]:
    """A sort key that puts val_9.JPEG before val_10.JPEG, whatever their folders."""
    name = file[0].rpartition(os.sep)[2]
    return len(name), name


SOURCES: dict[str, Source] = {
    "digits": Digits(),
    "mnist": Idx(
        "MNIST",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        NUMERALS,
        {
            "train-images-idx3-ubyte": (
                "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                "6bbc9ace898e44ae57da46a324031adb",
            ),
            "train-labels-idx1-ubyte": (
                "d53e105ee54ea40749a09fcbcd1e9432",
                "a25bea736e30d166cdddb491f175f624",
            ),
            "t10k-images-idx3-ubyte": (
                "9fb629c4189551a2d022fa330f9573f3",
                "2646ac647ad5339dbf082846283269ea",
            ),
            "t10k-labels-idx1-ubyte": (
                "ec29112dd5afa0611ce80d1b7f02629c",
                "27ae3e4e09519cfbb04c329615203637",
            ),
        },
    ),
    "fashion": Idx(
        "FashionMNIST",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
        {
            "train-images-idx3-ubyte": (
                "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
                "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            ),
            "train-labels-idx1-ubyte": (
                "25c81989df183df01b3e8a0aad5dffbe",
                "9018921c3c673c538a1fc5bad174d6f9",
            ),
            "t10k-images-idx3-ubyte": (
                "bef4ecab320f06d8554ea6380940ec79",
                "8181f5470baa50b63fa0f6fddb340f0a",
            ),
            "t10k-labels-idx1-ubyte": (
                "bb300cfdad3c16e7a12a480ee83cd310",
                "15d484375f8d13e6eb1aabb0c3f46965",
            ),
        },
    ),
    "cifar10": Cifar(
        "cifar-10-batches-py",
        Archive(
            "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
            "c58f30108f718f92721af3b95e74349a",
        ),
        {
            "train": {
                "data_batch_1": "c99cafc152244af753f735de768cd75f",
                "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
                "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
                "data_batch_4": "634d18415352ddfa80567beed471001a",
                "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
            },
            "test": {"test_batch": "40351d587109b95175f43aff81a1287e"},
        },
        {"train": 50_000, "test": 10_000},
        ("batches.meta", "5ff9c542aee3614f3951f8cda6e48888"),
    ),
    "cifar100": Cifar(
        "cifar-100-python",
        Archive(
            "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
            "eb9058c3a382ffc7106e4002c42a8d85",
        ),
        {
            "train": {"train": "16019d7e3df5f24257cddd939b257f8d"},
            "test": {"test": "f0ef6b0ae62326f3e7ffdfab6717acfc"},
        },
        {"train": 50_000, "test": 10_000},
        ("meta", "7973b15100ade9c7d40fb424638fde48"),
        "fine_",
    ),
    "svhn": Svhn(
        {
            "train": Archive(f"{SVHN}train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373"),
            "test": Archive(f"{SVHN}test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3"),
        },
        {"train": 73_257, "test": 26_032},
    ),
    "tiny_imagenet": TinyImageNet(
        Archive(
            "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"
        )
    ),
}
DATASETS = tuple(SOURCES)


def load_dataset(
    name: str,
    data_dir: Path,
    validation: Validation = None,
    subset: int | None = None,
    split_seed: int = 0,
) -> Splits:
    """A built-in data set, downloaded and decoded on first use."""
    classes, train = SOURCES[name].load(data_dir, "train")
    _, test = SOURCES[name].load(data_dir, "test")
    labels = np.concatenate([train.labels, test.labels])
    given = np.repeat([TRAIN, TEST], [len(train), len(test)])
    # Published results use these sets as they are, so no copies are searched for or left out.
    draw = partial(divide, labels, given, None, seed=split_seed, subset=subset, default=tenth)
    division, folds = fold_or_hold_out(draw, labels, given, None, validation, False)
    return replace(assemble(classes, [train, test], division), folds=folds)
