"""How well an ensemble does on labelled images, where it goes wrong, and how many it would accept.

All of it is after calibration, since that is what `predict` gives.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatchrun import metrics
from hatchrun.calibration.acceptance import needed_to_accept
from hatchrun.calibration.outputs import Outputs, read_clusters
from hatchrun.calibration.thresholds import is_beyond
from hatchrun.clusters import cluster_count, effective_count, interval_factor, numbered
from hatchrun.metrics import ImageScores, ValueScores
from hatchrun.runfolder.chunks import chunks
from hatchrun.runfolder.result import Scored
from hatchrun.utils.errors import HatchrunError

type Scores = ImageScores | ValueScores

LISTED = 20  # how many mistakes, and how many suspects, the report shows
MAX_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2)
_PLOTTED = 2000  # a regression's values, at most


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What does not apply to the kind of target is empty."""

    kind: str  # as `task.target` names it
    classes: list[str]
    coverage: float
    test_images: int
    test_groups: int  # the clusters among the test images; 0 if an older run did not count them
    scores: dict[str, float]  # Table 1's columns, without those that could not be measured
    conformal_note: str  # why there are no conformal scores, if there are none
    guessing: dict[str, Any]  # the scores of one answer for all, and whether they were `beaten`
    # classes.csv's columns, and `right`, `recall_interval` and `train_images`
    per_class: list[dict[str, Any]]
    confusion: dict[str, list[int]]  # `true`, `predicted` and `images` of each pair that occurs
    pooled_classes: list[int]  # too rare for a conformal threshold of their own
    acceptance: list[dict[str, Any]]  # what each of a few `max_error`s does to the test images
    mistakes: list[dict[str, Any]]  # the worst ones, if the test images have paths
    scatter: dict[str, list[float]]  # a regression's `true` and `predicted` values

    @property
    def in_groups(self) -> str:
        """The words that follow the number of test images, if some of them form groups."""
        count = self.test_groups
        return f" in {count:,} group{'s' * (count > 1)}" if 0 < count < self.test_images else ""


def findings_of(scored: Scored, max_errors: Iterable[float] = MAX_ERRORS) -> Findings:
    target, test = scored.target, scored.test
    images = image_scores(scored, test, calibrated=True)
    scores, note, covered = with_intervals(images, scored), "", None
    try:
        target.check(scored.coverage, None)
    except HatchrunError as error:
        note = str(error)
    else:
        covered, sizes = _in_chunks(lambda x: target.covered(x, scored.coverage), test)
        scores["conformal_coverage"], scores["conformal_set_size"] = covered.mean(), sizes.mean()
    if (flags := is_beyond(test.distances, target.calibration.unfamiliar_above)) is not None:
        scores["unfamiliar"] = flags.mean()
    has_sets = target.classifies and covered is not None
    return Findings(
        kind=target.name,
        classes=scored.classes,
        coverage=scored.coverage,
        test_images=len(test.targets),
        test_groups=cluster_count(test.clusters, len(test.targets)),
        scores={name: float(value) for name, value in scores.items()},
        conformal_note=note,
        guessing=guessing(scored, images),
        per_class=_per_class(scored, images, covered),
        confusion=_confusion(scored, images) if target.classifies else {},
        pooled_classes=target.calibration.pooled_classes(scored.coverage) if has_sets else [],
        acceptance=[_acceptance(scored, images, rate) for rate in max_errors]
        if isinstance(images, ImageScores)
        else [],
        mistakes=_mistakes(scored, images),
        scatter=_scatter(scored) if isinstance(images, ValueScores) else {},
    )


def image_scores(scored: Scored, outputs: Outputs, calibrated: bool) -> Scores:
    return _in_chunks(lambda x: scored.target.image_scores(x, calibrated), outputs)


def with_intervals(images: Scores, scored: Scored) -> dict[str, float]:
    """The scores of the test images, each with its `_low` and `_high` if it has any."""
    scores = images.summary(scored.ece_bins)
    for name, (low, high) in images.intervals(scored.ece_bins, scored.test.clusters).items():
        scores |= {f"{name}_low": low, f"{name}_high": high}
    return scores


def joined(pieces: list[Any]) -> Any:
    """Tuples of arrays with a row for each image, as one such tuple."""
    columns = map(np.concatenate, zip(*pieces, strict=True))
    return getattr(pieces[0], "_make", tuple)(columns)


def _in_chunks(call: Callable[[Outputs], Any], outputs: Outputs) -> Any:
    return joined([call(outputs.take(rows)) for rows in chunks(outputs.pooled)])


def guessing(scored: Scored, images: Scores) -> dict[str, Any]:
    """The scores of giving every image the best single answer, and whether the ensemble beats it.

    It does if its NLL is significantly better, or else its classes are. With a rare class, useful
    probabilities may never change the label.
    """
    count, clusters = len(scored.labels), scored.test.clusters
    guessed = scored.target.guessed(scored.labels)
    gain = guessed.nll - images.nll
    if isinstance(images, ValueScores) and isinstance(guessed, ValueScores):
        gain = (guessed.squared - images.squared) / (guessed.squared.mean() or 1)
    margin = metrics.Z_95 * gain.std() / math.sqrt(count) * interval_factor(gain, clusters)
    beaten = (scored.labels == scored.labels[0]).all()  # a test set of one label cannot tell
    beaten |= gain.mean() > margin + 1e-6 and not metrics.has_too_few_clusters(clusters)
    if scored.target.classifies and isinstance(images, ImageScores):
        true, predicted = (_counts(scored, x) for x in (scored.labels, images.predicted))
        right_by_chance = true @ predicted / count**2
        beaten |= metrics.proportion_interval(images.right, clusters)[0] > right_by_chance
    return guessed.summary(scored.ece_bins) | {"beaten": bool(beaten)}


def _counts(scored: Scored, labels: np.ndarray) -> np.ndarray:
    return np.bincount(labels, minlength=len(scored.classes))


def _per_class(scored: Scored, images: Scores, covered: np.ndarray | None) -> list[dict[str, Any]]:
    """A row for each class or label. A fraction of no images is None."""
    clusters, rows = numbered(scored.test.clusters, len(scored.labels)), []
    for k, name in enumerate(scored.classes):
        has, given = (scored.target.has(x, k) for x in (scored.labels, images.predicted))
        total, right = int(has.sum()), int(given[has].sum())
        interval = metrics.proportion_interval(given[has], clusters[has]) if total else None
        rows.append(
            {
                "class": name,
                "images": total,
                "precision": _fraction(right, int(given.sum())),
                "recall": _fraction(right, total),
                "recall_interval": interval,
                "coverage": None if covered is None else _fraction(int(covered[has].sum()), total),
                "right": right,
                "train_images": None
                if scored.train_counts is None
                else int(scored.train_counts[k]),
            }
        )
    return rows


def _confusion(scored: Scored, images: Scores) -> dict[str, list[int]]:
    pairs, counts = np.unique([scored.labels, images.predicted], axis=1, return_counts=True)
    return {"true": pairs[0].tolist(), "predicted": pairs[1].tolist(), "images": counts.tolist()}


def _acceptance(scored: Scored, images: ImageScores, max_error: float) -> dict[str, Any]:
    """What one error rate does. If it cannot be promised, nothing is accepted."""
    target, test, rule = scored.target, scored.test, scored.target.calibration
    clusters = read_clusters(rule.confidence_clusters, 0)
    row: dict[str, Any] = {
        "max_error": max_error,
        "needed": needed_to_accept(max_error),
        "too_few": True,
        # What the held-out images that could be accepted are worth, if they come in groups.
        "groups": int(effective_count(clusters, len(clusters))),
    }
    row |= {"accept_from": None, "accepted": 0, "wrong": 0, "wrong_by_class": []}
    with suppress(HatchrunError):
        threshold = rule.accept_from(max_error)
        accepted = rule.decide(images.confidence, test.distances, max_error) == "accept"
        wrong = accepted & ~images.right
        true, predicted = scored.labels[wrong], images.predicted[wrong]
        missed = (
            target.has(true, k) & ~target.has(predicted, k) for k in range(len(scored.classes))
        )
        row |= {
            "too_few": False,
            "accept_from": threshold if math.isfinite(threshold) else None,
            "accepted": int(accepted.sum()),
            "wrong": int(wrong.sum()),
            "wrong_by_class": [int(each.sum()) for each in missed],
        }
        if accepted.any():
            clusters = numbered(test.clusters, len(accepted))[accepted]
            row["error_interval"] = metrics.proportion_interval(wrong[accepted], clusters)
    return row


def _mistakes(scored: Scored, images: Scores) -> list[dict[str, Any]]:
    """The most confident wrong predictions, or a regression's largest errors."""
    if scored.test_paths is None:
        return []
    if isinstance(images, ImageScores):
        name, sizes, wrong = "confidence", images.confidence, np.flatnonzero(~images.right)
    else:
        name, sizes, wrong = "error", images.absolute, np.flatnonzero(images.absolute)
    rows = wrong[np.argsort(-sizes[wrong], kind="stable")[:LISTED]]
    texts = (scored.target.text(x[rows], scored.classes) for x in (scored.labels, images.predicted))
    return [
        {"index": i, "path": scored.test_paths[i], "true_label": true, "label": predicted}
        | {name: float(sizes[i])}
        for i, true, predicted in zip(rows.tolist(), *texts, strict=True)
    ]


def _scatter(scored: Scored) -> dict[str, list[float]]:
    true, predicted = scored.labels.ravel(), scored.test.pooled.ravel()
    rows = np.unique(np.linspace(0, len(true) - 1, _PLOTTED).astype(int))
    return {"true": true[rows].tolist(), "predicted": predicted[rows].tolist()}


def _fraction(count: int, whole: int) -> float | None:
    return count / whole if whole else None
