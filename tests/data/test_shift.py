"""Corrupted test sets."""

import colorsys
import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from hatchrun.data import Splits, load_dataset, shifted
from hatchrun.data.benchmarks import shift
from hatchrun.data.benchmarks.corruptions import CORRUPTIONS, corrupt
from hatchrun.data.benchmarks.download import Archive
from hatchrun.data.images import cache
from hatchrun.data.images.pool import Pool
from hatchrun.utils.errors import HatchrunError

LABELS = np.arange(20) % 2


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    for name in "CIFAR_C", "TINY_C", "TINY_C_EXTRA":
        monkeypatch.setattr(shift, name, Archive((tmp_path / "absent.tar").as_uri(), "0"))


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def apply(images, corruption, severity):
    return corrupt(images, corruption, severity, np.random.default_rng(0))


def small_splits(size, subset=None):
    test = Pool.in_memory(noise(20, size, size, 3), LABELS).shortened(subset).images()
    return Splits(["n1", "n2"], test, test, test, test, (0.5,) * 3, (0.25,) * 3)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruptions_fit_any_shape_and_grow_with_severity(corruption):
    for shape in (2, 1, 1, 3), (2, 7, 13, 1), (4, 32, 32, 3):
        images = noise(*shape)
        results = [apply(images, corruption, severity) for severity in (1, 3, 5)]
        assert all((x.shape, x.dtype) == (shape, np.uint8) for x in results)
    weak, middle, strong = (np.abs(x.astype(int) - images).mean() for x in results)
    assert 0 < weak < middle < strong


@pytest.mark.parametrize(
    ("corruption", "sigma"),
    [("gaussian_noise", 0.10), ("speckle_noise", 0.4 * 0.20), ("shot_noise", (0.4 / 50) ** 0.5)],
)
def test_noise_has_cifars_strength(corruption, sigma):
    noisy = apply(np.full((8, 32, 32, 3), 102, np.uint8), corruption, 5) / 255
    assert (noisy.mean(), noisy.std()) == pytest.approx((0.4, sigma), rel=0.02)


def test_impulse_noise_is_salt_and_pepper():
    noisy = apply(np.full((32, 32, 32, 3), 102, np.uint8), "impulse_noise", 5)
    assert [(noisy == v).mean() for v in (0, 255)] == pytest.approx([0.035] * 2, abs=0.003)


def test_brightness_adds_to_the_hsv_value():
    images = noise(1, 6, 6, 3)
    images[0, 0, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in images.reshape(-1, 3) / 255]
    expected = np.array([colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv]) * 255
    assert np.abs(apply(images, "brightness", 5).reshape(-1, 3) - expected).max() <= 0.51


def test_pixelate_agrees_with_pillow():
    images = noise(2, 20, 32, 3)
    small = Image.fromarray(images[1]).resize((20, 13), Image.Resampling.BOX)
    expected = np.asarray(small.resize((32, 20), Image.Resampling.BOX), int)
    assert np.abs(apply(images, "pixelate", 5)[1] - expected).max() <= 1


@pytest.mark.parametrize("corruption", ["gaussian_blur", "contrast"])
def test_images_and_channels_do_not_mix(corruption):
    flat = np.broadcast_to(noise(3, 1, 1, 3), (3, 8, 8, 3))
    assert (apply(flat, corruption, 5) == flat).all()


def test_generated_shifts_are_seeded_and_say_that_they_are_generated(tmp_path):
    splits = load_dataset("digits", tmp_path, None, 50, 0)
    first, again = (shifted("digits", splits, tmp_path) for _ in range(2))
    assert len({s.digest for s in first + again}) == 9 * 5
    assert {s.source for s in first} == {"generated"}
    assert (first[0].load()[:] == again[0].load()[:]).all()
    assert (first[0].load()[:] != splits.test[:]).any()
    assert all((s.load().labels == splits.test.labels).all() for s in first)
    assert not list(tmp_path.iterdir())


def test_a_large_generated_shift_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(shift, "VALUES_AT_ONCE", 600)
    blur = shifted("cifar10", small_splits(8), tmp_path, "generated")[24]
    expected = apply(noise(20, 8, 8, 3), blur.corruption, blur.severity)
    monkeypatch.setattr(cache, "MOST_IN_MEMORY", 100)
    images = blur.load()
    assert isinstance(images.pixels, np.memmap)
    assert (pickle.loads(pickle.dumps(images))[:] == expected).all()
    assert not list((tmp_path / "hatchrun").iterdir())


@pytest.mark.parametrize(
    ("dataset", "source", "message"),
    [
        (None, "published", "shift_source=generated"),
        ("tiny_imagenet", "auto", "Cannot download .* shift_source=generated"),
    ],
)
def test_a_source_that_cannot_be_had(tmp_path, dataset, source, message):
    with pytest.raises(HatchrunError, match=message):
        shifted(dataset, small_splits(8), tmp_path, source)


@pytest.fixture
def cifar_c(tmp_path):
    root = tmp_path / "CIFAR-10-C"
    root.mkdir()
    np.save(root / "labels.npy", np.tile(LABELS, 5).astype(np.uint8))
    np.save(root / "fog.npy", noise(100, 32, 32, 3))
    np.save(root / "snow.npy", 255 - noise(100, 32, 32, 3))
    (root / "._fog.npy").touch()
    return root


@pytest.mark.parametrize("subset", [None, 6])
def test_cifar_slices_are_the_test_images_rows(tmp_path, cifar_c, subset):
    splits = small_splits(32, subset)
    shifts = shifted("cifar10", splits, tmp_path, "auto")
    assert [(s.corruption, s.severity, s.source) for s in shifts] == [
        (name, severity, "CIFAR-10-C") for name in ("fog", "snow") for severity in range(1, 6)
    ]
    images = shifts[2].load()
    assert (images[:] == noise(100, 32, 32, 3)[40 + splits.test.rows]).all()
    assert images.labels.dtype == np.int64
    assert (images.labels == splits.test.labels).all()


def test_published_digests_follow_contents(tmp_path, cifar_c):
    def digests(subset=None):
        return {s.digest for s in shifted("cifar10", small_splits(32, subset), tmp_path, "auto")}

    before = digests()
    assert len(before) == 10 and not before & digests(6)
    os.utime(cifar_c / "fog.npy", (1, 1))
    assert digests() == before
    np.save(cifar_c / "fog.npy", noise(100, 32, 32, 3) // 2)
    assert len(digests() & before) == 5


def test_a_damaged_cifar_file_is_found_before_any_is_loaded(tmp_path, cifar_c):
    os.truncate(cifar_c / "snow.npy", 5000)
    with pytest.raises(HatchrunError, match=r"snow.npy cannot be read"):
        shifted("cifar10", small_splits(32), tmp_path, "auto")
    np.save(cifar_c / "snow.npy", noise(99, 32, 32, 3))
    with pytest.raises(HatchrunError, match=r"snow.npy holds uint8 \(99,"):
        shifted("cifar10", small_splits(32), tmp_path, "auto")


def test_tiny_classes_match_by_name_though_frost_has_more(tmp_path):
    frost = tmp_path / "Tiny-ImageNet-C/frost"
    for number in range(4):  # n0 and n3 are not TinyImageNet's
        (frost / f"1/n{number}").mkdir(parents=True)
        for i in range(3):
            Image.new("L", (64, 64), 50 * number).save(frost / f"1/n{number}/test_{i}.JPEG")
    shutil.copytree(frost / "1", frost / "5")
    shifts = shifted("tiny_imagenet", small_splits(64), tmp_path, "published")
    assert [(s.corruption, s.severity, s.source) for s in shifts] == [
        ("frost", 1, "TinyImageNet-C"),
        ("frost", 5, "TinyImageNet-C"),
    ]
    images = shifts[1].load()
    assert images[:].shape == (6, 64, 64, 3)
    assert (images[:][:, 0, 0, 0] == 50 * (images.labels + 1)).all()
    short = shifted("tiny_imagenet", small_splits(64, 4), tmp_path, "auto")[0].load()
    assert np.bincount(short.labels).tolist() == [2, 2]
