"""The weights that a network starts from."""

import math

import torch
from torch import Tensor, nn

from hatchrun.methods.spec import NetworkSpec
from hatchrun.models.inspection import WEIGHTED
from hatchrun.models.reinit import clone, reinitialise
from hatchrun.train.problem import Problem


def load_network(problem: Problem, network: NetworkSpec, weights: dict[str, Tensor]) -> nn.Module:
    """A trained network as a module."""
    if network.widths:
        model = problem.channels.widen(problem.template, network.widths)
    else:
        model = clone(problem.template)
    model.load_state_dict(weights)
    return model


def starting_model(problem: Problem, network: NetworkSpec, parent: nn.Module | None) -> nn.Module:
    model = problem.build(network.stream("weights")) if parent is None else parent
    if network.widths and (network.parent is None or network.widths != network.parent.widths):
        model = problem.channels.widen(
            model, network.widths, network.noise, network.stream("widening")
        )
    if network.keep == 0:
        return reinitialise(model, network.stream("fresh"), strict=False)
    if network.keep < 1:
        _blend(model, network.keep, network.stream("fresh"))
    return model


@torch.no_grad()
def _blend(model: nn.Module, keep: float, seed: int) -> None:
    """Mix each weight tensor with a random one of the same norm, which keeps its scale."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, WEIGHTED) and module.weight.requires_grad:
            fresh = torch.randn(module.weight.shape, generator=generator)
            fresh *= module.weight.norm() / fresh.norm()
            module.weight.mul_(keep).add_(fresh, alpha=math.sqrt(1 - keep**2))
