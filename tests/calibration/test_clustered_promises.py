"""Every promise and interval holds its level when samples come in groups."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from clustered import SIZES, chance_of_class_1, groups, measurements, noise, patients
from library_support import blobs, fit, mlp
from scipy.special import log_expit, ndtri
from synthetic_results import make_result

import hatchrun
from hatchrun import metrics
from hatchrun.calibration.acceptance import safe_counts
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import Outputs
from hatchrun.calibration.thresholds import distance_limit
from hatchrun.calibration.values import RegressionCalibration
from hatchrun.report.differences import interval
from hatchrun.runfolder import findings

every_size = pytest.mark.parametrize("sizes", SIZES)


def both_means(values, clusters, rows=True):
    """The mean over `rows` if every sample counts the same, and if every group does."""
    weights = np.ones(len(values)), 1 / np.bincount(clusters)[clusters]
    return [(values * rows) @ each / max((each * rows).sum(), 1e-9) for each in weights]


def fitted_on(rng, count, sizes):
    return Calibration.fit(patients(rng, count, sizes), patients(rng, count, sizes, first=count))


@every_size
def test_the_error_rate_among_the_accepted(sizes):
    rng = np.random.default_rng(0)
    test, errors, accepted = patients(rng, 3000, sizes), [], []
    for _ in range(30):
        fitted = fitted_on(rng, 300, sizes)
        log_probs = fitted.apply(test.pooled)
        chosen = fitted.decide(np.exp(log_probs.max(1)), test.distances, 0.05) == "accept"
        risk = np.abs(log_probs.argmax(1) - chance_of_class_1(test, sizes))
        errors.append(both_means(risk, test.clusters, chosen))
        accepted.append(chosen.mean())
    assert np.mean(np.array(errors) > 0.05, axis=0).max() <= 0.14 and np.mean(accepted) > 0.2


@pytest.mark.parametrize("sizes", ["equal", "unequal", "a few large"])
@pytest.mark.parametrize(("count", "alike"), [(60, 1), (300, 1), (300, 0.6)])
def test_the_error_rate_where_every_threshold_is_just_too_risky(sizes, count, alike):
    rng, broken = np.random.default_rng(0), []
    for _ in range(100):
        clusters, _ = groups(rng, count, sizes)
        wrong = noise(rng, clusters, alike) < ndtri(0.0501)
        broken.append(len(safe_counts(1 - 1e-5 * clusters, wrong, 0.05, clusters)) > 0)
    assert np.mean(broken) <= 0.14


def test_copies_change_no_decision_and_a_few_small_groups_change_few():
    rng, accepted = np.random.default_rng(0), []
    for _ in range(30):
        confidences = np.sort(1 - 0.5 * rng.random(300) ** 8)[::-1]
        wrong, rows = rng.random(300) > confidences, np.repeat(np.arange(300), 7)
        alone = safe_counts(confidences, wrong, 0.05)
        assert np.array_equal(safe_counts(confidences[rows], wrong[rows], 0.05, rows), 7 * alone)
        clusters = rng.permutation(np.r_[np.arange(280), np.arange(10), np.arange(10) % 5])
        found = safe_counts(confidences, wrong, 0.05, clusters)
        accepted.append([alone.max(initial=0), found.max(initial=0)])
    without, with_groups = np.mean(accepted, axis=0)
    assert with_groups > 0.93 * without > 200


@every_size
def test_sets_and_regression_intervals(sizes):
    rng = np.random.default_rng(0)
    test, values, covered = patients(rng, 2000, sizes), measurements(rng, 2000, sizes), []
    for _ in range(60):
        fitted = fitted_on(rng, 80, sizes)
        sets = fitted.sets(np.exp(fitted.apply(test.pooled)), 0.9)
        in_set = sets[np.arange(len(sets)), test.targets]
        fitted = RegressionCalibration.fit(*(measurements(rng, 60, sizes) for _ in range(2)))
        inside = np.abs(values.targets) <= fitted.half_width(0.9) * np.sqrt(fitted.noise)
        covered.append(
            [both_means(in_set, test.clusters, test.targets == k) for k in range(2)]
            + [both_means(each, values.clusters) for each in inside.T]
        )
    means = np.mean(covered, axis=0)
    assert means.min() > 0.89 and means.max() < 0.99


@every_size
@pytest.mark.parametrize("count", [4, 12, 60])
def test_the_fraction_flagged_as_unfamiliar(sizes, count):
    rng = np.random.default_rng(0)
    test = patients(rng, 2000, sizes)
    limits = [distance_limit(patients(rng, count, sizes)) for _ in range(150)]
    flagged = np.mean([both_means(test.distances > x, test.clusters) for x in limits], axis=0)
    assert 0.005 < flagged.max() < 0.065


@every_size
@pytest.mark.parametrize("count", [6, 20, 80])
def test_intervals_on_scores_and_differences(sizes, count):
    def scored(outputs):
        """Its scores, and by how much they differ from a less confident and skewed rival's."""
        logit = 0.7 * np.diff(outputs.pooled)[:, 0] + 0.5
        ours = metrics.image_scores(outputs.pooled, outputs.targets)
        rival = metrics.image_scores(log_expit(np.c_[-logit, logit]), outputs.targets)
        return ours, [ours.nll - rival.nll, 1.0 * ours.right - rival.right]

    rng, held = np.random.default_rng(0), []
    images, differences = scored(patients(rng, 20_000, sizes))
    truth = [*images.summary(15).values(), *map(np.mean, differences)]
    for _ in range(100):
        test = patients(rng, count, sizes)
        images, differences = scored(test)
        found = images.intervals(15, test.clusters)
        ends = [found[name] for name in metrics.METRICS]
        ends += [interval(x[None], 0 * x[None], True, test.clusters)[1:] for x in differences]
        held.append([low <= x <= high for x, (low, high) in zip(truth, ends, strict=True)])
    assert np.mean(held, axis=0).min() >= 0.9 and np.mean(held) >= 0.95


def test_single_samples_keep_their_intervals_and_a_few_small_groups_nearly_do():
    test = patients(np.random.default_rng(0), 30, "equal", alike=0)
    images = metrics.image_scores(test.pooled, test.targets)
    plain = images.intervals(15)
    assert images.intervals(15, np.arange(300)[::-1]) == plain
    for name, ends in images.intervals(15, np.arange(300) % 285).items():
        assert np.ptp(plain[name]) <= np.ptp(ends) < 1.1 * np.ptp(plain[name])


@every_size
@pytest.mark.parametrize("count", [6, 30])
def test_guessing_on_groups_is_not_taken_for_learning(sizes, count):
    rng, result = np.random.default_rng(0), make_result(k=2)

    def beaten(skill, count):
        test = patients(rng, count, sizes, skill=1)
        labels = test.targets if skill else rng.integers(2, size=count)[test.clusters]
        images = metrics.image_scores(test.pooled, labels)
        return findings.guessing(replace(result, test=test._replace(targets=labels)), images)[
            "beaten"
        ]

    # A test set of one class cannot tell, which 1 in 32 sets of six groups is.
    assert np.mean([beaten(False, count) for _ in range(150)]) < 0.09
    assert np.mean([beaten(True, 100) for _ in range(10)]) >= 0.9


def test_too_few_groups_are_refused_and_counted(tmp_path):
    x, y = blobs(1200, classes=2)
    options = {"groups": torch.arange(1200) // 30, "validation": 300}
    fit(mlp(2), (x, y), epochs=1, **options).save(tmp_path / "classes")
    fit(mlp(1), (x, x[:, 0]), epochs=1, **options).save(tmp_path / "values")
    with pytest.raises(hatchrun.HatchrunError, match=r"held-out groups .* 45 .* is 10 groups"):
        hatchrun.load(tmp_path / "classes").predict(x, max_error=0.05)
    for name in ("classes", "values"):
        with pytest.raises(hatchrun.HatchrunError, match=r"at least 9 .* 5 groups of 150"):
            hatchrun.load(tmp_path / name).predict(x, coverage=0.9)


def test_one_large_group_counts_for_less_and_the_message_says_so():
    clusters = np.r_[np.arange(60), np.zeros(100, int)]
    held_out = Outputs(np.log(np.tile([0.9, 0.1], (160, 1))), np.zeros(160, int), clusters=clusters)
    with pytest.raises(hatchrun.HatchrunError, match=r"60 groups of 160 .* worth 2\."):
        Calibration.fit(held_out, None).accept_from(0.05)
