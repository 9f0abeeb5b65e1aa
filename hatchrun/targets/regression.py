"""Each sample has one or more numbers, which the members give directly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from hatchrun.calibration.outputs import OutOfFold, Outputs
from hatchrun.calibration.values import RegressionCalibration, errors
from hatchrun.targets.base import Target
from hatchrun.utils.errors import HatchrunError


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


def _squared_error(outputs: Tensor, targets: Tensor, std: Tensor) -> Tensor:
    """In units of each target's standard deviation."""
    return ((outputs - targets) / std).square().mean()


class Regression(Target):
    loss: ClassVar[Callable[..., Tensor]] = staticmethod(_squared_error)
    manifest_field = "regression"
    onnx_outputs, call_outputs = ("mean", "variance"), ("mean", "disagreement")

    def __init__(self, calibration: RegressionCalibration | None = None) -> None:
        self.calibration = calibration or RegressionCalibration.fit(None, None)

    def pool(self, members: Tensor) -> tuple[Tensor, Tensor]:
        return members.mean(0), members.var(0, correction=0)

    def calibrated(
        self, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        assert folds is None  # the noise is measured beside the disagreement of several members
        return type(self)(RegressionCalibration.fit(tuning, conformal))

    def summarise(self, members: Tensor, calibrated: bool) -> dict[str, Tensor]:
        mean, disagreement = self.pool(members)
        noise = mean.new_tensor((self.calibration.noise * calibrated).tolist())
        return {"mean": mean, "variance": disagreement + noise, "disagreement": disagreement}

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

    def scores(self, outputs: Outputs) -> dict[str, float]:
        sizes = np.abs(errors(outputs))
        return {"rmse": float(np.mean(sizes**2) ** 0.5), "mae": float(sizes.mean())}
