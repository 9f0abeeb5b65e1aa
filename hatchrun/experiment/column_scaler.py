"""Tables that train alike whatever their columns' scaler."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from hatchrun.data.batches import ArraySource, BatchSource
from hatchrun.models.inspection import evaluating
from hatchrun.models.reinit import clone

LARGE = 4.0  # a column of this root mean square can kill an untrained network's units


@dataclass(frozen=True)
class ColumnScaler:
    """Networks train on standardised columns, and their first layer is then rewritten."""

    layer: str
    shift: Tensor
    scale: Tensor

    @classmethod
    def of(cls, model: nn.Module, layers: list[str], source: BatchSource) -> Self | None:
        """None unless a column is large, and only a first `Linear` layer reads the columns."""
        layer = layers[0] if layers else ""
        first, x = model.get_submodule(layer), getattr(source, "inputs", None)
        if not isinstance(first, nn.Linear) or not all(p.requires_grad for p in first.parameters()):
            return None
        if x is None or x.shape[1:] != (first.in_features,) or not x.is_floating_point():
            return None
        std, mean = torch.std_mean(x, 0)
        if std.hypot(mean).max() < LARGE:
            return None
        if first.bias is None:
            std, mean = std.hypot(mean), torch.zeros_like(mean)
        scaler, rewritten = cls(layer, mean, torch.where(std > 0, std, 1.0)), clone(model)
        scaler.restore(rewritten)
        with evaluating(model), evaluating(rewritten):
            ours, theirs = rewritten(x[:32]), model(scaler.standardised(x[:32]))
        return scaler if (ours - theirs).norm() <= 0.01 * theirs.norm() else None

    def standardised(self, x: Tensor) -> Tensor:
        return (x - self.shift).div_(self.scale)

    def source(self, source: BatchSource) -> BatchSource:
        assert isinstance(source, ArraySource) and isinstance(source.inputs, Tensor)
        return replace(source, inputs=self.standardised(source.inputs))

    @torch.no_grad()
    def restore(self, member: nn.Module) -> None:
        """Make it take the columns as they are."""
        first = member.get_submodule(self.layer)
        assert isinstance(first, nn.Linear)
        first.weight.div_(self.scale)
        if first.bias is not None:
            first.bias.sub_(first.weight @ self.shift)
