"""Members that share all weights, and each scale them by a rank-one matrix (Wen et al. 2020).

In training, the inputs of a batch are dealt out to the members in turn, so an epoch costs the same
as for one network. Called directly, the trained network acts as its first member.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.methods import Method, Plan, Planner
from hatchrun.methods.planner import Weights
from hatchrun.models.inspection import WEIGHTED, evaluating
from hatchrun.models.reinit import view_of
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError

# The factors' standard deviation; a larger one would destroy the function of trained weights.
SPREAD, TRAINED_SPREAD = 0.25, 0.1


class BatchEnsemble(Method):
    name = "batch_ensemble"
    settings = ("spread",)

    def plan(self, planner: Planner) -> Plan:
        usual = SPREAD if planner.info.weights == Weights.SCRATCH else TRAINED_SPREAD
        options = {"members": planner.size, "spread": self.options["spread"] or usual}
        method = replace(self, options=options | {"outputs": planner.info.model.output_size})
        network = replace(planner.single(), role=self.name, method=method)
        return Plan([network], samples=planner.size)

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        members, spread = self.options["members"], self.options["spread"]
        for layer in _layers(model):
            outputs, inputs = layer.weight.shape[:2]
            inputs *= getattr(layer, "groups", 1)
            for name, size in (("input_factors", inputs), ("output_factors", outputs)):
                factors = layer.weight.new_empty(members, size).normal_(1, spread)
                layer.register_parameter(name, nn.Parameter(factors))
            layer.member_biases = nn.Parameter(layer.weight.new_zeros(members, outputs))
            layer.register_forward_pre_hook(_scale_input)
            layer.register_forward_hook(_ScaleOutput(), prepend=True)
        return model

    def check(self, network: nn.Module, example: Tensor) -> None:
        """Check that every layer's input has the batch as its first axis.

        A layer decides which member an input belongs to by its row.
        """
        view, rows, batch = view_of(network), set(), example
        for layer in _layers(view):
            layer.register_forward_pre_hook(lambda _, x: rows.add(len(x[0]) / len(batch)))
        for count in (2, 3):
            with evaluating(view):
                view(batch := example[[0] * count])
        if rows != {1}:
            raise HatchrunError(
                "batch_ensemble needs a model with Linear or convolutional layers to train, each "
                "of whose inputs has the batch as its first axis. In this one "
                f"{'some have another' if rows else 'none is called'}. Use deep_ens or hatch_b."
            )

    def body(self, network: nn.Module, head: str | None) -> nn.Module:
        view = view_of(network)
        for layer in _layers(view):
            layer.all_members = True
        view.register_forward_pre_hook(self._repeat, prepend=True)
        return view

    def _repeat(self, network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].repeat_interleave(self.options["members"], 0)

    def member_outputs(self, outputs: Tensor, head: Any, draws: Tensors) -> Tensor:
        members = self.options["members"]
        return outputs.reshape(-1, members, self.options["outputs"]).transpose(0, 1)

    def sampling_cost(self, samples: int, head: Any, forward: int) -> int:
        return (samples - 1) * forward


def _layers(model: nn.Module) -> list[Any]:
    """The layers that have rank-one factors, or that `build` will give them to."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, WEIGHTED)
        and (hasattr(layer, "input_factors") or layer.weight.requires_grad)
    ]


def _scale_input(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] * _by_row(layer, layer.input_factors, inputs[0])


class _ScaleOutput:
    # Only the factors' absolute values are used, so the fused convolution and max-pool can be used.
    commutes_with_pooling = True

    def __call__(self, layer: Any, _: Any, y: Tensor) -> Tensor:
        factors = _by_row(layer, layer.output_factors.abs(), y)
        return y * factors + _by_row(layer, layer.member_biases, y)


def _by_row(layer: Any, values: Tensor, x: Tensor) -> Tensor:
    """For each row of `x`, its member's row of `values`, shaped to broadcast over the channels."""
    if layer.training or getattr(layer, "all_members", False):
        values = values.index_select(0, torch.arange(x.shape[0], device=x.device) % len(values))
    else:
        values = values[:1]
    # The batch is the innermost axis of `x`, so match that layout.
    if x.ndim == 4 and x.stride(0) == 1:
        values = values.T.contiguous().T
    values = values.to(x.dtype)[:, *[None] * (x.ndim - 2)]
    return values if isinstance(layer, nn.Linear) else values.movedim(-1, 1)
