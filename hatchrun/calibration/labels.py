"""The calibration of multi-label targets: each label's scaling, and the rule for accepting."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, FiniteFloat, model_validator

from hatchrun.calibration import acceptance
from hatchrun.calibration.outputs import OutOfFold, Outputs, joined
from hatchrun.calibration.rule import AcceptanceRule
from hatchrun.calibration.scaling import ensemble_sharpening, fit_scaling, log_softmax
from hatchrun.clusters import numbered

MAX_SEPARATE_LABELS = 256  # more outputs than this, as of a mask, have one scaling
_MOST_POOLED = 20_000  # so many of their values then set it


class LabelCalibration(AcceptanceRule):
    """Each label is two classes, no and yes. Its log-odds get a temperature, and then a bias."""

    # Both have a value for each label, or one value for all.
    temperatures: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = (1.0,)
    biases: tuple[FiniteFloat, ...] = (0.0,)

    @model_validator(mode="after")
    def _has_a_bias_for_each_temperature(self) -> Self:
        if not 0 < len(self.temperatures) == len(self.biases):
            raise ValueError("temperatures and biases differ in number")
        return self

    @classmethod
    def fit(
        cls, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        if (held_out := joined(tuning, conformal, folds.outputs if folds else None)) is None:
            return cls()
        count = len(held_out.targets)
        pooled = held_out.pooled.reshape(count, -1, 2)
        truth = (held_out.targets.reshape(count, -1) > 0.5).astype(int)
        problems = _by_label(pooled, truth, held_out.clusters)
        # The plain mean estimates fractions already. A fit to rounded ones would sharpen it.
        are_fractions = (held_out.targets.reshape(count, -1) != truth).any()
        fits = [(1.0, ()) if are_fractions else fit_scaling(each) for each in problems]
        sharpening = ensemble_sharpening(held_out, folds)
        scaled = cls(
            temperatures=tuple(temperature / sharpening for temperature, _ in fits),
            biases=tuple(bias[1] - bias[0] if bias else 0.0 for _, bias in fits),
        )
        log_probs = scaled.apply(pooled)

        def worst_label_rates(clusters: np.ndarray, order: np.ndarray) -> np.ndarray:
            if len(fits) < truth.shape[1]:
                return np.zeros(0)
            pairs = zip(np.exp(log_probs).swapaxes(0, 1), truth.T, strict=True)
            return np.max([acceptance.worst_class_rates(*x, clusters, order) for x in pairs], 0)

        confidences, wrong = np.exp(log_probs.max(2).sum(1)), log_probs.argmax(2) != truth
        return scaled.with_rule(held_out, confidences, wrong.any(1), worst_label_rates)

    def apply(self, log_probs: np.ndarray) -> np.ndarray:
        """Calibrated log-probabilities [N, labels, 2], in float64."""
        pairs = np.asarray(log_probs, np.float64).reshape(len(log_probs), -1, 2)
        log_odds = (pairs[..., 1] - pairs[..., 0]) / self.temperatures + self.biases
        return log_softmax(np.stack([np.zeros_like(log_odds), log_odds], -1))


def _by_label(pooled: np.ndarray, truth: np.ndarray, clusters: np.ndarray | None) -> list[Outputs]:
    """A problem of two classes for each label, or one for a random sample of all their values."""
    count, labels = truth.shape
    if labels <= MAX_SEPARATE_LABELS:
        return [Outputs(pooled[:, k], truth[:, k], clusters=clusters) for k in range(labels)]
    chosen = np.random.default_rng(0).choice(truth.size, min(truth.size, _MOST_POOLED), False)
    rows, columns = np.divmod(chosen, labels)
    clusters = numbered(clusters, count)[rows]
    return [Outputs(pooled[rows, columns], truth[rows, columns], clusters=clusters)]
