"""From a run's raw outputs to the numbers that its tables and figures show, as JSON values."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from hatchrun import metrics
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import Outputs
from hatchrun.clusters import cluster_count
from hatchrun.metrics import ImageScores
from hatchrun.runfolder import findings
from hatchrun.runfolder.chunks import chunks, entropies, probabilities
from hatchrun.runfolder.result import Result
from hatchrun.utils.errors import HatchrunError

_PASSES_PER_TRAINING_IMAGE = 3  # a backward pass costs about two forward passes
_CURVE_POINTS = 100
_HISTOGRAM_BINS = 30


def evaluate(result: Result) -> dict[str, Any]:
    """The measured fields of a `runfolder.FinishedRun`."""
    labels, bins, calibration = result.labels, result.ece_bins, result.calibration
    clusters = result.test.clusters
    raw = _image_scores(result.test.pooled, labels)
    calibrated = _image_scores(result.test.pooled, labels, calibration)
    single = _image_scores(result.single_log_probs, labels).summary(bins)
    # A bias can change the predicted class, and a user is told what `predict` will give.
    coverage, risk = (calibrated if result.own_images else raw).risk_coverage()
    shown = np.unique(np.linspace(0, len(labels) - 1, _CURVE_POINTS).astype(int))
    scores = _with_intervals(raw, bins, clusters) | {
        "single_acc": single["acc"],
        "single_nll": single["nll"],
        "aurc": float(risk.mean()),
    }
    reliability = {"raw": _reliability(raw, bins)}
    folds = result.out_of_fold.outputs if result.out_of_fold else None
    if halves := [x for x in (result.tuning, result.conformal, folds) if x is not None]:
        after = _with_intervals(calibrated, bins, clusters)
        scores |= {f"calibrated_{key}": x for key, x in after.items()}
        if result.own_images:
            scores |= {key: x for key, x in after.items() if key.startswith("acc")}
        scores["temperature"] = calibration.temperature
        reliability["calibrated"] = _reliability(calibrated, bins)
        held_out = _joined([_image_scores(x.pooled, x.targets) for x in halves]).summary(bins)
        scores |= {"val_acc": held_out["acc"], "val_nll": held_out["nll"]}
    conformal_note, covered, pooled = "", None, []
    try:
        calibration.check(result.coverage)
    except HatchrunError as error:
        conformal_note = str(error)
    else:
        covered, sizes = _sets(result, calibration)
        pooled = calibration.pooled_classes(result.coverage)
        scores["conformal_coverage"] = float(covered.mean())
        scores["conformal_set_size"] = float(sizes.mean())
    if (unfamiliar := calibration.unfamiliar(result.test.distances)) is not None:
        scores["unfamiliar"] = float(unfamiliar.mean())
    return {
        "held_out_images": sum(len(half.targets) for half in halves),
        "left_out_images": len(result.left_out),
        "test_groups": cluster_count(clusters, len(labels)),
        "scores": scores,
        "bias": list(calibration.bias),
        "conformal_note": conformal_note,
        "pooled_classes": pooled,
        "cost": _cost(result),
        **_members(result),
        "reliability": reliability,
        "risk_coverage": {"coverage": coverage[shown].tolist(), "risk": risk[shown].tolist()},
        "ood": {result.ood[0]: _detection(result.test, result.ood[1])} if result.ood else {},
        "guessing": findings.guessing(result, calibrated),
        "per_class": findings.per_class(result, calibrated, covered),
        "confusion": findings.confusion(result, calibrated),
        "acceptance": findings.acceptance(result, calibrated, calibration),
        "mistakes": findings.mistakes(result, calibrated),
        "suspects": [suspect._asdict() for suspect in result.suspects[: findings.LISTED]],
    }


def _image_scores(
    log_probs: np.ndarray, labels: np.ndarray, calibration: Calibration | None = None
) -> ImageScores:
    scale = calibration.apply if calibration else lambda x: x
    return _joined(
        [metrics.image_scores(scale(log_probs[i]), labels[i]) for i in chunks(log_probs)]
    )


def _joined(pieces: list[ImageScores]) -> ImageScores:
    return ImageScores(*map(np.concatenate, zip(*pieces, strict=True)))


def _with_intervals(
    images: ImageScores, bins: int, clusters: np.ndarray | None
) -> dict[str, float]:
    scores = images.summary(bins)
    for name, (low, high) in images.intervals(bins, clusters).items():
        scores |= {f"{name}_low": low, f"{name}_high": high}
    return scores


def _reliability(images: ImageScores, bins: int) -> dict[str, list[float]]:
    return {name: values.tolist() for name, values in images.reliability(bins)._asdict().items()}


def _sets(result: Result, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """For each test image: whether its conformal set holds its label, and the set's size."""
    covered, sizes = [], []
    for rows in chunks(result.test.pooled):
        probs = np.exp(calibration.apply(result.test.pooled[rows]))
        sets = calibration.sets(probs, result.coverage)
        covered.append(sets[np.arange(len(sets)), result.labels[rows]])
        sizes.append(sets.sum(1))
    return np.concatenate(covered), np.concatenate(sizes)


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
        "prediction_parameters": sum(n.parameters for n in networks if n.is_member or n.is_trunk),
        "prediction_multiply_adds": result.prediction_multiply_adds,
    }


def _members(result: Result) -> dict[str, Any]:
    """The scores of the first 1, 2, ... members, and the divergence between each two."""
    labels, all_members = result.labels, result.test.members
    by_size, jsd = defaultdict(list), np.zeros((len(all_members), len(all_members)))
    for rows in chunks(result.test.pooled, copies=len(all_members)):
        members = np.array([member[rows] for member in all_members], dtype=np.float64)
        jsd += metrics.jsd_matrix(probabilities(members)) * members.shape[1] / len(labels)
        # Probabilities are summed in log space, where they cannot underflow.
        for size, total in enumerate(np.logaddexp.accumulate(members), 1):
            by_size[size].append(metrics.image_scores(total - math.log(size), labels[rows]))
    return {
        "by_size": [_joined(pieces).summary(result.ece_bins) for pieces in by_size.values()],
        "jsd": jsd.tolist(),
    }


def _detection(test: Outputs, ood: Outputs) -> dict[str, Any]:
    """How well each kind of uncertainty tells out-of-distribution images from test images."""
    sides = test, ood
    uncertainty = {
        "max_probability": [-side.pooled.max(1) for side in sides],
        "entropy": [entropies(side.pooled) for side in sides],
        "mutual_information": [side.disagreement for side in sides],
    }
    if test.distances is not None and ood.distances is not None:
        uncertainty["distance"] = [test.distances, ood.distances]
    edges = np.linspace(0, math.log(test.pooled.shape[1]), _HISTOGRAM_BINS + 1)
    test_fractions, ood_fractions = (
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
        "test": test_fractions.tolist(),
        "foreign": ood_fractions.tolist(),
    }
