"""Regression targets in the form of a network's outputs, which is how a user's method gets them.

A network learns standardised values. A method that compared those with the user's own targets, or
gave one network's outputs as the targets of another, would mix two units.
"""

import torch
from torch import Tensor, nn

from hatchrun.methods.base import Loss
from hatchrun.train.problem import Problem


class InOutputUnits(nn.Module):
    """The problem's loss, for targets that have been through `convert`."""

    shift: Tensor
    scale: Tensor

    def __init__(self, loss: Loss, problem: Problem) -> None:
        super().__init__()
        assert problem.output_units
        self.loss, self.shape = loss, problem.model_info.output_shape
        self.register_buffer("shift", torch.as_tensor(problem.output_units[0]))
        self.register_buffer("scale", torch.as_tensor(problem.output_units[1]))

    def convert(self, targets: Tensor) -> Tensor:
        return (targets.reshape(-1, *self.shape) - self.shift) / self.scale

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets * self.scale + self.shift)
