"""From a run's raw outputs to the numbers that its tables and figures show, as JSON values."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from hatchrun import metrics
from hatchrun.calibration.outputs import Outputs
from hatchrun.metrics import ImageScores
from hatchrun.runfolder.chunks import chunks, entropies, probabilities
from hatchrun.runfolder.findings import LISTED, findings_of, image_scores, joined, with_intervals
from hatchrun.runfolder.result import Result

_PASSES_PER_TRAINING_IMAGE = 3  # a backward pass costs about two forward passes
_CURVE_POINTS = 100
_HISTOGRAM_BINS = 30
_MAIN = "acc", "nll", "rmse"  # the scores that the single network and the held-out images get


def evaluate(result: Result) -> dict[str, Any]:
    """The measured fields of a `runfolder.FinishedRun`, but for those of `of_members`."""
    found, bins, calibration = findings_of(result), result.ece_bins, result.target.calibration
    raw = image_scores(result, result.test, calibrated=False)
    single = image_scores(result, Outputs(result.single, result.labels), calibrated=False)
    scores = found.scores | (before := with_intervals(raw, result))
    scores |= {f"single_{k}": x for k, x in single.summary(bins).items() if k in _MAIN}
    folds = result.out_of_fold.outputs if result.out_of_fold else None
    if halves := [x for x in (result.tuning, result.conformal, folds) if x is not None]:
        scores |= {f"calibrated_{key}": found.scores[key] for key in before}
        # A bias can change the predicted class, and a user is told what `predict` will give.
        if result.own_images:
            scores |= {key: x for key, x in found.scores.items() if key.startswith("acc")}
        if result.target.classifies:
            scores["temperature"] = calibration.temperature
        held_out = joined([image_scores(result, x, calibrated=False) for x in halves])
        scores |= {f"val_{k}": x for k, x in held_out.summary(bins).items() if k in _MAIN}
    curves: dict[str, Any] = {"reliability": {}, "risk_coverage": {}}
    if isinstance(raw, ImageScores):
        curves, scores["aurc"] = _curves(result, raw, has_held_out=bool(halves))
    return vars(found) | {
        "held_out_images": sum(len(half.targets) for half in halves),
        "left_out_images": len(result.left_out),
        "scores": scores,
        "bias": list(calibration.bias) if result.target.classifies else [],
        "cost": _cost(result),
        **curves,
        "ood": {result.ood[0]: _detection(result.test, result.ood[1])} if result.ood else {},
        "suspects": [suspect._asdict() for suspect in result.suspects[:LISTED]],
    }


def _curves(result: Result, raw: ImageScores, has_held_out: bool) -> tuple[dict[str, Any], float]:
    """The reliability and the risk against coverage, and the area under the latter."""
    kinds: dict[str, Any] = {"raw": raw}
    if has_held_out:
        kinds["calibrated"] = image_scores(result, result.test, calibrated=True)
    coverage, risk = (kinds.get("calibrated", raw) if result.own_images else raw).risk_coverage()
    shown = np.unique(np.linspace(0, len(risk) - 1, _CURVE_POINTS).astype(int))
    reliability = {
        kind: {k: x.tolist() for k, x in images.reliability(result.ece_bins)._asdict().items()}
        for kind, images in kinds.items()
    }
    risk_coverage = {"coverage": coverage[shown].tolist(), "risk": risk[shown].tolist()}
    return {"reliability": reliability, "risk_coverage": risk_coverage}, float(risk.mean())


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


def of_members(result: Result) -> dict[str, Any]:
    """The scores of the first 1, 2, ... members, and the divergence between each two."""
    labels, all_members, target = result.labels, result.test.members, result.target
    by_size, jsd = defaultdict(list), np.zeros((len(all_members), len(all_members)))
    for rows in chunks(result.test.pooled, copies=len(all_members)):
        members = np.array([member[rows] for member in all_members], dtype=np.float64)
        if target.has_probabilities:
            jsd += metrics.jsd_matrix(probabilities(members)) * members.shape[1] / len(labels)
        for size, pooled in enumerate(target.running_means(members), 1):
            by_size[size].append(target.image_scores(Outputs(pooled, labels[rows]), False))
    return {
        "by_size": [joined(pieces).summary(result.ece_bins) for pieces in by_size.values()],
        "jsd": jsd.tolist() if target.has_probabilities else [],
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
