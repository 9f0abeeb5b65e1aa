"""The built-in data sets, in torchvision's layout."""

import importlib.util
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from hatchrun.data import scan
from hatchrun.data.cache import cached, stamp
from hatchrun.data.download import Archive, provide, verify
from hatchrun.data.imagefiles import decode_files
from hatchrun.data.images import Geometry, Splits
from hatchrun.data.pool import Pool
from hatchrun.data.split import (
    assemble,
    hold_out,
    shorten,
    split_off_test,
    usual_validation,
)
from hatchrun.utils.errors import HatchrunError

Part = Literal["train", "test"]
NUMERALS = tuple("0123456789")


class Source(Protocol):
    def load(self, data_dir: Path, part: Part) -> tuple[list[str], Pool]:
        """The class names, and the part's images in their published order."""


class Digits:
    def load(self, data_dir: Path, part: Part) -> tuple[list[str], Pool]:
        # Read scikit-learn's file directly, because importing the package takes a second.
        package = importlib.util.find_spec("sklearn")
        assert package is not None and package.origin is not None
        file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
        table = np.loadtxt(file, delimiter=",")
        pixels = (table[:, :-1] * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8, 1)
        train, test = split_off_test(Pool.in_memory(pixels, table[:, -1].astype(np.int64)), seed=0)
        return list(NUMERALS), train if part == "train" else test


@dataclass(frozen=True)
class Idx:
    """MNIST's format: an images file and a labels file for each part."""

    folder: str
    url: str
    classes: tuple[str, ...]
    md5s: dict[str, tuple[str, str]]  # of each file: compressed, and not

    def load(self, data_dir: Path, part: Part) -> tuple[list[str], Pool]:
        raw = data_dir / self.folder / "raw"
        prefix = "train" if part == "train" else "t10k"
        files = raw / f"{prefix}-images-idx3-ubyte", raw / f"{prefix}-labels-idx1-ubyte"
        for file in files:
            provide(file, Archive(f"{self.url}{file.name}.gz", self.md5s[file.name][0]))

        def examples() -> Iterator[tuple[np.ndarray, int]]:
            for file in files:
                verify(file, self.md5s[file.name][1], "Delete it, and it is fetched again.")
            pixels = np.fromfile(files[0], np.uint8, offset=16).reshape(-1, 28, 28, 1)
            yield from zip(pixels, np.fromfile(files[1], np.uint8, offset=8), strict=True)

        shape = (max(files[1].stat().st_size - 8, 0), 28, 28, 1)
        source = stamp(raw, map(str, files))
        return list(self.classes), cached(
            data_dir, f"{self.folder}-{part}", source, shape, examples()
        )


@dataclass(frozen=True)
class Cifar:
    archive: Archive
    classes: tuple[str, ...]
    md5s: dict[Part, dict[str, str]]
    batch_size: int = 10_000

    def load(self, data_dir: Path, part: Part) -> tuple[list[str], Pool]:
        root = data_dir / "cifar-10-batches-py"
        provide(root, self.archive)
        md5s = self.md5s[part]

        def examples() -> Iterator[tuple[np.ndarray, int]]:
            for name, md5 in md5s.items():
                # Unpickling can run code, so the checksum comes first.
                verify(root / name, md5, f"Delete {root}, and it is fetched again.")
                batch = pickle.loads((root / name).read_bytes(), encoding="latin1")
                pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                yield from zip(np.ascontiguousarray(pixels), batch["labels"], strict=True)

        shape = (len(md5s) * self.batch_size, 32, 32, 3)
        source = stamp(root, (str(root / name) for name in md5s))
        return list(self.classes), cached(data_dir, f"CIFAR10-{part}", source, shape, examples())


@dataclass(frozen=True)
class TinyImageNet:
    """The published test images have no labels, so the published val/ is the test set."""

    archive: Archive

    def load(self, data_dir: Path, part: Part) -> tuple[list[str], Pool]:
        root = data_dir / "tiny-imagenet-200"
        provide(root, self.archive)
        if not ((root / "train").is_dir() and (root / "val").is_dir()):
            raise HatchrunError(f"{root} lacks train/ or val/. Delete it, and it is fetched again.")
        classes = [folder.name for folder in scan.subfolders(root / "train")]
        files = scan.labelled(root / ("train" if part == "train" else "val"), classes)
        if part == "test":
            files.sort(key=published_order)
        return classes, decode_files(root, files, Geometry(64), data_dir, f"TinyImageNet-{part}")


def published_order(file: tuple[str, int]) -> tuple[int, str]:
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
        Archive(
            "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
            "c58f30108f718f92721af3b95e74349a",
        ),
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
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
    validation: int | None = None,
    subset: int | None = None,
    split_seed: int = 0,
) -> Splits:
    """A built-in data set, downloaded and decoded on first use."""
    classes, train = SOURCES[name].load(data_dir, "train")
    _, test = SOURCES[name].load(data_dir, "test")
    train = shorten(train, subset, split_seed)
    train, held_out = hold_out(train, validation, usual_validation(len(train)), split_seed)
    return assemble(classes, train, held_out, shorten(test, subset), split_seed)
