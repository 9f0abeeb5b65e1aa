"""One network with dropout before its last layer, sampled many times (Gal and Ghahramani 2016)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.methods import Method, NetworkSpec, Plan, Planner
from hatchrun.models.inspection import head_of, without_head
from hatchrun.utils.checksummed import Tensors


class MCDropout(Method):
    name = "mc_dropout"
    settings = ("dropout",)
    keeps_layers = True

    def plan(self, planner: Planner) -> Plan:
        network = replace(planner.single(), role="dropout", method=self)
        return Plan([network], samples=planner.samples)

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        head_of(model, head).register_forward_pre_hook(self._drop)
        return model

    def _drop(self, head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return nn.functional.dropout(inputs[0], self.options["dropout"], head.training)

    def body(self, network: nn.Module, head: str | None) -> nn.Module:
        return without_head(network, head)

    def draw(self, spec: NetworkSpec, samples: int, head: Any) -> Tensors:
        """One mask for each sample, shared by all inputs, so no output depends on its batch."""
        generator = torch.Generator().manual_seed(spec.stream("masks"))
        rate = self.options["dropout"]
        kept = torch.rand(samples, head.in_features, generator=generator) >= rate
        return {"masks": kept / (1 - rate)}

    def member_outputs(self, outputs: Tensor, head: Any, draws: Tensors) -> Tensor:
        if draws:
            outputs = outputs.reshape(-1, draws["masks"].shape[1]) * draws["masks"][:, None]
        return head.forward(outputs)  # without the hook, which would drop features again

    def member_features(self, features: Tensor, draws: Tensors) -> Tensor:
        return features * draws["masks"][:, None]

    def sampling_cost(self, samples: int, head: Any, forward: int) -> int:
        return (samples - 1) * head.weight.numel()
