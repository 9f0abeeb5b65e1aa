"""The test for drift keeps its rate of false alarms, by simulation, and still has power."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import rankdata, ttest_ind

from hatchrun.after_training.drift import find_drift
from hatchrun.inference.seen import Sample

CLASSES, TRIALS = 4, 200
MEANS = 2 * np.random.default_rng(0).normal(size=(CLASSES, 24))


def sample(rng, count, shares=None, copies=1, shift=0.0, labelled=True):
    """The classes differ much in every measure, and the predictions are wrong for a quarter."""
    labels = rng.choice(CLASSES, count // copies, p=shares)
    values = MEANS[labels] + rng.standard_t(4, (len(labels), 24))
    values[:, 3] += shift
    true = np.eye(CLASSES)[labels]
    predicted = softmax(2 * (1.7 * true + rng.normal(size=true.shape)), axis=1)
    columns = values[:, :7], values[:, 8:], values[:, 7], predicted, true[:, : CLASSES * labelled]
    return Sample(*(np.repeat(x, copies, 0) for x in (*columns, np.arange(len(labels)))))


def trials(held_out=200, count=100, **changes):
    rng = np.random.default_rng(1)
    pairs = ((sample(rng, held_out), sample(rng, count, **changes)) for _ in range(TRIALS))
    return [find_drift(*pair) for pair in pairs]


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"shares": [0.7, 0.2, 0.1, 0]},
        {"shares": [1, 0, 0, 0], "count": 1000},
        {"copies": 6, "count": 120},
        {"held_out": 24},
        {"count": 3},
    ],
    ids=str,
)
def test_an_ordinary_batch_seldom_raises_an_alarm(case, labelled):
    assert np.mean([x.has_drifted for x in trials(labelled=labelled, **case)]) <= 0.03


def test_other_shares_are_reported_as_such():
    assert np.mean([x.has_other_shares for x in trials(labelled=False)]) <= 0.03
    assert all(x.has_other_shares for x in trials(shares=[0.7, 0.2, 0.1, 0], labelled=False))


def test_a_change_in_one_measure_is_found_and_named_even_beside_other_shares():
    found = trials(shift=2.5, shares=[0.5, 0.3, 0.1, 0.1], labelled=False)
    assert np.mean([x.has_drifted and x.changes[0].name == "sharpness" for x in found]) >= 0.9


def test_without_labels_or_clusters_it_is_welchs_test_on_ranks():
    rng, nothing = np.random.default_rng(2), np.zeros((300, 0))
    old, new = rng.normal(size=(300, 1)), rng.normal(0.3, 1.2, (300, 1))
    samples = (
        Sample(x, nothing, np.full(300, -np.inf), nothing, nothing, np.arange(300))
        for x in (old, new)
    )
    expected = ttest_ind(*np.split(rankdata(np.r_[old, new]), 2), equal_var=False).pvalue
    assert find_drift(*samples).p_value == pytest.approx(expected, rel=0.02)
