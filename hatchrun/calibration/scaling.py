"""Fitting the temperature, and a bias for each class where the held-out samples call for one."""

import math
from typing import NamedTuple

import numpy as np

from hatchrun.calibration.outputs import OutOfFold, Outputs
from hatchrun.clusters import design_effect

# The deviation of a normal prior on ln T, around T = 1. Without it, a few images that are all right
# drive T to 0 and a few that are all wrong drive it to infinity. It is tighter below 1, since
# sharpening on thin evidence costs more than softening does.
_SOFTER_DEVIATION, _SHARPER_DEVIATION = 0.5, 0.2
_MAX_TEMPERATURE = 100.0
_BIAS_DEVIATIONS = (0.3, 1.0, 3.0)  # the normal priors on the biases that are tried
# How many times likelier the held-out labels must become for biases to be used, and for a fitted
# temperature to be used in full.
_ODDS_FOR_A_BIAS, _ODDS_FOR_A_TEMPERATURE = 10, 2
# Folds calibrate single members. The mean of many is more often right than any one, but less sure,
# so its logits are sharpened by this fraction.
_ENSEMBLE_GAIN = 0.2


class _Fit(NamedTuple):
    temperature: float
    bias: tuple[float, ...]
    log_evidence: float  # the log of how likely the labels are under the priors


def fit_scaling(held_out: Outputs, has_prior: bool = True) -> tuple[float, tuple[float, ...]]:
    """The temperature and the biases, as far as the evidence supports them.

    The biases are empty unless they explain the labels much better. Without biases, the temperature
    stays 1 unless the odds favour a fitted one, and moves to that one as they grow.

    Under cross-fitting every label counts, which is evidence enough to do without the prior.
    """
    # A class of probability 0 would put 0 * inf in the gradient.
    logits = np.nan_to_num(np.asarray(held_out.pooled, dtype=np.float64), neginf=-1e3)
    labels = held_out.targets.astype(np.intp)
    log_probs = log_softmax(logits)
    weight = 1 / design_effect(_errors(log_probs, labels), held_out.clusters)
    unscaled = weight * log_probs[np.arange(len(labels)), labels].sum()
    plain = _fit(logits, labels, weight, 0.0)
    fits = [_fit(logits, labels, weight, deviation) for deviation in _BIAS_DEVIATIONS]
    biased = max(fits, key=lambda fit: fit.log_evidence)
    if biased.log_evidence - max(plain.log_evidence, unscaled) > math.log(_ODDS_FOR_A_BIAS):
        return biased.temperature, biased.bias
    if not has_prior:
        return _free_temperature(logits, labels, weight), ()
    trust = min(max(plain.log_evidence - unscaled, 0) / math.log(_ODDS_FOR_A_TEMPERATURE), 1)
    return plain.temperature**trust, ()


def ensemble_sharpening(held_out: Outputs, folds: OutOfFold | None) -> float:
    """What to divide a fitted temperature by, if `folds` are among the `held_out` samples."""
    if folds is None:
        return 1.0
    of_single_members = len(folds.rows) / len(held_out.targets)
    return 1 + _ENSEMBLE_GAIN * (1 - 1 / folds.members) * of_single_members


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _free_temperature(logits: np.ndarray, labels: np.ndarray, weight: float) -> float:
    """The likeliest temperature. Firth's (1993) correction keeps it above 0 without errors."""
    from scipy.optimize import minimize_scalar  # slow to import

    def objective(log_temperature: float) -> float:
        log_probs = log_softmax(logits * math.exp(-log_temperature))
        information = _spread(log_probs) * math.exp(2 * log_temperature)
        likelihood = weight * log_probs[np.arange(len(labels)), labels].sum()
        return -likelihood - math.log(information + 1e-300) / 2

    limit = math.log(_MAX_TEMPERATURE)
    return math.exp(minimize_scalar(objective, bounds=(-limit, limit)).x)


def _spread(log_probs: np.ndarray) -> float:
    """The variance of the logits under each sample's probabilities, summed over the samples."""
    probs = np.exp(log_probs)
    return float(np.vdot(probs, np.square(log_probs - (probs * log_probs).sum(1, keepdims=True))))


def _fit(logits: np.ndarray, labels: np.ndarray, weight: float, bias_deviation: float) -> _Fit:
    """The most probable temperature and biases, if each sample counts `weight` times."""
    from scipy.optimize import minimize  # slow to import

    rows, classes = np.arange(len(labels)), logits.shape[1]

    def log_probs(x: np.ndarray) -> np.ndarray:
        """`x` is ln T, and then the biases in units of their deviation."""
        return log_softmax(logits * math.exp(-x[0]) + bias_deviation * x[1:])

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        found = log_probs(x)
        errors = weight * _errors(found, labels)
        slopes = np.r_[-np.vdot(errors, logits) * math.exp(-x[0]), bias_deviation * errors.sum(0)]
        deviation = _SOFTER_DEVIATION if x[0] > 0 else _SHARPER_DEVIATION
        prior_slopes = np.r_[x[0] / deviation**2, x[1:]]
        return x @ prior_slopes / 2 - weight * found[rows, labels].sum(), slopes + prior_slopes

    bounds = [(-math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)), *[(None, None)] * classes]
    best = minimize(objective, np.zeros(classes + 1), jac=True, method="L-BFGS-B", bounds=bounds)
    # Laplace's approximation: a parameter costs more, the more narrowly it had to be chosen.
    found = log_probs(best.x)
    probs, spread = np.exp(found), _spread(found)
    cost = math.log1p(weight * spread * ((_SOFTER_DEVIATION + _SHARPER_DEVIATION) / 2) ** 2) / 2
    curvatures = weight * (probs * (1 - probs)).sum(0) * classes / max(classes - 1, 1)
    cost += np.log1p(bias_deviation**2 * curvatures).sum() / 2 * (1 - 1 / classes)
    bias = tuple((bias_deviation * best.x[1:]).tolist()) if bias_deviation else ()
    return _Fit(math.exp(best.x[0]), bias, -best.fun - cost)


def _errors(log_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The probabilities less the one-hot labels, which is the NLL's gradient in the logits."""
    errors = np.exp(log_probs)
    errors[np.arange(len(labels)), labels] -= 1
    return errors
