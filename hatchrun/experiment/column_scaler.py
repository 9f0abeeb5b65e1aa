"""Tables that train alike whatever their columns' units and offsets."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, fx, nn

from hatchrun.data import samples
from hatchrun.data.batches import BatchSource
from hatchrun.models.adapter import Adapter, adapter_of
from hatchrun.widening.rules import RESHAPES
from hatchrun.widening.trace import record

# These learn to weigh each column, so any unit is as good as another to them.
WEIGHING = {"linear", "batch_norm", "lstm", "gru", "rnn_tanh", "rnn_relu"}
MOVING = RESHAPES | {"getitem", "cat", "concat", "split", "chunk", "dropout", "clone"}
MOVING |= {"permute", "transpose"}
USUAL_SIZE = 0.1, 4.0  # a model's own initialisation is taken to be meant for such columns
MOST_ROWS = 100_000  # that a Dataset's statistics are taken from
PIXELS = 32  # this many columns with the same range are taken for a flattened image


@dataclass(frozen=True)
class ColumnScaler:
    """Networks train on standardised columns, and are then made to take them as they are."""

    shift: Tensor
    scale: Tensor
    layer: str | None  # the Linear layer that the scaling is folded into. Otherwise a hook does it.

    @classmethod
    def of(cls, model: nn.Module, source: BatchSource, own: list[str]) -> Self | None:
        """None unless the inputs are rows, or sequences of rows, that only trainable layers read.

        `own` names the parameters that the model initialised itself.
        """
        first = next(source.batches(torch.arange(2), 2))[0]
        if first.ndim not in (2, 3) or not first.is_floating_point():
            return None
        inputs = next(iter(record(model, (first,)).graph.nodes))
        readers = _readers(inputs)
        names = [node.meta["module"] for node in readers]
        weights = [x for name in names for x in model.get_submodule(name).parameters()]
        allowed = WEIGHING - ({"batch_norm"} if first.ndim == 3 else set())  # it reads axis 1
        if not readers or any(node.meta["op"] not in allowed for node in readers):
            return None
        if first.ndim == 3 and any(
            x.all_input_nodes[0].meta["shape"][-1] != first.shape[-1] for x in readers
        ):
            return None
        if not all(x.requires_grad for x in weights):
            return None
        rows = samples.spread(source, MOST_ROWS)
        x = torch.cat([x.flatten(0, -2) for x, _ in source.batches(rows, 256)]).double()
        shift, scale = _statistics(x)
        usual = USUAL_SIZE[0] < scale.min() and scale.hypot(shift).max() < USUAL_SIZE[1]
        if usual and any(name.rpartition(".")[0] in names for name in own):
            return None
        layer = model.get_submodule(names[0])
        folds = list(inputs.users) == readers[:1] and type(layer) is nn.Linear
        folds = folds and layer.bias is not None and _runs_once(readers[0])
        return cls(shift.to(first.dtype), scale.to(first.dtype), names[0] if folds else None)

    def source(self, source: BatchSource) -> BatchSource:
        def standardised(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return (x - self.shift).div_(self.scale) if len(x) else x, y

        return samples.converted(source, standardised, [self.shift.tolist(), self.scale.tolist()])

    def adapter(self, trained_with: Adapter) -> Adapter:
        """The adapter of a member that takes the columns as they are."""
        if self.layer is not None:
            return trained_with
        shift, scale = tuple(self.shift.tolist()), tuple(self.scale.tolist())
        return replace(trained_with, shift=shift, scale=scale)

    @torch.no_grad()
    def restore(self, member: nn.Module) -> None:
        """Make it take the columns as they are."""
        self.adapter(adapter_of(member) or Adapter()).install(member)
        if self.layer is not None:
            first = member.get_submodule(self.layer)
            assert isinstance(first, nn.Linear)
            first.weight.div_(self.scale)
            first.bias.sub_(first.weight @ self.shift)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The operations that compute with a tensor's values, after any that only move them."""
    found = []
    for user in node.users:
        op = user.meta["op"].partition("[")[0]  # the second result of a split is `split[1]`
        found += _readers(user) if op in MOVING else [user]
    return found


def _runs_once(layer: fx.Node) -> bool:
    return all(len(x.users) == 1 for x in layer.all_input_nodes if x.op == "get_attr")


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and scale. The scale is its standard deviation, with three exceptions."""
    (std, mean), (low, high) = torch.std_mean(x, 0), x.aminmax(dim=0)
    span = high - low
    # A pixel that is nearly always black would be magnified without limit.
    common = span.mode().values
    if (span == common).sum() >= PIXELS:
        span = torch.where((x == low).double().mean(0) > 0.5, span.clamp(min=common), span)
    scale = torch.maximum(std, span / 10)  # a rare flag would become an outlier
    return mean, torch.where(span > 0, scale, torch.where(mean != 0, mean.abs(), 1.0))  # constant
