"""A classifier's calibration: its temperature, its conformal sets and its rule for accepting."""

import math
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from hatchrun.calibration import thresholds
from hatchrun.calibration.outputs import Outputs
from hatchrun.utils.errors import HatchrunError

DECISIONS = ("accept", "review", "unfamiliar")

# The deviation of a normal prior on ln T. Without it, a few images that are all right drive T to 0
# and a few that are all wrong drive it to infinity. Its weight does not grow with the images.
# It is tighter below its centre, since sharpening on thin evidence costs more than softening does.
_SOFTER_DEVIATION, _SHARPER_DEVIATION = 0.5, 0.2
_MAX_TEMPERATURE = 100.0


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    scores: tuple[float, ...] = ()  # each conformal image's calibrated probability of its label
    labels: tuple[int, ...] = ()  # of the same images
    class_count: int = 0
    unfamiliar_above: float | None = None
    # The calibrated confidence of each held-out image that is not unfamiliar, highest first,
    # and the positions in that list of the wrong predictions.
    confidences: tuple[float, ...] = ()
    mistakes: tuple[int, ...] = ()

    @model_validator(mode="after")
    def _has_a_label_for_each_score(self) -> Self:
        if len(self.labels) != len(self.scores):
            raise ValueError("labels and scores differ in number")
        return self

    @classmethod
    def fit(
        cls, tuning: Outputs | None, conformal: Outputs | None, usual_temperature: float = 1.0
    ) -> Self:
        """`tuning` sets the temperature, `conformal` the sets, and both the decisions.

        `usual_temperature` is that of similar ensembles. It is the centre of the prior on T.
        """
        if not (halves := [half for half in (tuning, conformal) if half is not None]):
            return cls()
        scaled = cls(temperature=_fit_temperature(tuning, usual_temperature) if tuning else 1.0)
        probs = np.exp(scaled.apply(np.concatenate([half.pooled for half in halves])))
        labels = np.concatenate([half.targets for half in halves]).astype(int)
        first_conformal = 0 if tuning is None else len(tuning.targets)

        limit = thresholds.distance_limit(half.distances for half in halves)
        flags = [thresholds.is_beyond(half.distances, limit) for half in halves]
        known = [flag for flag in flags if flag is not None]
        confidences = _as_predicted(probs.max(1))
        order = np.argsort(-confidences, kind="stable")
        if len(known) == len(halves):
            order = order[~np.concatenate(known)[order]]
        return cls(
            temperature=scaled.temperature,
            scores=tuple(_as_predicted(_of_label(probs, labels))[first_conformal:].tolist()),
            labels=tuple(labels[first_conformal:].tolist()),
            class_count=probs.shape[1],
            unfamiliar_above=limit,
            confidences=tuple(confidences[order].tolist()),
            mistakes=tuple(np.flatnonzero((probs.argmax(1) != labels)[order]).tolist()),
        )

    def apply(self, log_probs: np.ndarray) -> np.ndarray:
        """Calibrated log-probabilities, in float64. The order of the classes does not change."""
        return _log_softmax(np.asarray(log_probs, dtype=np.float64) / self.temperature)

    def check(self, coverage: float) -> None:
        """Raise unless `sets` can promise this coverage."""
        thresholds.check_coverage(coverage, len(self.scores), "images")

    def pooled_classes(self, coverage: float) -> list[int]:
        """The classes with too few held-out images for a threshold of their own."""
        counts = np.bincount(np.array(self.labels, int), minlength=self.class_count)
        return np.flatnonzero(counts < thresholds.needed_for_coverage(coverage)).tolist()

    def set_thresholds(self, coverage: float) -> np.ndarray:
        """[K]: the probability from which each class is in a set."""
        self.check(coverage)
        scores, labels = np.array(self.scores), np.array(self.labels)

        def threshold(of_classes: np.ndarray) -> float:
            if len(of_classes) < thresholds.needed_for_coverage(coverage):
                return scores.min()  # too few even when pooled, so be as cautious as the data is
            return -float(thresholds.conformal_quantile(-of_classes, coverage))

        found = np.array([threshold(scores[labels == k]) for k in range(self.class_count)])
        pooled = self.pooled_classes(coverage)
        found[pooled] = threshold(scores[np.isin(labels, pooled)])
        return found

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

        With 90 % confidence, at most `max_error` of the accepted inputs are wrong. The result is
        infinite if the held-out images had too many mistakes for any threshold to promise that.
        """
        needed = thresholds.needed_to_accept(max_error)
        if self.scores and not self.confidences:
            raise HatchrunError(
                "max_error needs the held-out images' confidences, which an ensemble from format 1 "
                "lacks. Run its training command again."
            )
        if len(self.confidences) < needed:
            raise HatchrunError(
                f"Too few held-out images to promise an error rate of {max_error:g}: that needs at "
                f"least {needed} accepted ones, and at most {len(self.confidences)} could be. "
                f"{thresholds.HOLD_OUT_MORE}, or allow more errors."
            )
        wrong = np.isin(np.arange(len(self.confidences)), self.mistakes)
        accepted = thresholds.most_accepted(np.array(self.confidences), wrong, max_error)
        return self.confidences[accepted - 1] if accepted else math.inf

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


def _fit_temperature(tuning: Outputs, usual_temperature: float) -> float:
    """The most probable T: bisect on the slope, in ln T, of total NLL plus the prior's penalty."""
    # A class of probability 0 would put 0 * inf in the slope.
    logits = np.nan_to_num(np.asarray(tuning.pooled, dtype=np.float64), neginf=-1e3)
    true_total = _of_label(logits, tuning.targets).sum()
    low, high = -math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)
    while high - low > 1e-6:
        middle = (low + high) / 2
        temperature = math.exp(middle)
        expected_total = (np.exp(_log_softmax(logits / temperature)) * logits).sum()
        offset = middle - math.log(usual_temperature)
        deviation = _SOFTER_DEVIATION if offset > 0 else _SHARPER_DEVIATION
        slope = (true_total - expected_total) / temperature + offset / deviation**2
        low, high = (low, middle) if slope > 0 else (middle, high)
    return math.exp(low)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _of_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return values[np.arange(len(values)), np.asarray(labels, dtype=np.intp)]
