import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hatchrun.data.splitting.folds import FOLDS, NO_FOLD, deal

samples = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), min_size=1, max_size=120)


@given(samples)
def test_a_cluster_stays_whole_and_every_member_keeps_half_of_each_class(samples):
    labels, clusters = np.array(samples).T
    folds = deal(labels, clusters)
    assert all(len(set(folds[clusters == each])) == 1 for each in clusters)
    for fold in range(FOLDS):
        assert (
            2 * np.bincount(labels[folds == fold], minlength=4) <= np.bincount(labels, minlength=4)
        ).all()


@given(samples)
def test_the_numbering_of_the_clusters_does_not_matter(samples):
    labels, clusters = np.array(samples).T
    np.testing.assert_array_equal(deal(labels, clusters), deal(labels, 1000 - 7 * clusters))


@given(st.lists(st.integers(2, 60), min_size=2, max_size=6))
def test_independent_samples_are_all_dealt_and_evenly(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    table = np.zeros((len(counts), FOLDS + 1))
    np.add.at(table, (labels, deal(labels, None)), 1)
    assert not table[:, NO_FOLD].any()
    assert np.ptp(table[:, :FOLDS], axis=1).max() <= 1


def test_a_lone_sample_of_its_class_is_never_left_out():
    assert np.flatnonzero(deal(np.array([0] * 20 + [1]), None) == NO_FOLD).tolist() == [20]


def test_the_first_fold_has_the_most_clusters():
    clusters = np.repeat(np.arange(7), [30, 20, 20, 20, 10, 10, 10])
    folds = deal(np.arange(120) % 2, clusters)
    assert [len(set(clusters[folds == k])) for k in range(FOLDS)] == [2, 2, 1, 1, 1]
