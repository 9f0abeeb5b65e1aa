"""From a run's raw outputs to the numbers that its tables and figures show, as JSON values."""

import math
from typing import Any

import numpy as np

from hatchrun import metrics
from hatchrun.inference.calibration import Calibration
from hatchrun.runfolder.result import Outputs, Result
from hatchrun.utils.errors import HatchrunError

_PASSES_PER_TRAINING_IMAGE = 3  # a backward pass costs about two forward passes
_CURVE_POINTS = 100
_HISTOGRAM_BINS = 30


def evaluate(result: Result) -> dict[str, Any]:
    """The measured fields of a `runfolder.FinishedRun`."""
    labels, bins = result.labels, result.ece_bins
    calibration = Calibration.fit(result.tuning, result.conformal)
    calibrated = calibration.apply(result.test.log_probs)
    probs = probabilities(result.test.log_probs)
    coverage, risk = metrics.risk_coverage(probs, labels)
    shown = np.unique(np.linspace(0, len(labels) - 1, _CURVE_POINTS).astype(int))
    single = metrics.summary(result.single_log_probs, labels, bins)
    scores = {
        **metrics.summary(result.test.log_probs, labels, bins),
        "single_acc": single["acc"],
        "single_nll": single["nll"],
        "aurc": metrics.aurc(probs, labels),
    }
    reliability = {"raw": _reliability(probs, result)}
    if result.tuning is not None:
        after = metrics.summary(calibrated, labels, bins)
        scores |= {"calibrated_nll": after["nll"], "calibrated_ece": after["ece"]}
        scores["temperature"] = calibration.temperature
        reliability["calibrated"] = _reliability(np.exp(calibrated), result)
    if parts := [part for part in (result.tuning, result.conformal) if part is not None]:
        log_probs, truth = (np.concatenate([part[i] for part in parts]) for i in (0, 1))
        held_out = metrics.summary(log_probs, truth, bins)
        scores |= {"val_acc": held_out["acc"], "val_nll": held_out["nll"]}
    conformal_note = ""
    try:
        sets = calibration.sets(np.exp(calibrated), result.coverage)
    except HatchrunError as error:
        conformal_note = str(error)
    else:
        scores["conformal_coverage"] = float(sets[np.arange(len(labels)), labels].mean())
        scores["conformal_set_size"] = float(sets.sum(1).mean())
    return {
        "held_out_images": sum(len(part[1]) for part in parts),
        "scores": scores,
        "conformal_note": conformal_note,
        "cost": _cost(result),
        "by_size": _by_size(result),
        "jsd": metrics.jsd_matrix(probabilities(result.test.member_log_probs)).tolist(),
        "reliability": reliability,
        "risk_coverage": {"coverage": coverage[shown].tolist(), "risk": risk[shown].tolist()},
        "ood": {result.ood[0]: _detection(result.test, result.ood[1])} if result.ood else {},
    }


def probabilities(log_probs: np.ndarray) -> np.ndarray:
    return np.exp(log_probs, dtype=np.float64)


def _reliability(probs: np.ndarray, result: Result) -> dict[str, list[float]]:
    totals = metrics.reliability(probs, result.labels, result.ece_bins)
    return {name: values.tolist() for name, values in totals._asdict().items()}


def _cost(result: Result) -> dict[str, float]:
    networks = result.networks
    epochs = sum(n.epochs for n in networks)
    per_image = sum(n.epochs * n.multiply_adds for n in networks)
    return {
        "epochs": epochs,
        "relative_cost": epochs / result.unit_epochs,
        "seconds": sum(n.seconds for n in networks),
        "extra_cost": sum(n.epochs for n in networks if not n.existed) / result.unit_epochs,
        "train_multiply_adds": _PASSES_PER_TRAINING_IMAGE * result.train_images * per_image,
        "relative_multiply_adds": per_image / (result.unit_epochs * result.unit_multiply_adds),
        "prediction_parameters": sum(n.parameters for n in networks if n.is_member),
        "prediction_multiply_adds": result.prediction_multiply_adds,
    }


def _by_size(result: Result) -> list[dict[str, float]]:
    """Scores of the first 1, 2, ... members, averaging probabilities without leaving log space."""
    rows = []
    total = np.full(result.test.log_probs.shape, -np.inf)
    for size, member in enumerate(result.test.member_log_probs, 1):
        np.logaddexp(total, member, out=total)
        rows.append(metrics.summary(total - math.log(size), result.labels, result.ece_bins))
    return rows


def _detection(test: Outputs, foreign: Outputs) -> dict[str, Any]:
    """How well each kind of uncertainty tells foreign images from test images."""
    sides = test, foreign
    uncertainty = {
        "max_probability": [-side.log_probs.max(1) for side in sides],
        "entropy": [metrics.entropy(probabilities(side.log_probs)) for side in sides],
        "mutual_information": [side.mutual_information for side in sides],
    }
    edges = np.linspace(0, math.log(test.log_probs.shape[1]), _HISTOGRAM_BINS + 1)
    test_shares, foreign_shares = (
        np.histogram(entropy.clip(0, edges[-1]), edges)[0] / len(entropy)
        for entropy in uncertainty["entropy"]
    )
    measures = metrics.auroc, metrics.aupr, metrics.fpr95
    return {
        "scores": [
            {"score": name, **{measure.__name__: measure(*pair) for measure in measures}}
            for name, pair in uncertainty.items()
        ],
        "entropy_edges": edges.tolist(),
        "test": test_shares.tolist(),
        "foreign": foreign_shares.tolist(),
    }
