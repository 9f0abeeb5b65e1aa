"""Seeded, stratified splits."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from hatchrun.data import load_dataset
from hatchrun.data.images.pool import Pool
from hatchrun.data.splitting.division import TooFewClusters, divide
from hatchrun.data.splitting.draws import draw, draw_clusters, sample
from hatchrun.data.splitting.separation import TEST, TRAIN, VAL, EmptiedByGroups, separate
from hatchrun.utils.errors import HatchrunError

class_sizes = st.lists(st.integers(1, 80), min_size=1, max_size=8)
seeds = st.integers(-5, 2**32)


@given(class_sizes, st.floats(0, 1), seeds)
def test_a_draw_is_exact_repeatable_and_empties_no_class(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    count = int(fraction * (len(labels) - len(sizes)))
    drawn = draw(labels, count, seed, "test")
    assert drawn.sum() == count
    assert set(labels[~drawn]) == set(labels)
    assert (drawn == draw(labels, count, seed, "test")).all()


@given(st.lists(st.integers(10, 300), min_size=2, max_size=5), st.floats(0, 0.5), seeds)
def test_each_class_gives_its_fraction(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    count = int(fraction * len(labels))
    given_up = np.bincount(labels[draw(labels, count, seed, "test")], minlength=len(sizes))
    assert np.abs(given_up - np.array(sizes) * count / len(labels)).max() <= 2


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=90), seeds)
def test_a_group_stays_together_even_under_two_labels(images, seed):
    labels, groups = np.array(images).T
    fixed = groups % 7 == 0
    drawn = draw_clusters(labels, groups, len(labels) // 2, seed, "test", fixed)
    assert not set(groups[drawn]) & set(groups[~drawn])
    assert set(labels[~drawn]) == set(labels)
    assert not drawn[fixed].any()


@given(st.integers(2, 8), st.integers(3, 12), st.integers(1, 9), seeds)
def test_every_class_with_three_groups_is_tested(classes, groups_in_class, size, seed):
    groups = np.repeat(np.arange(classes * groups_in_class), size)
    labels = groups % classes
    drawn = draw_clusters(labels, groups, round(len(labels) / 5), seed, "test", groups < 0)
    assert set(labels[drawn]) == set(labels)
    assert abs(drawn.sum() - max(len(labels) / 5, classes * size)) <= size


@given(st.lists(st.sampled_from([1, 2, 30, 50]), min_size=10, max_size=20), seeds)
def test_groups_of_very_different_sizes_still_give_a_validation_set(sizes, seed):
    groups = np.repeat(np.arange(len(sizes) + 4), [*sizes, 30, 30, 30, 30])
    count = len(groups) // 5
    drawn = draw_clusters(groups % 2, groups, count, seed, "validation", groups < 0)
    assert len(set(groups[drawn])) >= 2
    assert drawn.sum() >= count / 2


@given(class_sizes, st.integers(2, 300), seeds)
def test_a_subset_preserves_order_and_as_many_classes_as_it_can(sizes, most, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    rows = sample(labels, most, seed)
    assert len(rows) == min(most, len(labels))
    assert (np.diff(rows) > 0).all()
    assert len(set(labels[rows])) == min(most, len(sizes))


@settings(max_examples=150)
@given(
    sizes=st.tuples(st.integers(20, 150), st.sampled_from([0, 30]), st.sampled_from([0, 30])),
    grouped=st.sampled_from([0, 0.3, 1]),
    pictures=st.booleans(),
    subset=st.sampled_from([None, 25]),
    seed=st.integers(0, 2**32),
)
def test_nothing_links_two_splits(sizes, grouped, pictures, subset, seed):
    rng, count = np.random.default_rng(seed), sum(sizes)
    users_splits = np.repeat([TRAIN, VAL, TEST], sizes)
    exact = rng.integers(4 * count, size=count)
    near = np.where(rng.random(count) < 0.1, rng.integers(10, size=count), -1)
    groups = np.where(rng.random(count) < grouped, rng.integers(2 * count, size=count), -1)
    labels = np.where(rng.random(count) < 0.1, 3, exact % 3)
    try:
        found = separate(users_splits, groups, exact, near, labels if pictures else None)
        division = divide(labels, users_splits, found, None, seed, subset, needs_test=True)
    except EmptiedByGroups, TooFewClusters:
        reject()

    for links in exact, near, groups, found.clusters:
        in_split = [set(links[rows]) - {-1} for rows in division]
        assert sum(map(len, in_split)) == len(set.union(*in_split))
    assert all(len(set(users_splits[rows])) <= 1 for rows in division)
    assert set(users_splits[division.train]) == {TRAIN}
    assert set(labels[division.train]) == set(labels[found.usable & (users_splits == TRAIN)])
    used = np.concatenate(division)
    assert subset or sorted(used) == np.flatnonzero(found.usable).tolist()
    assert pictures or found.usable[users_splits == TRAIN].all()
    for row in np.concatenate(division[1:]) if pictures else []:
        assert set(labels[exact == exact[row]]) == {labels[row]}


@pytest.mark.parametrize(
    ("validation", "subset", "sizes"),
    [
        (None, None, [1295, 72, 71, 359]),
        (0, None, [1438, 0, 0, 359]),
        (1, None, [1437, 1, 0, 359]),
        (300, None, [1138, 150, 150, 359]),
        (None, 200, [180, 10, 10, 200]),
        (None, 5, [5, 0, 0, 5]),
        (None, 10**6, [1295, 72, 71, 359]),
    ],
)
def test_splits_are_disjoint_and_of_the_size_asked_for(tmp_path, validation, subset, sizes):
    splits = load_dataset("digits", tmp_path, validation, subset, 0)
    sets = splits.train, splits.tuning, splits.conformal, splits.test
    assert [len(split) for split in sets] == sizes
    assert len({row for split in sets for row in split.rows}) == sum(sizes)
    assert splits.conformal[:].shape == (sizes[2], 8, 8, 1)


def test_the_seed_moves_the_held_out_images_and_never_the_test_images(tmp_path):
    first, second = (load_dataset("digits", tmp_path, None, 300, seed) for seed in (0, 1))
    assert first.tuning.digest != second.tuning.digest
    assert first.train.digest != second.train.digest
    assert first.test.digest == second.test.digest


def test_splits_are_those_that_stored_networks_were_trained_on(tmp_path):
    assert load_dataset("digits", tmp_path, None, None, 0).train.digest == "b761990505d27199487d"


@pytest.mark.parametrize(
    ("validation", "subset", "message"),
    [
        (1438, None, "validation=1438 .* validation=1428 or less"),
        (5000, 100, "validation=5000 .* validation=90 or less"),
    ],
)
def test_an_impossible_count_names_its_key(tmp_path, validation, subset, message):
    with pytest.raises(HatchrunError, match=message):
        load_dataset("digits", tmp_path, validation, subset, 0)


def test_statistics_are_of_the_chosen_images_and_a_constant_channel_is_left_unscaled():
    pixels = np.random.default_rng(0).integers(0, 256, (9, 5, 5, 3), np.uint8)
    pixels[..., 2] = 77
    mean, std = Pool.in_memory(pixels, np.zeros(9, int)).take(slice(4)).mean_and_std()
    assert mean == pytest.approx(pixels[:4].mean(axis=(0, 1, 2)) / 255)
    assert std == pytest.approx([*pixels[:4, ..., :2].std(axis=(0, 1, 2)) / 255, 1])
