"""A classifier's calibration: its scaling, its conformal sets and its rule for accepting."""

from functools import partial
from typing import Self

import numpy as np
from pydantic import Field, FiniteFloat, model_validator

from hatchrun.calibration import acceptance, thresholds
from hatchrun.calibration.outputs import OutOfFold, Outputs, joined, read_clusters, stored_clusters
from hatchrun.calibration.rule import AcceptanceRule, as_predicted
from hatchrun.calibration.scaling import ensemble_sharpening, fit_scaling, log_softmax
from hatchrun.utils.errors import HatchrunError


class Calibration(AcceptanceRule):
    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    bias: tuple[FiniteFloat, ...] = ()  # for each class, added after the temperature; or none
    scores: tuple[float, ...] = ()  # each conformal image's calibrated probability of its label
    labels: tuple[int, ...] = ()  # of the same images
    score_clusters: tuple[int, ...] = ()  # of the same images; empty if each is alone
    class_count: int = 0

    @model_validator(mode="after")
    def _has_lists_that_match(self) -> Self:
        if len(self.labels) != len(self.scores):
            raise ValueError("labels and scores differ in number")
        for name, count in [("bias", self.class_count), ("score_clusters", len(self.scores))]:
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
        temperature /= ensemble_sharpening(held_out, folds)
        scaled = cls(temperature=temperature, bias=bias, class_count=held_out.pooled.shape[1])
        return scaled.with_thresholds(held_out, conformal)

    def with_thresholds(self, held_out: Outputs, conformal: Outputs | None) -> Self:
        """This scaling, with decisions from `held_out` and sets from `conformal`."""
        probs, labels = np.exp(self.apply(held_out.pooled)), held_out.targets.astype(int)
        rates = partial(acceptance.worst_class_rates, probs, labels)
        ruled = self.with_rule(held_out, probs.max(1), probs.argmax(1) != labels, rates)
        found: dict[str, object] = {"class_count": probs.shape[1]}
        if conformal is not None:
            truth = conformal.targets.astype(int)
            scores = np.exp(self.apply(conformal.pooled)[np.arange(len(truth)), truth])
            found |= {
                "scores": tuple(as_predicted(scores).tolist()),
                "labels": tuple(truth.tolist()),
                "score_clusters": stored_clusters(conformal.clusters),
            }
        return ruled.model_copy(update=found)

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
        sets = as_predicted(probs) >= as_predicted(self.set_thresholds(coverage))
        sets[np.arange(len(sets)), probs.argmax(1)] = True
        return sets

    def accept_from(self, max_error: float) -> float:
        if self.scores and not self.confidences:
            raise HatchrunError(
                "max_error needs the held-out images' confidences, which an ensemble from format 1 "
                "lacks. Run its training command again."
            )
        return super().accept_from(max_error)
