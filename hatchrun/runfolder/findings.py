"""Where an ensemble goes wrong on the test images, and how many of them it would accept.

Each function takes the images' calibrated scores, since those are what `predict` gives.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from hatchrun import metrics
from hatchrun.calibration.acceptance import needed_to_accept
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import read_clusters
from hatchrun.clusters import effective_count, interval_factor, numbered
from hatchrun.metrics import ImageScores
from hatchrun.runfolder.result import Result
from hatchrun.utils.errors import HatchrunError

LISTED = 20  # how many mistakes, and how many suspects, the report shows
_MAX_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2)


def guessing(result: Result, images: ImageScores) -> dict[str, Any]:
    """The scores of guessing from the class shares alone, and whether the ensemble beats that.

    It does if either its labels or its probabilities are significantly better. With a rare class,
    useful probabilities may never change the label.
    """
    count, clusters = len(result.labels), result.test.clusters
    frequencies = _by_class(result, result.labels) / count
    right_by_chance = frequencies @ _by_class(result, images.predicted) / count
    guessed_nll = -np.log(frequencies[result.labels])
    gain = guessed_nll - images.nll
    margin = metrics.Z_95 * gain.std() / math.sqrt(count) * interval_factor(gain, clusters)
    beaten = (
        frequencies.max() == 1  # a test set of one class cannot tell
        or metrics.proportion_interval(images.right, clusters)[0] > right_by_chance
        or (gain.mean() > margin + 1e-6 and not metrics.has_too_few_clusters(clusters))
    )
    return {
        "acc": float(frequencies.max()),
        "nll": float(guessed_nll.mean()),
        "beaten": bool(beaten),
    }


def per_class(
    result: Result, images: ImageScores, covered: np.ndarray | None
) -> list[dict[str, Any]]:
    """A row for each class. A fraction of no images is None."""
    labels, trained = result.labels, result.train_counts
    total, right, predicted = (
        _by_class(result, x).tolist() for x in (labels, labels[images.right], images.predicted)
    )
    in_set = None if covered is None else _by_class(result, labels[covered]).tolist()
    clusters = numbered(result.test.clusters, len(labels))

    def recall_interval(rows: np.ndarray) -> tuple[float, float] | None:
        return (
            metrics.proportion_interval(images.right[rows], clusters[rows]) if rows.any() else None
        )

    return [
        {
            "class": name,
            "images": total[k],
            "precision": _fraction(right[k], predicted[k]),
            "recall": _fraction(right[k], total[k]),
            "recall_interval": recall_interval(labels == k),
            "coverage": None if in_set is None else _fraction(in_set[k], total[k]),
            "right": right[k],
            "train_images": None if trained is None else int(trained[k]),
        }
        for k, name in enumerate(result.classes)
    ]


def confusion(result: Result, images: ImageScores) -> dict[str, list[int]]:
    pairs, counts = np.unique([result.labels, images.predicted], axis=1, return_counts=True)
    return {"true": pairs[0].tolist(), "predicted": pairs[1].tolist(), "images": counts.tolist()}


def acceptance(
    result: Result, images: ImageScores, calibration: Calibration
) -> list[dict[str, Any]]:
    """A row for each of a few error rates. Those that cannot be promised accept nothing."""
    rows, clusters = [], read_clusters(calibration.confidence_clusters, 0)
    for max_error in _MAX_ERRORS:
        row: dict[str, Any] = {
            "max_error": max_error,
            "needed": needed_to_accept(max_error),
            "too_few": True,
            # What the held-out images that could be accepted are worth, if they come in groups.
            "groups": int(effective_count(clusters, len(clusters))),
        }
        row |= {"accept_from": None, "accepted": 0, "wrong": 0, "wrong_by_class": []}
        with suppress(HatchrunError):
            threshold = calibration.accept_from(max_error)
            accepted = (
                calibration.decide(images.confidence, result.test.distances, max_error) == "accept"
            )
            row |= {
                "too_few": False,
                "accept_from": threshold if math.isfinite(threshold) else None,
                "accepted": int(accepted.sum()),
                "wrong": int((accepted & ~images.right).sum()),
                "wrong_by_class": _by_class(
                    result, result.labels[accepted & ~images.right]
                ).tolist(),
            }
        rows.append(row)
    return rows


def mistakes(result: Result, images: ImageScores) -> list[dict[str, Any]]:
    """The most confident wrong predictions."""
    if result.test_paths is None:
        return []
    wrong = np.flatnonzero(~images.right)
    return [
        {
            "index": int(i),
            "path": str(result.test_paths[i]),
            "true_label": int(result.labels[i]),
            "label": int(images.predicted[i]),
            "confidence": float(images.confidence[i]),
        }
        for i in wrong[np.argsort(-images.confidence[wrong], kind="stable")[:LISTED]]
    ]


def _by_class(result: Result, labels: np.ndarray) -> np.ndarray:
    return np.bincount(labels, minlength=len(result.classes))


def _fraction(count: int, whole: int) -> float | None:
    return count / whole if whole else None
