import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax
from scipy.stats import binomtest, entropy
from sklearn import metrics as reference

from hatchrun import metrics
from hatchrun.utils.errors import HatchrunError

SCORES = [metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.aurc]
seeds = st.integers(0, 2**32 - 1)


def predictions(seed, images=60, classes=4):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(classes), images), rng.integers(classes, size=images)


@given(seeds, st.integers(1, 80), st.integers(3, 12))
def test_scores_agree_with_scikit_learn(seed, images, classes):
    p, y = predictions(seed, images, classes)
    scores = metrics.summary(np.log(p), y)
    known = {"labels": range(classes)}
    assert scores["acc"] == pytest.approx(reference.accuracy_score(y, p.argmax(1)))
    assert scores["nll"] == pytest.approx(reference.log_loss(y, p, **known))
    assert scores["nll"] == pytest.approx(metrics.nll(p, y))
    squares = reference.mean_squared_error(np.eye(classes)[y], p)
    assert scores["brier"] == pytest.approx(squares * classes)
    assert metrics.entropy(p) == pytest.approx(entropy(p, axis=1))


@given(seeds, st.integers(1, 30))
def test_ece_follows_its_definition(seed, bins):
    p, y = predictions(seed)
    gap, confidence = (p.argmax(1) == y) - p.max(1), p.max(1)
    inside = [(confidence > b / bins) & (confidence <= (b + 1) / bins) for b in range(bins)]
    expected = sum(mask.mean() * abs(gap[mask].mean()) for mask in inside if mask.any())
    assert metrics.ece(p, y, bins) == pytest.approx(expected)


def test_an_edge_belongs_to_the_bin_below():
    assert metrics.ece([[0.95, 0.05], [1.0, 0.0]], [0, 1], bins=10) == pytest.approx(0.475)
    assert metrics.ece([[0.7, 0.3], [0.65, 0.35]], [0, 1], bins=10) == pytest.approx(0.175)


@pytest.mark.parametrize("classes", [2, 10, 200])
def test_uniform_prediction(classes):
    p = np.full((3, classes), 1 / classes)
    assert metrics.brier(p, [0, 1, 1]) == pytest.approx(1 - 1 / classes)
    assert metrics.nll(p, [0, 1, 1]) == pytest.approx(math.log(classes))


def test_nll_is_finite_for_logits_far_apart():
    logits = torch.tensor([[200.0, 0.0]], dtype=torch.float16)
    assert metrics.summary(logits.log_softmax(1), [1])["nll"] == pytest.approx(200)
    assert metrics.nll(logits.softmax(1), [1]) == pytest.approx(87.3, abs=0.1)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensors_of_any_precision_are_summed_in_float64(score, dtype):
    p, y = predictions(0, images=5000)
    tensor = torch.tensor(p, dtype=dtype, requires_grad=True)
    assert score(tensor, torch.tensor(y)) == score(tensor.tolist(), y.tolist())
    assert score(list(tensor[:9]), y[:9]) == score(tensor[:9], y[:9])


@pytest.mark.parametrize("score", SCORES)
def test_uint8_labels_are_indices_and_arguments_are_unchanged(score):
    p, y = predictions(1)
    assert score(p, torch.tensor(y, dtype=torch.uint8)) == score(p, y.astype("uint8"))
    assert score(p, y.astype("uint8")) == score(p, y)
    assert np.array_equal(p, predictions(1)[0])


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("probs", "labels", "message"),
    [
        ([[2.0, -1.0]], [0], "softmax"),
        ([[0.9, 0.8]], [0], "softmax"),
        ([[math.nan, 1.0]], [0], "NaN"),
        ([0.5, 0.5], [0], r"\[N, K\]"),
        ([[0.5, 0.5]], [[1, 0]], r"labels \[N\]"),
        ([[0.5, 0.5]], [0, 1], r"labels \[N\]"),
        ([[0.5, 0.5]], [2], "0 to 1, but one is 2"),
        ([[0.5, 0.5]], [-1], "one is -1"),
        ([[0.5, 0.5]], [0.5], "one is 0.5"),
        ([[0.5, 0.5]], ["cat"], "numbers"),
        ([[0.5, 0.5], [1.0]], [0, 0], "rectangular"),
        (np.zeros((0, 2)), [], "no distribution"),
    ],
)
def test_bad_predictions_are_refused(score, probs, labels, message):
    with pytest.raises(HatchrunError, match=message):
        score(probs, labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.ece([[1.0, 0.0]], [0], bins=0), "bins"),
        (lambda: metrics.jsd([1, 0], [1, 0, 0]), "one shape"),
        (lambda: metrics.summary([[900.0, 1.0]], [0]), "softmax"),
        (lambda: metrics.auroc([], [1.0]), "one score per image"),
    ],
)
def test_other_bad_arguments_are_refused(call, message):
    with pytest.raises(HatchrunError, match=message):
        call()


@given(seeds)
def test_jsd_agrees_with_scipy(seed):
    p, q = predictions(seed)[0], predictions(seed + 1)[0]
    assert metrics.jsd(p, q) == pytest.approx(np.mean(jensenshannon(p, q, axis=1) ** 2))
    assert metrics.jsd(p[0], q[0]) == pytest.approx(jensenshannon(p[0], q[0]) ** 2)
    assert metrics.jsd(p, q) == metrics.jsd(q, p)
    assert metrics.jsd(p, p) == 0


def test_jsd_with_exact_zeros():
    assert metrics.jsd([1, 0, 0], [0, 1, 0]) == pytest.approx(math.log(2))
    assert metrics.jsd([1, 0, 0], [1, 0, 0]) == 0


@given(seeds, st.sampled_from([1, 3, 1000]))
def test_detection_agrees_with_scikit_learn_with_ties(seed, levels):
    rng = np.random.default_rng(seed)
    inside, outside = rng.integers(levels, size=70), rng.integers(levels, size=40) + levels // 3
    truth, score = np.r_[np.zeros(70), np.ones(40)], np.r_[inside, outside]
    fpr, tpr, _ = reference.roc_curve(truth, score, drop_intermediate=False)
    assert metrics.auroc(inside, outside) == pytest.approx(reference.roc_auc_score(truth, score))
    precision = reference.average_precision_score(truth, score)
    assert metrics.aupr(inside, outside) == pytest.approx(precision)
    assert metrics.fpr95(inside, outside) == pytest.approx(fpr[tpr >= 0.95][0])


@given(st.integers(0, 50), st.integers(1, 50))
def test_the_interval_of_a_share_agrees_with_scipy(successes, failures):
    expected = binomtest(successes, successes + failures).proportion_ci(method="wilson")
    found = metrics.wilson_interval(successes, successes + failures)
    assert found == pytest.approx(tuple(expected), abs=1e-6)


def test_intervals_hold_the_true_scores_and_narrow_with_more_images():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(30_000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    log_probs = log_softmax(1.5 * logits, axis=1)
    truth = metrics.summary(log_probs, labels)
    samples = zip(np.split(log_probs, 300), np.split(labels, 300), strict=True)
    small = [metrics.image_scores(*sample).intervals(15) for sample in samples]
    large = metrics.image_scores(log_probs[:10_000], labels[:10_000]).intervals(15)
    for name, value in truth.items():
        low, high = np.transpose([each[name] for each in small])
        assert np.mean((low <= value) & (value <= high)) > 0.91
        assert 6 < np.mean(high - low) / np.ptp(large[name]) < 13


def test_risk_coverage_worked_example():
    p, y = [[0.6, 0.4], [0.9, 0.1], [0.7, 0.3], [0.8, 0.2]], [1, 0, 0, 1]
    coverage, risk = metrics.risk_coverage(p, y)
    assert coverage == pytest.approx([0.25, 0.5, 0.75, 1])
    assert risk == pytest.approx([0, 1 / 2, 1 / 3, 1 / 2])
    assert metrics.aurc(p, y) == pytest.approx(1 / 3)


@given(seeds)
def test_no_score_depends_on_the_order_of_tied_images(seed):
    rng = np.random.default_rng(seed)
    p, y = np.exp(log_softmax(rng.integers(2, size=(40, 2)), axis=1)), rng.integers(2, size=40)
    order = rng.permutation(40)
    for score in SCORES:
        assert score(p[order], y[order]) == pytest.approx(score(p, y))


def test_metrics_and_calibration_import_only_numpy():
    code = "import sys, hatchrun.metrics, hatchrun.calibration.classes; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "scipy", "sklearn", "pandas", "hydra"} & set(loaded)
