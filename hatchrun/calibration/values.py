"""A regression's calibration: the noise in its data, and its conformal intervals."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from hatchrun.calibration import thresholds
from hatchrun.calibration.outputs import OutOfFold, Outputs, joined, read_clusters, stored_clusters

_MIN_NOISE = 0.01  # as a fraction of the mean squared error, so that no interval has zero width
_MAX_SEPARATE_OUTPUTS = 32  # with more, a score for each would make the saved file huge


def _sizes(values: Any) -> np.ndarray:
    if not ((array := np.array(values, dtype=float)) >= 0).all():
        raise ValueError("it has negative or missing values")
    return array


type Sizes = Annotated[np.ndarray, PlainValidator(_sizes), PlainSerializer(lambda x: x.tolist())]


class RegressionCalibration(BaseModel):
    """The variance of a prediction is the members' disagreement plus `noise`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    noise: Sizes  # the variance of the data's noise, shaped like one output; 0 if unknown
    scores: Sizes  # [N, ...]: each conformal input's errors, in standard deviations
    score_clusters: tuple[int, ...] = ()  # of the same inputs; empty if each is alone
    unfamiliar_above: float | None = None
    # A member's output times `scale`, plus `shift`, is in the targets' units.
    shift: FiniteFloat = 0.0
    scale: FiniteFloat = 1.0

    @model_validator(mode="after")
    def _has_a_row_for_each_input(self) -> Self:
        if not self.scores.ndim:
            raise ValueError("its scores are not a list")
        if len(self.score_clusters) not in (0, len(self.scores)):
            raise ValueError("score_clusters has the wrong length")
        return self

    @classmethod
    def fit(
        cls, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        """`tuning` sets the noise and `conformal` the intervals. Either alone sets the noise.

        With `folds`, all the samples set both. A single member has no disagreement, so the noise
        is then all of its squared error, and the ensemble's intervals err on the wide side.
        """
        if folds and (together := joined(tuning, conformal, folds.outputs)):
            tuning, conformal = None, together._replace(disagreement=np.zeros_like(together.pooled))
        halves = [half for half in (tuning, conformal) if half is not None]
        noise, scores = np.zeros(()), np.zeros(0)
        if halves:
            squared = np.square(errors(halves[0])).mean(0)
            explained = np.mean(halves[0].disagreement, axis=0, dtype=np.float64)
            noise = np.asarray(np.maximum(squared - explained, _MIN_NOISE * squared))
        if conformal is not None:
            variance = np.maximum(conformal.disagreement + noise, np.finfo(np.float32).tiny)
            # They are a little enlarged, so that rounding cannot uncover inputs that tie with one.
            scores = np.abs(errors(conformal)) / np.sqrt(variance) * (1 + thresholds.TIE)
            if noise.size > _MAX_SEPARATE_OUTPUTS:  # one random output stands for each input
                chosen = np.random.default_rng(0).integers(noise.size, size=len(scores))
                scores = scores.reshape(len(scores), -1)[np.arange(len(scores)), chosen]
        return cls(
            noise=noise,
            scores=scores,
            score_clusters=stored_clusters(conformal.clusters) if conformal else (),
            unfamiliar_above=thresholds.distance_limit(joined(tuning, conformal)),
        )

    def half_width(self, coverage: float) -> np.ndarray:
        """The factor for which mean ± factor × √variance holds each target this often.

        It is shaped like one output. Over 32 outputs have one factor, which holds on average.
        """
        clusters = read_clusters(self.score_clusters, len(self.scores))
        thresholds.check_coverage(coverage, clusters, "inputs")
        return np.asarray(thresholds.conformal_quantile(self.scores, coverage, clusters))


def errors(outputs: Outputs) -> np.ndarray:
    return np.reshape(outputs.targets, outputs.pooled.shape).astype(np.float64) - outputs.pooled
