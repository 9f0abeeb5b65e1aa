"""A classifier's calibration: its scaling, its conformal sets and its rule for accepting."""

import math
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from hatchrun.calibration import acceptance, thresholds
from hatchrun.calibration.outputs import OutOfFold, Outputs, joined, read_clusters, stored_clusters
from hatchrun.calibration.scaling import fit_scaling, log_softmax
from hatchrun.clusters import effective_count, numbered
from hatchrun.utils.errors import HatchrunError

DECISIONS = ("accept", "review", "unfamiliar")
_FLOAT32_TIE = 5e-7  # a few steps of float32 just below 1
# Folds calibrate single members. The mean of many is more often right than any one, but less sure,
# so its logits are sharpened by this fraction.
_ENSEMBLE_GAIN = 0.2


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    bias: tuple[FiniteFloat, ...] = ()  # for each class, added after the temperature; or none
    scores: tuple[float, ...] = ()  # each conformal image's calibrated probability of its label
    labels: tuple[int, ...] = ()  # of the same images
    score_clusters: tuple[int, ...] = ()  # of the same images; empty if each is alone
    class_count: int = 0
    unfamiliar_above: float | None = None
    # The calibrated confidence of each held-out image that is not unfamiliar, highest first,
    # and the positions in that list of the wrong predictions.
    confidences: tuple[float, ...] = ()
    mistakes: tuple[int, ...] = ()
    # For the same list: the clusters, and the largest wrongly accepted fraction of a class if the
    # images are accepted up to each one. Without these fractions, only the overall rate is limited.
    confidence_clusters: tuple[int, ...] = ()
    worst_class_rates: tuple[float, ...] = ()
    avoids_ties: bool = False  # False in format 2 and before, whose thresholds are held-out values

    @model_validator(mode="after")
    def _has_lists_that_match(self) -> Self:
        if len(self.labels) != len(self.scores):
            raise ValueError("labels and scores differ in number")
        for name, count in [
            ("bias", self.class_count),
            ("score_clusters", len(self.scores)),
            ("confidence_clusters", len(self.confidences)),
            ("worst_class_rates", len(self.confidences)),
        ]:
            if len(getattr(self, name)) not in (0, count):
                raise ValueError(f"{name} has the wrong length")
        return self

    @classmethod
    def fit(
        cls, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        """All these samples set the scaling and the decisions. All but `tuning` set the sets."""
        conformal = joined(conformal, folds.outputs if folds else None)
        if (held_out := joined(tuning, conformal)) is None:
            return cls()
        temperature, bias = fit_scaling(held_out, has_prior=folds is None)
        if folds:
            of_single_members = len(folds.rows) / len(held_out.targets)
            temperature /= 1 + _ENSEMBLE_GAIN * (1 - 1 / folds.members) * of_single_members
        scaled = cls(temperature=temperature, bias=bias, class_count=held_out.pooled.shape[1])
        return scaled.with_thresholds(held_out, conformal)

    def with_thresholds(self, held_out: Outputs, conformal: Outputs | None) -> Self:
        """This scaling, with decisions from `held_out` and sets from `conformal`."""
        probs, labels = np.exp(self.apply(held_out.pooled)), held_out.targets.astype(int)
        clusters = numbered(held_out.clusters, len(labels))
        limit = thresholds.distance_limit(held_out)
        confidences = _as_predicted(probs.max(1))
        order = np.argsort(-confidences, kind="stable")
        if (unfamiliar := thresholds.is_beyond(held_out.distances, limit)) is not None:
            order = order[~unfamiliar[order]]
        rates = acceptance.worst_class_rates(probs, labels, clusters, order)
        found = {
            "class_count": probs.shape[1],
            "unfamiliar_above": limit,
            "confidences": tuple(confidences[order].tolist()),
            "mistakes": tuple(np.flatnonzero((probs.argmax(1) != labels)[order]).tolist()),
            "confidence_clusters": stored_clusters(clusters[order]),
            "worst_class_rates": tuple(rates.round(4).tolist()),
            "avoids_ties": True,
        }
        if conformal is not None:
            truth = conformal.targets.astype(int)
            scores = np.exp(self.apply(conformal.pooled)[np.arange(len(truth)), truth])
            found |= {
                "scores": tuple(_as_predicted(scores).tolist()),
                "labels": tuple(truth.tolist()),
                "score_clusters": stored_clusters(conformal.clusters),
            }
        return self.model_copy(update=found)

    def apply(self, log_probs: np.ndarray) -> np.ndarray:
        """Calibrated log-probabilities, in float64. Only a bias can change the predicted class."""
        scaled = np.asarray(log_probs, dtype=np.float64) / self.temperature
        return log_softmax(scaled + np.array(self.bias or 0.0))

    def check(self, coverage: float) -> None:
        """Raise unless `sets` can promise this coverage."""
        clusters = read_clusters(self.score_clusters, len(self.scores))
        thresholds.check_coverage(coverage, clusters, "images")

    def pooled_classes(self, coverage: float) -> list[int]:
        """The classes with too few held-out images, or groups, for a threshold of their own."""
        labels = np.array(self.labels)
        clusters = read_clusters(self.score_clusters, len(labels))
        classes = range(self.class_count)
        return [k for k in classes if not thresholds.can_cover(coverage, clusters[labels == k])]

    def set_thresholds(self, coverage: float) -> np.ndarray:
        """[K]: the probability from which each class is in a set."""
        self.check(coverage)
        scores, labels = np.array(self.scores), np.array(self.labels)
        clusters = read_clusters(self.score_clusters, len(scores))

        def threshold(rows: np.ndarray) -> float:
            if not thresholds.can_cover(coverage, clusters[rows]):
                # They are too few even when pooled, so only being in every set covers them.
                return 0.0 if self.avoids_ties else scores.min()
            return -float(thresholds.conformal_quantile(-scores[rows], coverage, clusters[rows]))

        found = np.array([threshold(labels == k) for k in range(self.class_count)])
        pooled = self.pooled_classes(coverage)
        found[pooled] = threshold(np.isin(labels, pooled))
        return found * (1 - thresholds.TIE * self.avoids_ties)

    def sets(self, calibrated_probs: np.ndarray, coverage: float) -> np.ndarray:
        """[N, K] of bool: sets that hold the true class this often, whichever class it is.

        A set has the predicted class, and every class that reaches its own conformal threshold
        (Sadinle et al. 2019). For `pooled_classes` the level holds only on average over them.
        """
        probs = np.asarray(calibrated_probs)
        sets = _as_predicted(probs) >= _as_predicted(self.set_thresholds(coverage))
        sets[np.arange(len(sets)), probs.argmax(1)] = True
        return sets

    def unfamiliar(self, distances: np.ndarray | None) -> np.ndarray | None:
        """[N] of bool, or None if there are no distances or no threshold for them."""
        return thresholds.is_beyond(distances, self.unfamiliar_above)

    def accept_from(self, max_error: float) -> float:
        """The calibrated confidence from which an input that is not unfamiliar is accepted.

        With 90 % confidence, at most `max_error` of the accepted inputs are wrong. No class is
        estimated to have more than `acceptance.class_limit` of its inputs accepted wrongly. The
        result is infinite if the held-out images had too many mistakes for any such threshold.
        """
        needed = acceptance.needed_to_accept(max_error)
        if self.scores and not self.confidences:
            raise HatchrunError(
                "max_error needs the held-out images' confidences, which an ensemble from format 1 "
                "lacks. Run its training command again."
            )
        confidences = np.array(self.confidences)
        clusters = read_clusters(self.confidence_clusters, len(confidences))
        if effective_count(clusters, len(clusters)) < needed:
            unit, count = thresholds.counted(clusters, "images")
            raise HatchrunError(
                f"Too few held-out {unit} to promise an error rate of {max_error:g}: that needs at "
                f"least {needed} accepted ones, and the most that could be accepted is {count}. "
                f"{thresholds.HOLD_OUT_MORE}, or allow more errors."
            )
        wrong = np.isin(np.arange(len(confidences)), self.mistakes)
        # The positions of the images down to which it is safe to accept, the lowest first.
        last = acceptance.safe_counts(confidences, wrong, max_error, clusters)[::-1] - 1
        if self.worst_class_rates:
            last = last[np.array(self.worst_class_rates)[last] <= acceptance.class_limit(max_error)]
        if not len(last):
            return math.inf
        if not self.avoids_ties:
            return self.confidences[last[0]]
        gaps = -np.diff(confidences, append=0)[last]
        ties = thresholds.TIE * (1 - confidences[last]) + _FLOAT32_TIE
        chosen, shift = thresholds.clear_of_ties(gaps, ties)
        # If no float32 lies in the gap, the threshold must not be rounded onto its lower end.
        threshold, lowest = _as_predicted(confidences[last[chosen]] - np.array([shift, 0]))
        return float(threshold if lowest - threshold < gaps[chosen] else lowest)

    def decide(
        self, confidence: np.ndarray, distances: np.ndarray | None, max_error: float
    ) -> np.ndarray:
        """[N] of "accept", "review" or "unfamiliar", from calibrated confidences."""
        flags, threshold = self.unfamiliar(distances), self.accept_from(max_error)
        return np.array(DECISIONS)[decision_codes(_as_predicted(confidence), flags, threshold)]


def decision_codes(confidence: Any, unfamiliar: Any, accept_from: float) -> Any:
    """[N] of indices into `DECISIONS`, from float32 confidences in an array or in a tensor.

    `predict`, the report and ONNX files all decide by this.
    """
    codes = ~(confidence >= min(accept_from, 2.0)) * 1  # a threshold may be infinite
    return codes if unfamiliar is None else codes + (2 - codes) * (unfamiliar * 1)


def _as_predicted(probs: np.ndarray) -> np.ndarray:
    """Rounded to float32, as `predict` gives them, so that both see the same ties near 1."""
    return np.asarray(probs, dtype=np.float32)
