"""Regression that trains alike whatever the targets' units."""

import math

import torch
from torch import Tensor, nn

from hatchrun.methods.base import Loss
from hatchrun.targets import Regression
from hatchrun.utils.errors import HatchrunError

TARGET_RANGE = 0.02, 100.0  # the sizes that an untrained network learns to put out unaided


class ScaledLoss(nn.Module):
    """A loss relative to that of predicting the mean. By default, each column's squared error.

    The `head`, if there is one, is rewritten to put out standardised values, so that the usual
    rates suit it. `restore_units` rewrites a trained member's back.
    """

    shift: Tensor
    scale: Tensor
    std: Tensor

    def __init__(self, loss: Loss | None, targets: Tensor, head: nn.Linear | None) -> None:
        super().__init__()
        self.loss, self.rewrites, self.baseline = loss, head is not None, 1.0
        last = targets.shape[-1] if targets.ndim > 1 else 1
        columns = targets.reshape(-1, last if head is None else head.out_features)
        mean, std = columns.mean(0), columns.std(0)
        self.register_buffer("std", torch.where(std > 0, std, 1.0))
        shift, scale = torch.zeros_like(mean), torch.ones_like(mean)
        if head is not None:
            with torch.no_grad():
                if head.bias is None:
                    scale = self.std.hypot(mean)
                else:
                    shift, scale = mean, self.std
                    head.bias.sub_(shift).div_(scale)
                head.weight.div_(scale[:, None])
        self.register_buffer("shift", shift)
        self.register_buffer("scale", scale)
        if loss is not None:
            baseline = abs(float(loss(mean.expand_as(columns).reshape_as(targets), targets)))
            self.baseline = baseline if 0 < baseline < math.inf else 1.0

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs, targets = outputs * self.scale + self.shift, targets.reshape(outputs.shape)
        if self.loss is None:
            return Regression.loss(outputs, targets, self.std)
        return self.loss(outputs, targets) / self.baseline

    @torch.no_grad()
    def restore_units(self, head: nn.Linear) -> None:
        head.weight.mul_(self.scale[:, None])
        if head.bias is not None:
            head.bias.mul_(self.scale).add_(self.shift)


def regression_loss(
    loss: Loss | None,
    targets: Tensor,
    shape: tuple[int, ...],
    head: nn.Linear | None,
    trained: bool,
) -> Loss:
    """The loss for a model whose output on one input has this `shape`."""
    if head is not None and not head.weight.requires_grad:
        head = None
    size = targets.square().mean().sqrt()
    if head is None and not trained and not TARGET_RANGE[0] <= size <= TARGET_RANGE[1]:
        raise HatchrunError(
            f"Targets of size {size:.3g} are out of an untrained network's reach. Scale them to "
            "about 1, or end the model with a Linear layer, which hatchrun can scale for you."
        )
    return ScaledLoss(loss, targets.reshape(-1, *shape), head)
