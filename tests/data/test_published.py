"""The built-in sets, against scikit-learn's and torchvision's readers."""

import subprocess
import sys

import numpy as np
import pytest

from hatchrun.data import Geometry, list_images, load_dataset, load_folder, load_ood


def test_digits_are_scikit_learns(tmp_path):
    from sklearn.datasets import load_digits

    reference = load_digits()
    splits = load_dataset("digits", tmp_path, 0, None, 0)
    for split in splits.train, splits.test:
        assert np.abs(split[:][..., 0] - reference.images[split.rows] * 255 / 16).max() <= 0.5
        assert (split.labels == reference.target[split.rows]).all()
    assert np.abs(np.bincount(splits.test.labels) - np.bincount(reference.target) / 5).max() < 1
    assert not list(tmp_path.iterdir())


def test_loading_imports_nothing_slow():
    script = """
import pathlib, sys
from hatchrun.data import load_dataset
load_dataset("digits", pathlib.Path(), None, None, 0)
print(*{"torch", "torchvision", "sklearn", "scipy", "hydra"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == []


def test_an_out_of_distribution_set_is_fitted_to_the_geometry(tmp_path):
    test = load_dataset("digits", tmp_path, None, 30, 0).test
    coloured = load_ood("digits", Geometry(8, 3), tmp_path, 30)
    assert (coloured[:] == test[:].repeat(3, axis=-1)).all()
    larger = load_ood("digits", Geometry(28, 1), tmp_path, 30)
    assert larger[:].shape == (30, 28, 28, 1)
    assert larger.digest != coloured.digest


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "reader"), [("mnist", "MNIST"), ("fashion", "FashionMNIST"), ("cifar10", "CIFAR10")]
)
def test_real_sets_are_torchvisions(real_data, name, reader):
    import torchvision

    splits = load_dataset(name, real_data, 0, None, 0)
    for split in splits.test, splits.train:
        reference = getattr(torchvision.datasets, reader)(real_data, train=split is splits.train)
        assert np.array_equal(split[:], np.asarray(reference.data).reshape(split.pixels.shape))
        assert np.array_equal(split.labels, np.asarray(reference.targets))
    assert [c.split(" - ")[0] for c in reference.classes] == splits.classes
    red = splits.train[:][..., 0]
    assert (splits.mean[0], splits.std[0]) == pytest.approx((red.mean() / 255, red.std() / 255))
    usual = load_dataset(name, real_data, None, None, 0)
    assert (len(usual.tuning), len(usual.conformal)) == (2500, 2500)


@pytest.mark.full
def test_real_tiny_imagenet_is_torchvisions(real_data, tmp_path):
    from torchvision.datasets.folder import ImageFolder, pil_loader

    splits = load_dataset("tiny_imagenet", real_data, 0, None, 0)
    root = real_data / "tiny-imagenet-200"
    reference = ImageFolder(root / "train")
    assert splits.classes == reference.classes
    assert splits.train.labels.tolist() == reference.targets
    assert all((splits.train[i] == reference[i][0]).all() for i in range(0, len(reference), 7))
    rows = [line.split() for line in (root / "val/val_annotations.txt").read_text().splitlines()]
    rows.sort(key=lambda row: int(row[0][4:-5]))
    assert [splits.classes[y] for y in splits.test.labels] == [row[1] for row in rows]
    for i, (file, *_) in enumerate(rows):
        assert (splits.test[i] == pil_loader(root / "val/images" / file)).all()

    plain = load_folder(list_images(root), Geometry(64), tmp_path, 0, None, 0, presplit_only=True)
    assert (plain.classes, plain.mean, plain.std) == (splits.classes, splits.mean, splits.std)
    assert sorted(plain.test.labels) == sorted(splits.test.labels)
