"""Members drawn from a Gaussian over the weights that further training visits (Maddox et al. 2019).

A trained network is trained further at a constant learning rate, and its weights are recorded at
even intervals. Each member is a plain network: one draw, with its BatchNorm statistics measured
anew.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.methods import Method, Plan, Planner

SNAPSHOTS = 20  # also the rank of the covariance's low-rank term
NORM_BATCHES = 50  # the batches on which a member's BatchNorm statistics are measured


class Swag(Method):
    name = "swag"
    settings = ("swa_rate", "variance_scale")
    keeps_layers = True

    def plan(self, planner: Planner) -> Plan:
        first = planner.single(fraction=2 / 3)
        assert first.training
        batches = math.ceil(planner.info.train_size / first.training.batch_size)
        epochs = first.training.epochs / 2
        rate = first.training.lr * self.options["swa_rate"]
        constant = replace(first.training, epochs=epochs, lr=rate, schedule="constant", warmup=0.0)
        parent = planner.given or first
        visited = replace(first, role="swag", parent=parent, training=constant, keep=1.0)
        visited = replace(visited, method=_Collect())
        refits = planner.info.model.batch_norms and not constant.frozen_statistics
        passes = min(1.0, NORM_BATCHES / batches) if refits else 0.0
        draw = replace(self, options={"variance_scale": self.options["variance_scale"]})
        members = [planner.derived(visited, "draw", draw, passes, i) for i in range(planner.size)]
        return Plan(members, existed=bool(planner.given))

    def build(self, model: Any, head: str | None) -> nn.Module:
        # Without it, a stored member's weights are about to be loaded.
        if hasattr(model, "swag_start"):
            noted = model.swag_changes[: int(model.swag_count)].to(model.swag_start.dtype)
            drawn = model.swag_start + draw(noted, self.options["variance_scale"])
            nn.utils.vector_to_parameters(drawn, _trained(model))
            del model.swag_start, model.swag_changes, model.swag_count
        return model

    def collect(
        self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], progress: float
    ) -> None:
        norms = [x for x in network.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)]
        if norms := [norm for norm in norms if norm.training]:
            for count, (x, _) in enumerate(islice(batches, NORM_BATCHES), 1):
                for norm in norms:
                    norm.momentum = 1 / count  # this gives the plain mean over the batches
                network(x)


class _Collect(Method):
    """The training at a constant rate, which records the snapshots.

    A snapshot holds only the change from the starting weights, so bfloat16 is precise enough.
    """

    collections = SNAPSHOTS
    min_steps = 2  # for a variance

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        start = _vector(model)
        model.register_buffer("swag_start", start)
        model.register_buffer("swag_changes", torch.zeros(SNAPSHOTS, len(start)).bfloat16())
        model.register_buffer("swag_count", torch.tensor(0))
        return model

    def collect(self, network: Any, batches: Any, progress: float) -> None:
        network.swag_changes[int(network.swag_count)] = _vector(network) - network.swag_start
        network.swag_count += 1


def draw(snapshots: Tensor, variance_scale: float) -> Tensor:
    """One draw from a Gaussian with the snapshots' mean.

    Its covariance is the snapshots' covariance plus that matrix's diagonal, times `variance_scale`.
    """
    std, mean = torch.std_mean(snapshots, 0, correction=0)
    mix = torch.randn(len(snapshots), dtype=mean.dtype) / math.sqrt(max(1, len(snapshots) - 1))
    noise = std * torch.randn_like(std) + mix @ (snapshots - mean)
    return mean + math.sqrt(variance_scale) * noise


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _vector(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in _trained(model)])
