"""The rule that accepts a confident prediction, and leaves the others to a person."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from hatchrun.calibration import acceptance, thresholds
from hatchrun.calibration.outputs import Outputs, read_clusters, stored_clusters
from hatchrun.clusters import effective_count, numbered
from hatchrun.utils.errors import HatchrunError

DECISIONS = ("accept", "review", "unfamiliar")
_FLOAT32_TIE = 5e-7  # a few steps of float32 just below 1


class AcceptanceRule(BaseModel):
    """What the held-out images showed. The threshold for any error rate follows from it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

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
    def _has_a_value_for_each_confidence(self) -> Self:
        for name in ("confidence_clusters", "worst_class_rates"):
            if len(getattr(self, name)) not in (0, len(self.confidences)):
                raise ValueError(f"{name} has the wrong length")
        return self

    def with_rule(
        self,
        held_out: Outputs,
        confidences: np.ndarray,
        wrong: np.ndarray,
        worst_class_rates: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> Self:
        """A copy with the rule from these samples.

        `worst_class_rates` takes their clusters, and the order in which they would be accepted.
        """
        clusters, confidences = numbered(held_out.clusters, len(wrong)), as_predicted(confidences)
        limit = thresholds.distance_limit(held_out)
        order = np.argsort(-confidences, kind="stable")
        if (unfamiliar := thresholds.is_beyond(held_out.distances, limit)) is not None:
            order = order[~unfamiliar[order]]
        found = {
            "unfamiliar_above": limit,
            "confidences": tuple(confidences[order].tolist()),
            "mistakes": tuple(np.flatnonzero(wrong[order]).tolist()),
            "confidence_clusters": stored_clusters(clusters[order]),
            "worst_class_rates": tuple(worst_class_rates(clusters, order).round(4).tolist()),
            "avoids_ties": True,
        }
        return self.model_copy(update=found)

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
        threshold, lowest = as_predicted(confidences[last[chosen]] - np.array([shift, 0]))
        return float(threshold if lowest - threshold < gaps[chosen] else lowest)

    def decide(
        self, confidence: np.ndarray, distances: np.ndarray | None, max_error: float
    ) -> np.ndarray:
        """[N] of "accept", "review" or "unfamiliar", from calibrated confidences."""
        flags, threshold = self.unfamiliar(distances), self.accept_from(max_error)
        return np.array(DECISIONS)[decision_codes(as_predicted(confidence), flags, threshold)]


def decision_codes(confidence: Any, unfamiliar: Any, accept_from: float) -> Any:
    """[N] of indices into `DECISIONS`, from float32 confidences in an array or in a tensor.

    `predict`, the report and ONNX files all decide by this.
    """
    codes = ~(confidence >= min(accept_from, 2.0)) * 1  # a threshold may be infinite
    return codes if unfamiliar is None else codes + (2 - codes) * (unfamiliar * 1)


def as_predicted(probs: np.ndarray) -> np.ndarray:
    """Rounded to float32, as `predict` gives them, so that both see the same ties near 1."""
    return np.asarray(probs, dtype=np.float32)
