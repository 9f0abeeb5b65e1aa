"""The readers of CIFAR-100 and SVHN, against torchvision's, on small files in their layouts."""

import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

from hatchrun.data import Geometry, load_dataset, load_ood
from hatchrun.data.benchmarks.download import Archive
from hatchrun.data.benchmarks.published import SOURCES
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import file_digest

SIZES = {"train": 300, "test": 100}


def md5(path):
    return file_digest(path, "md5")


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The archives, as if downloaded, with the readers' checksums and sizes changed to theirs."""
    random, root = np.random.default_rng(0), tmp_path / "packed" / "cifar-100-python"
    root.mkdir(parents=True)
    (folder := tmp_path / "data").mkdir()
    contents = {"meta": {"fine_label_names": [f"kind {k}" for k in range(100)]}}
    for split, size in SIZES.items():
        pixels, labels = random.integers(256, size=(size, 3072), dtype=np.uint8), np.arange(size)
        contents[split] = {
            "data": pixels,
            "fine_labels": list(labels % 100),
            "coarse_labels": list(labels % 20),
        }
        arrays = {
            "X": pixels.reshape(32, 32, 3, size),
            "y": (labels[:, None] % 10 + 1).astype(np.uint8),
        }
        scipy.io.savemat(folder / f"{split}_32x32.mat", arrays)
    for name, values in contents.items():
        (root / name).write_bytes(pickle.dumps(values))
    with tarfile.open(packed := folder / "cifar-100-python.tar.gz", "w:gz") as archive:
        archive.add(root, root.name)
    files = {split: {split: md5(root / split)} for split in SIZES}
    changes = {"files": files, "meta": ("meta", md5(root / "meta")), "sizes": SIZES}
    archive = Archive(packed.as_uri(), md5(packed))
    monkeypatch.setitem(
        SOURCES, "cifar100", replace(SOURCES["cifar100"], archive=archive, **changes)
    )
    mats = {split: folder / f"{split}_32x32.mat" for split in SIZES}
    archives = {split: Archive(file.as_uri(), md5(file)) for split, file in mats.items()}
    monkeypatch.setitem(SOURCES, "svhn", replace(SOURCES["svhn"], archives=archives, sizes=SIZES))
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    return folder


def test_the_checksums_are_torchvisions():
    ours, theirs = SOURCES["cifar100"], datasets.CIFAR100
    assert (ours.archive.url, ours.archive.md5) == (theirs.url, theirs.tgz_md5)
    assert ours.files == {"train": dict(theirs.train_list), "test": dict(theirs.test_list)}
    assert ours.meta[1] == theirs.meta["md5"]
    for split, archive in SOURCES["svhn"].archives.items():
        assert [archive.url, archive.name, archive.md5] == datasets.SVHN.split_list[split]


def test_cifar100_is_torchvisions(data):
    splits = load_dataset("cifar100", data, 0)
    for split in splits.train, splits.test:
        reference = datasets.CIFAR100(data, train=split is splits.train)
        assert np.array_equal(split[:], reference.data)
        assert (split.labels.tolist(), splits.classes) == (reference.targets, reference.classes)


def test_svhn_is_torchvisions(data):
    test, reference = load_dataset("svhn", data, 0).test, datasets.SVHN(data, "test")
    assert np.array_equal(test[:], reference.data.transpose(0, 2, 3, 1))
    assert np.array_equal(test.labels, reference.labels)


def test_a_changed_file_is_not_unpickled(data):
    load_dataset("cifar100", data, 0)
    (data / "cifar-100-python" / "meta").write_bytes(pickle.dumps({}))
    with pytest.raises(HatchrunError, match="meta is damaged"):
        load_ood("cifar100", Geometry(32), data)


def test_the_task_runs_with_either_as_its_other_set(data, cli, no_figures):
    typed = (
        "task.model=convnet",
        "task.layers=null",
        "method=vanilla",
        "train.epochs=1",
        "validation=0",
    )
    cli("-m", "task=cifar100_resnet", "ood=svhn,cifar100", *typed, "output_dir=out")
    text = (data.parent / "out" / "ood.csv").read_text()
    assert ",svhn," in text
    assert ",cifar100," in text
