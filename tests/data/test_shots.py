"""From features to the links between repeated shots."""

import numpy as np
import pytest

from hatchrun.data.splitting import shots
from hatchrun.data.splitting.separation import linked


def around(centres, spread, seed=0):
    """Features that are near each other for equal `centres`."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(max(centres) + 1, 256))[centres] + rng.normal(
        0, spread, (len(centres), 256)
    )


def clusters_of(features, labels, groups=None):
    rows = np.arange(len(labels))
    known, named = (rows, rows < 0) if groups is None else (groups, rows >= 0)
    neighbours = shots.nearest(features.astype(np.float32))
    return linked(known, *shots.link(neighbours, rows, labels, known, named))


@pytest.mark.parametrize(("count", "each"), [(100, 2), (60, 6), (10, 3), (16, 40)])
def test_each_objects_shots_are_one_cluster(count, each):
    objects = np.repeat(np.arange(count), each)
    assert (clusters_of(around(objects, 0.3), objects % 2) == objects).all()


def test_shots_with_different_labels_stay_together():
    objects = np.repeat(np.arange(50), 4)
    assert (clusters_of(around(objects, 0.3), np.arange(200) % 2) == objects).all()


@pytest.mark.parametrize(("classes", "each"), [(2, 10), (17, 10), (60, 5), (3, 200)])
def test_a_class_of_look_alikes_is_not_an_object(classes, each):
    labels = np.repeat(np.arange(classes), each)
    assert np.bincount(clusters_of(around(labels, 0.05), labels)).max() <= 2


def test_pictures_that_vary_in_one_way_do_not_chain_up():
    angles = np.linspace(0, 3, 600)
    features = np.stack([np.sin(angles), np.cos(angles)], 1)
    assert np.bincount(clusters_of(features, (angles > 1.5) * 1)).max() <= 60


@pytest.mark.parametrize("count", [1, 2, 3, 50])
def test_equal_features_link_nothing(count):
    assert len(set(clusters_of(np.ones((count, 8)), np.arange(count) % 2))) == count


def test_named_groups_are_joined_by_many_links_but_not_by_one():
    objects, groups = np.arange(400), np.arange(400) // 10
    objects[10:20], objects[20] = objects[:10], objects[30]
    found = clusters_of(around(objects, 0.1), groups // 20, groups)
    assert found[0] == found[10]
    assert len(set(found)) == 39


def test_rounding_changes_nothing():
    objects = np.repeat(np.arange(100), 4)
    features = around(objects, 1.25)
    rounded = features * np.random.default_rng(1).normal(1, 1e-6, features.shape)
    found = clusters_of(features, objects % 2)
    assert 100 < len(set(found)) < 400
    assert (clusters_of(rounded, objects % 2) == found).all()
