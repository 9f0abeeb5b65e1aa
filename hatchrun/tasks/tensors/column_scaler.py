"""Standardising a table's columns, so that training does not depend on their units and offsets."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, fx, nn

from hatchrun.data.batches import BatchSource
from hatchrun.data.tensors import samples
from hatchrun.models.adapter import Adapter, adapter_of
from hatchrun.models.inspection import evaluating
from hatchrun.models.trace import record
from hatchrun.widening.rules import RESHAPES

log = logging.getLogger(__name__)

# These layers learn a weight for each column, so the columns may be rescaled. Each maps to the axis
# that it reads the columns from.
WEIGHING = dict.fromkeys(("linear", "layer_norm", "lstm", "gru", "rnn_tanh", "rnn_relu"), -1)
WEIGHING |= {"batch_norm": 1, "conv1d": 1}
INDEXING = {"long", "int", "embedding"}
MOVING = RESHAPES | {"getitem", "cat", "concat", "split", "chunk", "dropout", "clone"}
MOVING |= {"permute", "transpose"}
# A model's custom initialisation is assumed to suit columns whose scale is in this range.
USUAL_SIZE = 0.1, 4.0
MOST_VALUES = 2**24  # the most values that the statistics are computed from
PIXELS = 32  # if this many columns have the same range, they are assumed to be a flattened image


@dataclass(frozen=True)
class ColumnScaler:
    """Standardises the columns for training, then converts each member to take the raw columns."""

    shift: Tensor
    scale: Tensor
    layer: str | None  # the Linear layer that the scaling is folded into. Otherwise a hook does it.

    @classmethod
    def of(cls, model: nn.Module, source: BatchSource, initialised: list[str]) -> Self | None:
        """The scaler for this model and data, or None if the columns should be left as they are.

        The inputs must be rows, or sequences of rows, that only trainable layers read.
        `initialised` names the parameters that the model initialised itself.
        """
        first = next(source.batches(torch.arange(2), 2))[0]
        if first.ndim not in (2, 3) or not first.is_floating_point():
            return None
        inputs = next(iter(record(model, (first,)).graph.nodes))
        every = _readers(inputs)
        readers = [node for node in every if node.meta["op"] not in INDEXING]
        names = [node.meta["module"] for node in readers]
        weights = [x for name in names for x in model.get_submodule(name).parameters()]
        axis = _column_axis(inputs, readers)
        rows = samples.spread(source, MOST_VALUES // first[0].numel() + 2)
        batches = [x for x, _ in source.batches(rows, 256)]  # each may be padded to its own length
        tables = [x.movedim(axis or -1, -1).flatten(0, -2) for x in batches]
        if not readers or any(x.shape[1] != first.shape[axis or -1] for x in tables):
            return None
        shift, scale = _statistics(torch.cat(tables).double())
        size = scale.hypot(shift)
        if axis is None or not all(x.requires_grad for x in weights):
            if first.ndim == 2 and (scale.min() < 1e-2 or size.max() > 1e2):
                log.warning(
                    f"The columns' sizes run from {scale.min():.2g} to {size.max():.2g}, and are "
                    "left so, since the model's own code or a frozen layer reads them. Unless it "
                    "expects these units, standardise them."
                )
            return None
        usual = USUAL_SIZE[0] < scale.min() and size.max() < USUAL_SIZE[1]
        if usual and any(name.rpartition(".")[0] in names for name in initialised):
            return None
        if readers != every:  # some columns are indices, and those have no gradient
            values = _has_gradient(model, batches[0][:64]).movedim(axis, -1).flatten(0, -2).any(0)
            shift, scale = shift.where(values, 0), scale.where(values, 1)
        if axis == 1 and first.ndim == 3:
            shift, scale = shift[:, None], scale[:, None]
        layer = model.get_submodule(names[0])
        folds = list(inputs.users) == readers[:1] and type(layer) is nn.Linear
        folds = folds and layer.bias is not None and _runs_once(readers[0])
        return cls(shift.to(first.dtype), scale.to(first.dtype), names[0] if folds else None)

    def source(self, source: BatchSource) -> BatchSource:
        def standardised(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return (x - self.shift).div_(self.scale) if len(x) else x, y

        return samples.converted(source, standardised, [self.shift.tolist(), self.scale.tolist()])

    def adapter(self, trained_with: Adapter) -> Adapter:
        """The adapter of a member that takes the raw columns."""
        if self.layer is not None:
            return trained_with
        shift, scale = (tuple(x.flatten().tolist()) for x in (self.shift, self.scale))
        return replace(trained_with, shift=shift, scale=scale, channels_first=self.scale.ndim > 1)

    @torch.no_grad()
    def restore(self, member: nn.Module) -> None:
        """Convert a trained member, in place, to take the raw columns."""
        self.adapter(adapter_of(member) or Adapter()).install(member)
        # A member with a shared trunk does not hold the first layer. The trunk is converted
        # separately.
        if isinstance(first := dict(member.named_modules()).get(self.layer), nn.Linear):
            first.weight.div_(self.scale)
            first.bias.sub_(first.weight @ self.shift)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The operations that compute with a tensor's values, after any that only move them."""
    found = []
    for user in node.users:
        op = user.meta["op"].partition("[")[0]  # the second result of a split is `split[1]`
        found += _readers(user) if op in MOVING else [user]
    return found


def _column_axis(inputs: fx.Node, readers: list[fx.Node]) -> int | None:
    """The input's axis that every reader treats as its columns, or None if there is none."""
    if not readers or any(node.meta["op"] not in WEIGHING for node in readers):
        return None
    shape, axes = inputs.meta["shape"], [WEIGHING[node.meta["op"]] for node in readers]
    if len(shape) == 2:
        return -1
    sizes = {x.all_input_nodes[0].meta["shape"][i] for x, i in zip(readers, axes, strict=True)}
    return next((axis for axis in (axes[0], -axes[0]) if sizes == {shape[axis]}), None)


def _has_gradient(model: nn.Module, x: Tensor) -> Tensor:
    with evaluating(model), torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x)[0] != 0


def _runs_once(layer: fx.Node) -> bool:
    return all(len(x.users) == 1 for x in layer.all_input_nodes if x.op == "get_attr")


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and scale. The scale is its standard deviation, with three exceptions."""
    (std, mean), (low, high) = torch.std_mean(x, 0), x.aminmax(dim=0)
    span = high - low
    # First, a pixel that is nearly always black would be magnified without limit.
    common = span.mode().values
    if (span == common).sum() >= PIXELS:
        span = torch.where((x == low).double().mean(0) > 0.5, span.clamp(min=common), span)
    scale = torch.maximum(std, span / 10)  # second, a rare flag would become an outlier
    # Third, a constant column has no deviation to divide by.
    return mean, torch.where(span > 0, scale, torch.where(mean != 0, mean.abs(), 1.0))
