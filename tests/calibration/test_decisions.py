"""The accept, review or unfamiliar rule, and its guarantee."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_expit, log_softmax
from scipy.stats import beta

from hatchrun.calibration.acceptance import safe_counts
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import Outputs
from hatchrun.utils.errors import HatchrunError


def most_accepted(confidences, wrong, max_error):
    return safe_counts(confidences, wrong, max_error).max(initial=0)


def unscaled(held_out):
    return Calibration().with_thresholds(held_out, None)


def ranked(count, mistakes=()):
    """Held-out images of falling confidence, wrong at these positions."""
    confidence = np.linspace(0.999, 0.99, count)
    predicted = np.arange(count) % 2
    probs = np.where(np.eye(2)[predicted], confidence[:, None], 1 - confidence[:, None])
    return unscaled(Outputs(np.log(probs), predicted ^ np.isin(np.arange(count), mistakes)))


def simulated(rng, count):
    """An overconfident classifier with some wrong labels, and each image's chance of an error."""
    logits = 4 * rng.normal(size=(count, 4))
    truth = 0.98 * np.exp(log_softmax(logits, axis=1)) + 0.02 / 4
    labels = (np.log(truth) + rng.gumbel(size=truth.shape)).argmax(1)
    return Outputs(log_softmax(2 * logits, axis=1), labels, rng.random(count)), 1 - truth.max(1)


@pytest.mark.parametrize(("count", "least_accepted"), [(200, 0.1), (2000, 0.38)])
def test_the_guarantee_holds_with_the_temperature_fitted_on_the_same_images(count, least_accepted):
    """With the true error rates known, half of the images could be accepted."""
    rng = np.random.default_rng(0)
    (test, risk), broken, shares = simulated(rng, 3000), [], []
    for _ in range(100):
        fitted = Calibration.fit(*(simulated(rng, count // 2)[0] for _ in range(2)))
        confidence = np.exp(fitted.apply(test.pooled).max(1))
        chosen = fitted.decide(confidence, test.distances, 0.05) == "accept"
        broken.append(risk[chosen].sum() > 0.05 * chosen.sum())
        shares.append(chosen.mean())
    assert np.mean(broken) <= 0.15 and np.mean(shares) > least_accepted


@pytest.mark.parametrize("count", [50, 300, 800])
def test_the_guarantee_holds_where_every_threshold_is_just_too_risky(count):
    rng, confidences = np.random.default_rng(0), np.linspace(1, 0.99, count)
    wrong = rng.random((600, count)) < 0.0501
    assert 0.03 < np.mean([most_accepted(confidences, each, 0.05) > 0 for each in wrong]) < 0.125


@given(st.integers(0, 2**32 - 1), st.integers(200, 600))
def test_what_is_accepted_passes_clopper_pearson_and_splits_no_tie(seed, count):
    rng = np.random.default_rng(seed)
    confidences = np.sort(1 - rng.random(count).round(1) ** 4 / 2)[::-1]
    wrong = rng.random(count) > confidences
    size = most_accepted(confidences, wrong, 0.1)
    mistakes = wrong[:size].sum()
    assert size > count / 2 and beta.ppf(0.9, mistakes + 1, size - mistakes) <= 0.1
    assert size == count or confidences[size] < confidences[size - 1]


@pytest.mark.parametrize(
    ("count", "mistakes", "least", "most"),
    [
        (114, [], 114, 114),
        (114, [113], 0, 0),
        (200, [0], 200, 200),
        (1000, [0, 1, 2], 1000, 1000),
        (1000, range(700, 1000), 705, 712),
        (1000, range(0, 1000, 20), 0, 0),
    ],
)
def test_how_many_are_accepted(count, mistakes, least, most):
    calibration = ranked(count, list(mistakes))
    threshold = calibration.accept_from(0.02)
    assert least <= (np.array(calibration.confidences) >= threshold).sum() <= most
    assert (threshold == math.inf) == (most == 0)


@pytest.mark.parametrize("calibration", [ranked(113), Calibration.fit(None, None)])
def test_too_few_images_says_how_many_are_needed(calibration):
    with pytest.raises(HatchrunError, match="at least 114 accepted"):
        calibration.accept_from(0.02)


@pytest.mark.parametrize("max_error", [0, 1, 2, math.nan])
def test_max_error_is_a_fraction(max_error):
    with pytest.raises(HatchrunError, match="between 0 and 1"):
        ranked(200).accept_from(max_error)


def test_unfamiliar_inputs_are_never_accepted_and_do_not_count_against_the_rule():
    distances = np.arange(199.0)
    log_probs = np.log(np.tile([0.9, 0.1], (199, 1)))
    log_probs[::2] = log_probs[::2, ::-1]
    fitted = unscaled(Outputs(log_probs, log_probs.argmax(1) ^ (distances >= 190), distances))
    assert fitted.unfamiliar_above == 189.5
    found = fitted.decide(np.array([0.9, 0.89, 1, 1]), np.array([189, 0, 190, np.nan]), 0.02)
    assert found.tolist() == ["accept", "review", "unfamiliar", "unfamiliar"]
    assert fitted.decide(np.ones(1, "float32"), None, 0.02).tolist() == ["accept"]


def parts(rng, count, faulty, separation):
    """The true probabilities of a rare fault that is hard to see."""
    labels = (rng.random(count) < faulty).astype(int)
    logit = separation * (rng.normal(size=count) + separation * (labels - 0.5))
    logit += math.log(faulty / (1 - faulty))
    return Outputs(log_expit(np.c_[-logit, logit]), labels)


@pytest.mark.parametrize(
    ("count", "faulty", "separation", "least_accepted"),
    [
        (1000, 0.04, 1.7, 0.6),
        (200, 0.04, 1.7, 0.5),
        (2000, 0.005, 1.7, 0.5),
        (1000, 0.03, 0.3, 0.1),
    ],
)
def test_a_rare_class_is_not_given_up_for_the_overall_rate(
    count, faulty, separation, least_accepted
):
    rng = np.random.default_rng(0)
    test, accepted, missed = parts(rng, 20_000, faulty, separation), [], []
    for _ in range(20):
        fitted = Calibration.fit(parts(rng, count, faulty, separation), None)
        log_probs = fitted.apply(test.pooled)
        chosen = fitted.decide(np.exp(log_probs.max(1)), None, 0.05) == "accept"
        accepted.append(chosen.mean())
        missed.append((chosen & (log_probs.argmax(1) == 0))[test.targets == 1].mean())
    assert np.mean(missed) < 0.2 and np.quantile(missed, 0.9) < 1 / 3
    assert np.mean(accepted) > least_accepted


@pytest.mark.parametrize(("classes", "count"), [(6, 300), (17, 100), (100, 400)])
def test_small_classes_and_a_few_wrong_labels_cost_an_accurate_ensemble_little(classes, count):
    rng, kept = np.random.default_rng(0), []
    for _ in range(10):
        labels = rng.integers(classes, size=count)
        logits = 4 * (4 * np.eye(classes)[labels] + rng.normal(size=(count, classes)))
        labels[:2] = (labels[:2] + 1) % classes
        fitted = Calibration.fit(Outputs(log_softmax(logits, axis=1), labels), None)
        rules = fitted, fitted.model_copy(update={"worst_class_rates": ()})
        kept.append([np.mean(np.array(x.confidences) >= x.accept_from(0.1)) for x in rules])
    with_limit, without = np.mean(kept, axis=0)
    assert with_limit > 0.9 * without > 0.8


@pytest.mark.parametrize("seed", range(5))
def test_no_threshold_lies_on_values_that_tie(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.integers(16, size=800)
    logits, distances = np.linspace(-5, 4, 16), np.linspace(-1, 2, 16)
    labels = (rng.random(800) < np.exp(log_expit(logits[kinds]))).astype(int)

    def outputs(kinds):
        """Equal rows give outputs that differ in their last digits."""
        logit = logits[kinds] + 1e-6 * rng.normal(size=len(kinds))
        return log_expit(np.c_[-logit, logit]), distances[kinds] + 1e-6 * rng.normal(
            size=len(kinds)
        )

    pooled, far = outputs(kinds)
    fitted = Calibration.fit(None, Outputs(pooled, labels, far))
    answers = []
    for _ in range(20):
        pooled, far = outputs(np.arange(16))
        probs = np.exp(fitted.apply(pooled))
        answers.append((*fitted.decide(probs.max(1), far, 0.1), *fitted.sets(probs, 0.9).flat))
    assert len(set(answers)) == 1 and {"accept", "review"} <= set(answers[0])


def test_a_calibration_from_an_earlier_release_keeps_its_threshold():
    fitted = ranked(300, range(250, 300))
    old = Calibration(confidences=fitted.confidences, mistakes=fitted.mistakes)
    assert old.accept_from(0.02) in old.confidences
    assert fitted.accept_from(0.02) not in fitted.confidences
