"""The search for duplicates, on arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictures import edited, scene

from hatchrun.data import find_duplicates, load_dataset
from hatchrun.data.images.decode import to_pillow


def arrays(images):
    return [np.asarray(image) for image in images]


def same_partition(a, b):
    return len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True)))


@pytest.mark.parametrize(
    ("pictures", "copies", "size"),
    [(1, 1, 64), (2, 2, 64), (60, 4, 16), (20, 40, 64), (600, 1, 32)],
)
def test_edited_copies_are_found_and_nothing_else(pictures, copies, size):
    originals = [scene(number, size) for number in range(pictures)]
    images = originals + [edited(x, seed) for seed, x in enumerate(originals * copies)]
    clusters = find_duplicates(arrays(images)).reshape(copies + 1, pictures)
    assert len(set(clusters[0])) == pictures
    assert (clusters[1:] == clusters[0]).mean() >= 0.98


@given(st.permutations(range(30)))
def test_the_numbers_do_not_depend_on_the_order(order):
    images = np.stack([np.rot90(scene(number // 2), number) for number in range(30)])
    clusters = find_duplicates(images)
    assert same_partition(clusters, np.arange(30) // 2)
    assert (find_duplicates(images[order]) == clusters[order]).all()


@pytest.mark.parametrize("channels", [0, slice(1), slice(2), slice(3)])
def test_any_number_type_scale_and_channels(channels):
    images = np.stack(arrays(scene(number % 20) for number in range(40)))[..., channels]
    images[20:] = images[20:, :, ::-1]
    for form in images, images / 255, (images.astype(np.float16) - 120) / 60:
        assert same_partition(find_duplicates(form), np.arange(40) % 20)


def test_blank_images_match_only_exactly():
    images = [np.full((9, 9, 3), value, np.uint8) for value in (0, 7, 7, 200, 255)]
    assert same_partition(find_duplicates(images), [0, 1, 1, 2, 3])
    assert find_duplicates([]).tolist() == []


def test_products_under_a_fixed_camera_are_not_duplicates():
    rng = np.random.default_rng(0)
    images = [rng.normal(np.asarray(scene(number % 3, 32)), 3) for number in range(120)]
    assert len(set(find_duplicates(images))) == 120


def found_and_merged(images):
    copies = [edited(to_pillow(x), seed) for seed, x in enumerate(images[:500])]
    clusters = find_duplicates([*images, *arrays(copies)])
    originals = clusters[: len(images)]
    return (originals[:500] == clusters[len(images) :]).mean(), (
        np.bincount(originals)[originals] > 1
    ).mean()


def test_small_digits_that_look_alike_stay_apart(tmp_path):
    assert found_and_merged(load_dataset("digits", tmp_path, 0).train[:])[1] < 0.02


@pytest.mark.full
@pytest.mark.parametrize("name", ["mnist", "fashion", "cifar10"])
def test_planted_copies_in_real_sets(real_data, name):
    found, merged = found_and_merged(load_dataset(name, real_data, 0).test[:])
    assert found >= 0.98
    assert merged < 0.02
