import json
import shutil

import crepes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from support import ROOT, manifest

import hatchrun
from hatchrun import metrics
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import Outputs
from hatchrun.calibration.thresholds import TIE, is_beyond
from hatchrun.calibration.values import RegressionCalibration
from hatchrun.utils.errors import HatchrunError


def held_out(images, temperature=1.0, seed=0):
    """Predictions that this temperature calibrates, and their labels."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(images, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return Outputs(log_softmax(logits * temperature, axis=1), labels.astype("uint8"))


@pytest.mark.parametrize("temperature", [0.4, 1.0, 3.0])
def test_with_many_images_the_temperature_minimises_nll(temperature):
    log_probs, labels, *_ = held_out(5000, temperature)
    best = minimize_scalar(
        lambda t: metrics.summary(log_softmax(log_probs / t, axis=1), labels)["nll"],
        bounds=(0.1, 10),
    )
    fitted = Calibration.fit(Outputs(log_probs, labels), None)
    assert fitted.temperature == pytest.approx(best.x, rel=0.03)
    assert fitted.temperature == pytest.approx(temperature, rel=0.05)
    assert fitted.apply(log_probs) == pytest.approx(log_softmax(log_probs / fitted.temperature, 1))


@pytest.mark.parametrize(("label", "low", "high"), [(0, 0.5, 1), (1, 1, 10)])
def test_ten_images_all_right_or_all_wrong_give_a_moderate_temperature(label, low, high):
    tuning = Outputs(np.log(np.tile([0.9, 0.1], (10, 1))), np.full(10, label))
    assert low <= Calibration.fit(tuning, None).temperature <= high


@pytest.mark.parametrize("images", [20, 50])
def test_few_images_do_no_harm_and_still_soften_an_overconfident_ensemble(images):
    def nll(temperature, fitted):
        test = held_out(2000, temperature, seed=99)
        return metrics.nll(np.exp(fitted.apply(test.pooled)), test.targets)

    def mean_nll(temperature):
        halves = (held_out(images, temperature, seed) for seed in range(20))
        return np.mean([nll(temperature, Calibration.fit(half, None)) for half in halves])

    best, overconfident = nll(1, Calibration()), nll(2.5, Calibration())
    assert mean_nll(1) < 1.02 * best
    assert mean_nll(2.5) - best < 0.3 * (overconfident - best)


def test_a_small_easy_set_with_one_doubtful_mistake_is_left_as_it_is():
    probs = np.r_[np.tile([0.99, 0.01], (48, 1)), [[0.7, 0.3], [0.8, 0.2], [0.3, 0.7]]]
    fitted = Calibration.fit(Outputs(np.log(probs), np.zeros(51, int)), None)
    assert (fitted.temperature, fitted.bias) == (1, ())


@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.6, 0.3, 0.05, 0.05]])
def test_biases_give_back_the_class_frequencies_only_where_they_were_lost(shares):
    rng = np.random.default_rng(0)
    tuning, test = imbalanced(rng, 600, shares), imbalanced(rng, 5000, shares)
    assert Calibration.fit(tuning, None).bias == ()
    # Balancing weights in the loss take the class frequencies out of the probabilities.
    weighted = [log_softmax(x.pooled - np.log(shares), axis=1) for x in (tuning, test)]
    fitted = Calibration.fit(tuning._replace(pooled=weighted[0]), None)
    assert np.exp(fitted.apply(weighted[1])).mean(0) == pytest.approx(shares, abs=0.04)


def test_copies_are_no_further_evidence_for_the_scaling():
    log_probs, labels, *_ = held_out(30, 1.5)
    rows = np.repeat(np.arange(30), 20)
    once = Calibration.fit(Outputs(log_probs, labels), None)
    copied = Calibration.fit(Outputs(log_probs[rows], labels[rows], clusters=rows), None)
    assert copied.temperature == pytest.approx(once.temperature, rel=0.05) and not copied.bias


def test_a_class_of_probability_zero_changes_nothing():
    log_probs, labels, *_ = held_out(200, 2.0)
    padded = np.c_[log_probs, np.full(200, -np.inf)]
    expected = Calibration.fit(Outputs(log_probs, labels), None).temperature
    assert Calibration.fit(Outputs(padded, labels), None).temperature == pytest.approx(
        expected, rel=1e-3
    )


def test_both_halves_set_the_temperature_and_one_the_sets():
    assert Calibration.fit(None, None).temperature == 1
    fitted = Calibration.fit(held_out(1, 3.0), held_out(30, 3.0))
    assert fitted.temperature > 1.5 and len(fitted.scores) == 30


def imbalanced(rng, images, shares):
    """A weak classifier's true posteriors, which seldom favour a rare class."""
    labels = rng.choice(len(shares), images, p=shares)
    logits = 1.5 * (1.5 * np.eye(len(shares))[labels] + rng.normal(size=(images, len(shares))))
    return Outputs(log_softmax(logits + np.log(shares), axis=1), labels)


@pytest.mark.parametrize(
    ("shares", "images", "pooled"),
    [([0.95, 0.05], 500, []), ([0.9] + [0.02] * 5, 150, [1, 2, 3, 4, 5]), ([0.97, 0.03], 100, [1])],
)
def test_the_level_holds_for_rare_classes(shares, images, pooled):
    rng = np.random.default_rng(0)
    test, covered, named = imbalanced(rng, 4000, shares), [], []
    for _ in range(100):
        fitted = Calibration.fit(None, imbalanced(rng, images, shares))
        sets = fitted.sets(np.exp(fitted.apply(test.pooled)), 0.9)
        assert sets.any(1).all()
        covered.append([sets[test.targets == k, k].mean() for k in range(len(shares))])
        named.append(fitted.pooled_classes(0.9) == pooled)
    usual, *rare = np.mean(covered, axis=0)
    assert np.mean(named) > 0.9 and usual > 0.9
    # Three images are too few for a threshold, so their class is in every set.
    assert np.mean(rare) == 1 if pooled == [1] else 0.87 < np.mean(rare) < 0.97


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.55, 0.8, 0.9]))
def test_sets_are_those_of_crepes_and_the_predicted_class(seed, coverage):
    log_probs, labels, *_ = held_out(300, seed=seed)
    probs = np.exp(held_out(20, seed=seed + 1)[0])
    reference = crepes.ConformalClassifier().fit(-log_probs[range(300), labels], bins=labels)
    p_values = [
        reference.predict_p(-np.log(probs), bins=np.full(20, k), smoothing=False)[:, k]
        for k in range(5)
    ]
    expected = (np.transpose(p_values) > 1 - coverage + 1e-9) | np.eye(5, dtype=bool)[
        probs.argmax(1)
    ]
    conformal = Outputs(log_probs, labels)
    fitted = Calibration().with_thresholds(conformal, conformal)
    is_tie = np.isclose(probs, fitted.set_thresholds(coverage), rtol=2 * TIE, atol=0)
    assert (fitted.sets(probs, coverage) == expected)[~is_tie].all()


@pytest.fixture
def load_with(tmp_path):
    """Opens an ensemble of format 1, which has no checksum, with other fields in its manifest."""
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/run/ensemble", tmp_path / "saved")

    def load(**fields):
        (folder / "manifest.json").write_text(json.dumps(manifest(folder) | fields))
        return hatchrun.load(folder)

    return load


def test_format_1_gives_sets_from_one_threshold_but_no_decisions(load_with, tmp_path):
    ensemble = load_with(calibration={"temperature": 1.0, "scores": [0.1, 0.3, 0.5, 0.9]})
    old = ensemble.calibration
    probs = np.array([[0.6, 0.3, 0.1], [0.35, 0.45, 0.2]])
    assert old.sets(probs, 0.6).tolist() == [[True, True, False], [True, True, False]]
    assert old.sets(probs, 0.4).tolist() == [[True, False, False], [False, True, False]]
    assert old.sets(probs, 0.8).all()
    assert old.unfamiliar(np.ones(2)) is None
    ensemble.save(tmp_path / "again")
    saved_again = hatchrun.load(tmp_path / "again").calibration
    assert saved_again == old
    with pytest.raises(HatchrunError, match="format 1"):
        saved_again.accept_from(0.5)


@pytest.mark.parametrize(("coverage", "needed"), [(0.5, 1), (0.9, 9), (0.95, 19), (0.999, 999)])
def test_too_few_images_says_how_many_are_needed(coverage, needed):
    def of(count):
        return Calibration(scores=(0.5,) * count, labels=(0,) * count, class_count=1)

    of(needed).check(coverage)
    with pytest.raises(HatchrunError, match=f"at least {needed} .* there are {needed - 1}"):
        of(needed - 1).sets(np.ones((1, 1)), coverage)


@pytest.mark.parametrize("coverage", [0, 1, 90, float("nan")])
def test_coverage_is_a_fraction(coverage):
    with pytest.raises(HatchrunError, match="between 0 and 1"):
        Calibration().check(coverage)


def test_json_round_trip():
    tuning = held_out(50)._replace(distances=np.ones(50))
    fitted = Calibration.fit(tuning, held_out(50, seed=1)._replace(distances=np.arange(50)))
    assert Calibration.model_validate_json(fitted.model_dump_json()) == fitted


@pytest.mark.parametrize(
    "value",
    [
        {},
        "text",
        {"scores": [0.5]},
        {"temperature": 1},
        {"temperature": 0, "scores": []},
        {"temperature": 1, "scores": [0.5], "labels": [0, 1]},
        {"temperature": 1, "scores": [0.5], "bias": [0, 1]},
        {"temperature": 1, "scores": [0.5], "score_clusters": [0, 0]},
    ],
)
def test_a_damaged_calibration_is_refused(load_with, value):
    with pytest.raises(HatchrunError, match="damaged"):
        load_with(calibration=value)


@pytest.mark.parametrize(
    "value",
    [
        {},
        "text",
        {"temperature": 0, "scores": []},
        {"noise": -1, "scores": [1], "unfamiliar_above": None},
        {"noise": {}, "scores": [1], "unfamiliar_above": None},
        {"noise": 1, "scores": 1, "unfamiliar_above": None},
    ],
)
def test_a_regressions_damaged_calibration_is_refused(load_with, value):
    load_with(calibration=None, regression={"noise": 1, "scores": [1], "unfamiliar_above": None})
    with pytest.raises(HatchrunError, match="damaged"):
        load_with(calibration=None, regression=value)


def values(rng, count, shape=(2,)):
    """Each output has its own unit. The members' disagreement is a true part of the error."""
    units = np.logspace(-3, 3, np.prod(shape, dtype=int)).reshape(shape)
    disagreement = rng.uniform(0, 1, (count, *shape)) * units**2
    errors = rng.normal(size=disagreement.shape) * np.sqrt(disagreement + 2 * units**2)
    return Outputs(np.ones_like(errors), 1 + errors, rng.random(count), disagreement)


@pytest.mark.parametrize("shape", [(), (2,), (8, 8)])
def test_a_regression_finds_its_noise_and_covers_each_output(shape):
    rng = np.random.default_rng(0)
    tuning, conformal, test = (values(rng, 4000, shape) for _ in range(3))
    saved = json.dumps(RegressionCalibration.fit(tuning, conformal).model_dump(mode="json"))
    fitted = RegressionCalibration.model_validate_json(saved)
    assert fitted.noise == pytest.approx(4 * tuning.disagreement.mean(0), rel=0.15)
    reach = fitted.half_width(0.9) * np.sqrt(test.disagreement + fitted.noise)
    assert (abs(test.targets - test.pooled) <= reach).mean(0) == pytest.approx(0.9, abs=0.03)
    unfamiliar = is_beyond(test.distances, fitted.unfamiliar_above)
    assert unfamiliar.mean() == pytest.approx(0.05, abs=0.015)
    assert len(saved) < 200_000


@given(st.integers(0, 2**32 - 1), st.integers(10, 18))
def test_intervals_are_those_of_crepes(seed, count):
    rng = np.random.default_rng(seed)
    conformal = values(rng, 10 * count + 5, ())
    fitted = RegressionCalibration.fit(values(rng, 20, ()), conformal)
    sigmas = np.sqrt(conformal.disagreement + fitted.noise)
    reference = crepes.ConformalRegressor().fit(conformal.targets - conformal.pooled, sigmas=sigmas)
    ((_, upper),) = reference.predict_int(np.zeros(1), sigmas=np.ones(1), confidence=0.9)
    assert fitted.half_width(0.9) == pytest.approx(upper * (1 + TIE))


def test_a_regression_with_few_or_perfect_predictions():
    assert RegressionCalibration.fit(None, None).noise == 0
    exact = Outputs(np.ones((8, 1)), np.ones(8), disagreement=np.zeros((8, 1)))
    fitted = RegressionCalibration.fit(exact, exact)
    assert fitted.half_width(0.8).tolist() == [0] and fitted.unfamiliar_above is None
    with pytest.raises(HatchrunError, match=r"at least 9 .* there are 8"):
        fitted.half_width(0.9)
