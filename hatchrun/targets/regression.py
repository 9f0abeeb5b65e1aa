"""Each sample has one or more numbers, which the members give directly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hatchrun.calibration.outputs import OutOfFold, Outputs
from hatchrun.calibration.values import RegressionCalibration, errors
from hatchrun.metrics import ValueScores
from hatchrun.targets.base import Columns, Target, flag_columns, numbers
from hatchrun.utils.errors import HatchrunError

SUSPECT_FROM = 3.0  # an error of so many standard deviations makes a target a suspect


@dataclass(frozen=True)
class Estimate:
    """Of a regression, on the CPU. All but the last two are shaped like the model's output."""

    mean: Tensor
    variance: Tensor  # all of the uncertainty, the data's own noise included
    disagreement: Tensor  # how much of that is between the members
    lower: Tensor | None = None  # with `upper`, if a coverage was asked for
    upper: Tensor | None = None
    distance: Tensor | None = None  # as for a classifier
    unfamiliar: Tensor | None = None


def _squared_error(
    outputs: Tensor, targets: Tensor, std: Tensor | float, shift: float = 0.0, scale: float = 1.0
) -> Tensor:
    """In units of each target's standard deviation."""
    outputs = outputs if (shift, scale) == (0, 1) else outputs * scale + shift
    return ((outputs - targets) / std).square().mean()


@dataclass(frozen=True)
class Regression(Target):
    name = manifest_field = "regression"
    has_probabilities = False
    loss = staticmethod(_squared_error)
    onnx_outputs, call_outputs = ("mean", "variance"), ("mean", "disagreement")
    calibration: RegressionCalibration = field(
        default_factory=partial(RegressionCalibration.fit, None, None)
    )

    @classmethod
    def for_training(cls, targets: np.ndarray, trained: bool) -> tuple[Self, Callable[..., Tensor]]:
        """A new model learns standardised values, so that the usual rates suit any unit."""
        std = float(targets.std(dtype=float)) or 1.0
        shift, scale = (0.0, 1.0) if trained else (float(targets.mean(dtype=float)), std)
        calibration = cls().calibration.model_copy(update={"shift": shift, "scale": scale})
        return cls(calibration), partial(_squared_error, std=std, shift=shift, scale=scale)

    @property
    def output_units(self) -> tuple[float, float]:
        return self.calibration.shift, self.calibration.scale

    def probe_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gaps = outputs - self._standardised(targets).T
        losses = gaps.square().sum(1, keepdim=True) / 2
        return losses, gaps, torch.full_like(losses, outputs.shape[1])

    def probe_loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> float:
        return float((outputs - self._standardised(targets)).square().mean())

    def _standardised(self, values: Tensor) -> Tensor:
        return (values - self.calibration.shift) / self.calibration.scale

    def member(self, outputs: Tensor) -> Tensor:
        return outputs * self.calibration.scale + self.calibration.shift

    def pool(self, members: Tensor) -> tuple[Tensor, Tensor]:
        variance = members.var(0, correction=0) * self.calibration.scale**2
        return self.member(members.mean(0)), variance

    def running_means(self, members: np.ndarray) -> Iterator[np.ndarray]:
        return (total / size for size, total in enumerate(members.cumsum(0), 1))

    def calibrated(
        self, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        units = {"shift": self.calibration.shift, "scale": self.calibration.scale}
        fitted = RegressionCalibration.fit(tuning, conformal, folds)
        return replace(self, calibration=fitted.model_copy(update=units))

    def summary(self, pooled: Tensor, disagreement: Tensor, calibrated: bool) -> dict[str, Tensor]:
        noise = pooled.new_tensor((self.calibration.noise * calibrated).tolist())
        return {"mean": pooled, "variance": disagreement + noise, "disagreement": disagreement}

    def check(self, coverage: float | None, max_error: float | None) -> None:
        if coverage is not None:
            self.calibration.half_width(coverage)
        if max_error is not None:
            raise HatchrunError("max_error is for classifiers. A regression takes a coverage.")

    def prediction(self, found: dict[str, Tensor], coverage: float | None) -> Estimate:
        if coverage is not None:
            factor = torch.as_tensor(self.calibration.half_width(coverage)).to(found["mean"])
            half = factor * found["variance"].sqrt()
            found |= {"lower": found["mean"] - half, "upper": found["mean"] + half}
        return Estimate(**found)

    def columns(
        self, prediction: Estimate, names: Sequence[str], with_probs: bool = False
    ) -> Columns:
        if with_probs:
            raise HatchrunError("--probs is for labels. A regression takes --coverage.")
        value, std = prediction.mean.numpy(), prediction.variance.sqrt().flatten()
        table = {"value": self.text(value, names), "std": numbers(std)} | flag_columns(prediction)
        bounds = {"lower": prediction.lower, "upper": prediction.upper}
        return table | {k: self.text(x.numpy(), names) for k, x in bounds.items() if x is not None}

    def plain(self, pooled: np.ndarray) -> np.ndarray:
        return np.asarray(pooled, np.float64)

    def answers(self, plain: np.ndarray) -> np.ndarray:
        return plain

    def text(self, values: np.ndarray, names: Sequence[str]) -> list[str]:
        """Of samples that have one value each."""
        return [f"{value:.7g}" for value in values.ravel().tolist()]

    def _variance(self, outputs: Outputs) -> np.ndarray:
        """If nothing was held out to measure the noise, it is taken to be the targets' variance."""
        noise = self.calibration.noise
        if not noise.any() and len(outputs.targets):
            noise = outputs.targets.reshape(outputs.pooled.shape).var(0, dtype=float)
        variance = noise + (outputs.disagreement if len(outputs.disagreement) else 0.0)
        return np.maximum(variance, np.finfo(np.float32).tiny)

    def image_scores(self, outputs: Outputs, calibrated: bool) -> ValueScores:
        return ValueScores.of(outputs.pooled, errors(outputs), self._variance(outputs))

    def guessed(self, targets: np.ndarray) -> ValueScores:
        mean = np.broadcast_to(targets.mean(0, dtype=float), targets.shape)
        return ValueScores.of(mean, targets - mean, targets.var(0, dtype=float) + 1e-30)

    def covered(self, outputs: Outputs, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """With several outputs, each is the mean over them."""
        half = self.calibration.half_width(coverage) * np.sqrt(self._variance(outputs))
        holds, count = np.abs(errors(outputs)) <= half, len(outputs.pooled)
        widths = np.broadcast_to(2 * half, holds.shape)
        return holds.reshape(count, -1).mean(1), widths.reshape(count, -1).mean(1)

    def doubts(self, outputs: Outputs, calibrated: bool) -> tuple[np.ndarray, np.ndarray]:
        """The error, in standard deviations."""
        sizes = np.abs(errors(outputs)) / np.sqrt(self._variance(outputs))
        worst = sizes.reshape(len(sizes), -1).max(1)
        return worst, worst > SUSPECT_FROM

    def margins(self, outputs: Outputs) -> np.ndarray:
        """More labels can lower the members' disagreement, but not the data's noise."""
        noise = self.calibration.noise
        relative = outputs.disagreement / np.where(noise > 0, noise, 1)
        return -relative.reshape(len(relative), -1).mean(1)

    def evidence(self, pooled: Tensor) -> Tensor:
        """The value itself, so that a heat map shows what raises it."""
        return self._standardised(pooled).reshape(len(pooled), -1).sum(1)
