"""A squared error that trains alike whatever the targets' units."""

import math

import torch
from torch import Tensor, nn

from hatchrun.errors import HatchrunError


class ScaledError(nn.Module):
    """Mean squared error in standard deviations of the targets.

    A `head` that can be rewritten is changed to put out standardised values, so that the usual
    rates suit it. `restore_units` changes a trained member's back.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, targets: Tensor, output_shape: tuple[int, ...], head: nn.Linear | None
    ) -> None:
        super().__init__()
        if targets[0].numel() != math.prod(output_shape):
            raise HatchrunError(
                f"Float targets mean regression, but each has {targets[0].numel()} values and the "
                f"model puts out {math.prod(output_shape)}. For class labels, use y.long()."
            )
        columns = targets.reshape(-1, output_shape[-1] if output_shape else 1)
        std = columns.std(0)
        self.register_buffer("mean", columns.mean(0))
        self.register_buffer("std", torch.where(std > 0, std, 1.0))
        self.standardised = False
        if head is not None and head.bias is not None and head.weight.requires_grad:
            self.standardised = True
            with torch.no_grad():
                head.weight.div_(self.std[:, None])
                head.bias.sub_(self.mean).div_(self.std)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.reshape(outputs.shape)
        if self.standardised:
            return (outputs - (targets - self.mean) / self.std).square().mean()
        return ((outputs - targets) / self.std).square().mean()

    @torch.no_grad()
    def restore_units(self, head: nn.Linear) -> None:
        head.weight.mul_(self.std[:, None])
        head.bias.mul_(self.std).add_(self.mean)
