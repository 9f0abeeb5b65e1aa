import json

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from hatchrun import metrics
from hatchrun.inference.calibration import Calibration
from hatchrun.utils.errors import HatchrunError


def held_out(images, temperature=1.0, seed=0):
    """Predictions that this temperature calibrates, and their labels."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(images, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return log_softmax(logits * temperature, axis=1), labels.astype("uint8")


@pytest.mark.parametrize("temperature", [0.4, 1.0, 3.0])
def test_with_many_images_the_temperature_minimises_nll(temperature):
    log_probs, labels = held_out(5000, temperature)
    best = minimize_scalar(
        lambda t: metrics.summary(log_softmax(log_probs / t, axis=1), labels)["nll"],
        bounds=(0.1, 10),
    )
    fitted = Calibration.fit((log_probs, labels), None)
    assert fitted.temperature == pytest.approx(best.x, rel=0.01)
    assert fitted.temperature == pytest.approx(temperature, rel=0.05)
    assert fitted.apply(log_probs) == pytest.approx(log_softmax(log_probs / fitted.temperature, 1))


@pytest.mark.parametrize(("label", "low", "high"), [(0, 0.5, 1), (1, 1, 10)])
def test_ten_images_all_right_or_all_wrong_give_a_moderate_temperature(label, low, high):
    tuning = np.log(np.tile([0.9, 0.1], (10, 1))), np.full(10, label)
    assert low < Calibration.fit(tuning, None).temperature < high


def test_a_class_of_probability_zero_changes_nothing():
    log_probs, labels = held_out(200, 2.0)
    padded = np.c_[log_probs, np.full(200, -np.inf)]
    expected = Calibration.fit((log_probs, labels), None).temperature
    assert Calibration.fit((padded, labels), None).temperature == pytest.approx(expected)


def test_the_conformal_images_do_not_set_the_temperature():
    assert Calibration.fit(None, None) == Calibration(1.0, ())
    fitted = Calibration.fit(None, held_out(30, 3.0))
    assert (fitted.temperature, len(fitted.scores)) == (1.0, 30)


@pytest.mark.parametrize(("coverage", "count"), [(0.9, 9), (0.8, 49), (0.95, 99)])
def test_coverage_over_many_random_splits(coverage, count):
    log_probs, labels = held_out(3000, 2.0)
    rng = np.random.default_rng(1)
    measured = []
    for _ in range(300):
        tuning, conformal, test = np.split(rng.permutation(3000)[:500], [20, 20 + count])
        fitted = Calibration.fit(*((log_probs[part], labels[part]) for part in (tuning, conformal)))
        sets = fitted.sets(np.exp(fitted.apply(log_probs[test])), coverage)
        measured.append(sets[np.arange(len(test)), labels[test]].mean())
    assert np.mean(measured) == pytest.approx(coverage, abs=3 * np.std(measured) / 300**0.5)


def test_sets_worked_example():
    calibration = Calibration(scores=(0.1, 0.3, 0.5, 0.9))
    probs = np.array([[0.6, 0.3, 0.1], [0.4, 0.4, 0.2]])
    assert calibration.sets(probs, 0.6).tolist() == [[True, True, False], [True, True, False]]
    assert calibration.sets(probs, 0.4).tolist() == [[True, False, False], [False] * 3]
    assert calibration.sets(probs, 0.8).all()


@pytest.mark.parametrize(("coverage", "needed"), [(0.5, 1), (0.9, 9), (0.95, 19), (0.999, 999)])
def test_too_few_images_says_how_many_are_needed(coverage, needed):
    Calibration(scores=(0.5,) * needed).check(coverage)
    with pytest.raises(HatchrunError, match=f"at least {needed} .* there are {needed - 1}"):
        Calibration(scores=(0.5,) * (needed - 1)).sets(np.ones((1, 1)), coverage)


@pytest.mark.parametrize("coverage", [0, 1, 90, float("nan")])
def test_coverage_is_a_share(coverage):
    with pytest.raises(HatchrunError, match="between 0 and 1"):
        Calibration().check(coverage)


def test_json_round_trip():
    fitted = Calibration.fit(held_out(50, 2.0), held_out(50, 2.0, seed=1))
    assert Calibration.from_json(json.loads(json.dumps(fitted.to_json()))) == fitted


@pytest.mark.parametrize("value", [{}, None, {"temperature": 0, "scores": []}])
def test_damaged_json_is_refused(value):
    with pytest.raises(HatchrunError, match="damaged"):
        Calibration.from_json(value)
