"""Temperature scaling and split-conformal sets, fitted on separate held-out images."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hatchrun.utils.errors import HatchrunError

HeldOut = tuple[np.ndarray, np.ndarray]  # pooled log-probabilities [N, K], and labels [N]

# The deviation of a normal prior on ln T. Without it, a few images that are all right drive T to 0
# and a few that are all wrong drive it to infinity. Its weight does not grow with the images.
# It is tighter below T = 1, since sharpening on thin evidence costs more than softening does.
_SOFTER_DEVIATION, _SHARPER_DEVIATION = 0.5, 0.2
_MAX_TEMPERATURE = 100.0
_ROUNDING = 1e-9  # 0.9 / (1 - 0.9) is a little above 9 in floating point


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    # The calibrated probability of the true class on each conformal image, ascending.
    scores: tuple[float, ...] = ()

    @classmethod
    def fit(cls, tuning: HeldOut | None, conformal: HeldOut | None) -> Self:
        """Set the temperature on `tuning`, and keep the scores of `conformal` under it."""
        scaled = cls() if tuning is None else cls(_fit_temperature(*tuning))
        if conformal is None:
            return scaled
        scores = np.exp(_of_label(scaled.apply(conformal[0]), conformal[1]))
        return cls(scaled.temperature, tuple(np.sort(scores).tolist()))

    def apply(self, log_probs: np.ndarray) -> np.ndarray:
        """Calibrated log-probabilities, in float64. The order of the classes does not change."""
        return _log_softmax(np.asarray(log_probs, dtype=np.float64) / self.temperature)

    def check(self, coverage: float) -> None:
        """Raise unless `sets` can promise this coverage."""
        if not 0 < coverage < 1:
            raise HatchrunError(f"coverage must be between 0 and 1, such as 0.9, not {coverage}.")
        needed = max(1, math.ceil(coverage / (1 - coverage) - _ROUNDING))
        if len(self.scores) < needed:
            raise HatchrunError(
                f"Too few held-out images for sets at coverage {coverage:g}: that needs at least "
                f"{needed} besides those that set the temperature, and there are "
                f"{len(self.scores)}. Hold out more (`validation`, `validation_data`), or lower it."
            )

    def sets(self, calibrated_probs: np.ndarray, coverage: float) -> np.ndarray:
        """[N, K] of bool: sets that hold the true class with probability at least `coverage`.

        A set holds every class at least as probable as a quantile of `scores` (Sadinle et al.
        2019). It is empty where no class is that probable.
        """
        self.check(coverage)
        count = len(self.scores)
        covered = min(max(math.ceil((count + 1) * coverage - _ROUNDING), 1), count)
        return np.asarray(calibrated_probs) >= self.scores[count - covered]

    def to_json(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "scores": list(self.scores)}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        try:
            temperature, scores = float(value["temperature"]), sorted(map(float, value["scores"]))
        except (KeyError, TypeError, ValueError) as error:
            raise HatchrunError(f"The saved calibration is damaged: {error!r}.") from error
        if not 0 < temperature < math.inf:
            raise HatchrunError(f"The saved calibration is damaged: temperature {temperature}.")
        return cls(temperature, tuple(scores))


def _fit_temperature(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """The most probable T: bisect on the slope, in ln T, of total NLL plus the prior's penalty."""
    # A class of probability 0 would put 0 * inf in the slope.
    logits = np.nan_to_num(np.asarray(log_probs, dtype=np.float64), neginf=-1e3)
    true_total = _of_label(logits, labels).sum()
    low, high = -math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)
    while high - low > 1e-6:
        middle = (low + high) / 2
        temperature = math.exp(middle)
        expected_total = (np.exp(_log_softmax(logits / temperature)) * logits).sum()
        deviation = _SOFTER_DEVIATION if middle > 0 else _SHARPER_DEVIATION
        slope = (true_total - expected_total) / temperature + middle / deviation**2
        low, high = (low, middle) if slope > 0 else (middle, high)
    return math.exp(low)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _of_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return values[np.arange(len(values)), np.asarray(labels, dtype=np.intp)]
