"""What held-out data says about an ensemble: its temperature, sets, intervals and decisions."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from hatchrun.calibration import thresholds
from hatchrun.utils.errors import HatchrunError

DECISIONS = ("accept", "review", "unfamiliar")

# The deviation of a normal prior on ln T. Without it, a few images that are all right drive T to 0
# and a few that are all wrong drive it to infinity. Its weight does not grow with the images.
# It is tighter below its centre, since sharpening on thin evidence costs more than softening does.
_SOFTER_DEVIATION, _SHARPER_DEVIATION = 0.5, 0.2
_MAX_TEMPERATURE = 100.0
_MIN_NOISE = 0.01  # as a share of the mean squared error, so that no interval has zero width
_MAX_SEPARATE_OUTPUTS = 32  # with more, a score for each would make the saved file huge


class HeldOut(NamedTuple):
    """A classifier's outputs on inputs that it was not trained on."""

    log_probs: np.ndarray  # [N, K], pooled over the members
    labels: np.ndarray  # [N]
    distances: np.ndarray | None = None  # [N], to the training set in feature space
    usual_temperature: float = 1.0  # of such ensembles: the centre of the prior on T


class HeldOutValues(NamedTuple):
    """A regression's outputs on inputs that it was not trained on."""

    mean: np.ndarray  # [N, ...]
    disagreement: np.ndarray  # [N, ...]: the variance between members
    targets: np.ndarray  # [N, ...]
    distances: np.ndarray | None = None  # [N], to the training set in feature space


@dataclass(frozen=True)
class Calibration:
    """Of a classifier. Format 1 stored only the first two fields."""

    temperature: float = 1.0
    scores: tuple[float, ...] = ()  # each conformal image's calibrated probability of its label
    labels: tuple[int, ...] = ()  # of the same images
    class_count: int = 0
    unfamiliar_above: float | None = None
    # The calibrated confidence of each held-out image that is not unfamiliar, highest first,
    # and the positions in that list of the wrong predictions.
    confidences: tuple[float, ...] | None = None
    mistakes: tuple[int, ...] = ()

    @classmethod
    def fit(cls, tuning: HeldOut | None, conformal: HeldOut | None) -> Self:
        """`tuning` sets the temperature, `conformal` the sets, and both the decisions."""
        parts = [HeldOut(*part) for part in (tuning, conformal) if part is not None]
        if not parts:
            return cls(confidences=())
        scaled = cls() if tuning is None else cls(_fit_temperature(parts[0]))
        probs = np.exp(scaled.apply(np.concatenate([part.log_probs for part in parts])))
        labels = np.concatenate([part.labels for part in parts]).astype(int)
        first_conformal = 0 if tuning is None else len(tuning[1])

        limit = thresholds.distance_limit(part.distances for part in parts)
        flags = [thresholds.is_beyond(part.distances, limit) for part in parts]
        known = [flag for flag in flags if flag is not None]
        confidences = _as_predicted(probs.max(1))
        order = np.argsort(-confidences, kind="stable")
        if len(known) == len(parts):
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
        """The classes with too few held-out images for a threshold of their own.

        Format 1 did not store the classes: all share one threshold, and none is listed.
        """
        counts = np.bincount(np.array(self.labels, int), minlength=self.class_count)
        return np.flatnonzero(counts < thresholds.needed_for_coverage(coverage)).tolist()

    def set_thresholds(self, coverage: float) -> np.ndarray:
        """[K], or [1] for format 1: the probability from which each class is in a set."""
        self.check(coverage)
        scores, labels = np.array(self.scores), np.array(self.labels)

        def threshold(of_classes: np.ndarray) -> float:
            if len(of_classes) < thresholds.needed_for_coverage(coverage):
                return scores.min()  # too few even when pooled, so be as cautious as the data is
            return -float(thresholds.conformal_quantile(-of_classes, coverage))

        if not self.labels:
            return np.array([threshold(scores)])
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
        if self.confidences is None:
            raise HatchrunError(
                "This ensemble was saved in format 1, which lacks what max_error needs. Run its "
                "training command again to save it in the current format."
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
        codes = np.where(_as_predicted(confidence) >= self.accept_from(max_error), 0, 1)
        if (unfamiliar := self.unfamiliar(distances)) is not None:
            codes[unfamiliar] = 2
        return np.array(DECISIONS)[codes]

    def to_json(self) -> dict[str, Any]:
        return {name: list(x) if isinstance(x, tuple) else x for name, x in vars(self).items()}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        with _reading():
            confidences = value.get("confidences")
            found = cls(
                temperature=float(value["temperature"]),
                scores=tuple(map(float, value["scores"])),
                labels=tuple(map(int, value.get("labels", ()))),
                class_count=int(value.get("class_count", 0)),
                unfamiliar_above=_optional_float(value.get("unfamiliar_above")),
                confidences=None if confidences is None else tuple(map(float, confidences)),
                mistakes=tuple(map(int, value.get("mistakes", ()))),
            )
            if not 0 < found.temperature < math.inf:
                raise ValueError(f"temperature {found.temperature}")
            if len(found.labels) not in (0, len(found.scores)):
                raise ValueError("labels and scores differ in number")
        return found


@dataclass(frozen=True, eq=False)
class RegressionCalibration:
    """The variance of a prediction is the members' disagreement plus `noise`."""

    noise: np.ndarray  # the variance of the data's noise, shaped like one output; 0 if unknown
    scores: np.ndarray  # [N, ...]: each conformal input's errors, in standard deviations
    unfamiliar_above: float | None = None

    @classmethod
    def fit(cls, tuning: HeldOutValues | None, conformal: HeldOutValues | None) -> Self:
        """`tuning` sets the noise and `conformal` the intervals. Either alone sets the noise."""
        parts = [part for part in (tuning, conformal) if part is not None]
        noise, scores = np.zeros(()), np.zeros(0)
        if parts:
            squared = np.square(_errors(parts[0])).mean(0)
            explained = np.mean(parts[0].disagreement, axis=0, dtype=np.float64)
            noise = np.asarray(np.maximum(squared - explained, _MIN_NOISE * squared))
        if conformal is not None:
            variance = np.maximum(conformal.disagreement + noise, np.finfo(np.float32).tiny)
            scores = np.abs(_errors(conformal)) / np.sqrt(variance)
            if noise.size > _MAX_SEPARATE_OUTPUTS:  # keep one random output of each input
                kept = np.random.default_rng(0).integers(noise.size, size=len(scores))
                scores = _of_label(scores.reshape(len(scores), -1), kept)
        return cls(noise, scores, thresholds.distance_limit(part.distances for part in parts))

    def half_width(self, coverage: float) -> np.ndarray:
        """The factor for which mean ± factor × √variance holds each target this often.

        It is shaped like one output. Over 32 outputs share one factor, which holds on average.
        """
        thresholds.check_coverage(coverage, len(self.scores), "inputs")
        return np.asarray(thresholds.conformal_quantile(self.scores, coverage))

    def unfamiliar(self, distances: np.ndarray | None) -> np.ndarray | None:
        """[N] of bool, or None if there are no distances or no threshold for them."""
        return thresholds.is_beyond(distances, self.unfamiliar_above)

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(x).tolist() for name, x in vars(self).items()}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        with _reading():
            noise, scores = (np.array(value[name], dtype=float) for name in ("noise", "scores"))
            if not (noise >= 0).all() or not scores.ndim:
                raise ValueError("noise or scores")
            return cls(noise, scores, _optional_float(value["unfamiliar_above"]))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise HatchrunError(f"The saved calibration is damaged: {error!r}.") from error


def _optional_float(value: Any) -> float | None:
    return None if value is None else float(value)


def _errors(part: HeldOutValues) -> np.ndarray:
    return np.reshape(part.targets, part.mean.shape).astype(np.float64) - part.mean


def _as_predicted(probs: np.ndarray) -> np.ndarray:
    """Rounded to float32, as `predict` gives them, so that both see the same ties near 1."""
    return np.asarray(probs, dtype=np.float32)


def _fit_temperature(tuning: HeldOut) -> float:
    """The most probable T: bisect on the slope, in ln T, of total NLL plus the prior's penalty."""
    # A class of probability 0 would put 0 * inf in the slope.
    logits = np.nan_to_num(np.asarray(tuning.log_probs, dtype=np.float64), neginf=-1e3)
    true_total = _of_label(logits, tuning.labels).sum()
    low, high = -math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)
    while high - low > 1e-6:
        middle = (low + high) / 2
        temperature = math.exp(middle)
        expected_total = (np.exp(_log_softmax(logits / temperature)) * logits).sum()
        offset = middle - math.log(tuning.usual_temperature)
        deviation = _SOFTER_DEVIATION if offset > 0 else _SHARPER_DEVIATION
        slope = (true_total - expected_total) / temperature + offset / deviation**2
        low, high = (low, middle) if slope > 0 else (middle, high)
    return math.exp(low)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _of_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return values[np.arange(len(values)), np.asarray(labels, dtype=np.intp)]
