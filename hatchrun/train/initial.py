"""The weights that a network starts from."""

import math

import torch
from torch import Tensor, nn

from hatchrun.methods.spec import NetworkSpec
from hatchrun.models.initialisation import redraw
from hatchrun.models.inspection import WEIGHTED
from hatchrun.models.reinit import clone, seeded
from hatchrun.train.problem import Problem


def load_network(problem: Problem, spec: NetworkSpec, weights: dict[str, Tensor]) -> nn.Module:
    """A trained network as a module."""
    model = problem.network(spec)
    # Take only the keys that the model has: a SeedNet that was trained whole also has the weights
    # of a shared trunk.
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    return model


def starting_model(problem: Problem, spec: NetworkSpec, parent: nn.Module | None) -> nn.Module:
    """The network before its training.

    `parent` is the trained `spec.parent`, and may be changed.
    """
    model = problem.build(spec.stream("weights")) if parent is None else parent
    if parent is None and problem.initialised_by_model and spec.index == 0:
        model = clone(problem.template)
    if spec.widths and (spec.parent is None or spec.widths != spec.parent.widths):
        model = problem.channels.widen(model, spec.widths, spec.noise, spec.stream("widening"))
    if spec.keep == 0:
        model = redraw(model, spec.stream("fresh"), problem.initialised_by_model)
    elif spec.keep < 1:
        _blend(model, spec.keep, spec.stream("fresh"))
    if spec.parent and spec.parent.method == spec.method:  # the method has already built the parent
        return model
    with seeded(spec.stream("build")):
        return spec.method.build(model, problem.model_info.head)


@torch.no_grad()
def _blend(model: nn.Module, keep: float, seed: int) -> None:
    """Mix each weight tensor with a random one of the same norm, so that its scale is preserved."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, WEIGHTED) and module.weight.requires_grad:
            fresh = torch.randn(module.weight.shape, generator=generator)
            fresh *= module.weight.norm() / fresh.norm()
            module.weight.mul_(keep).add_(fresh, alpha=math.sqrt(1 - keep**2))
