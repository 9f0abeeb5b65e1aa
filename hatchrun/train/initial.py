"""The weights that a network starts from."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hatchrun.methods.spec import NetworkSpec
from hatchrun.models.initialisation import redraw
from hatchrun.models.inspection import WEIGHTED
from hatchrun.models.joint import Joint
from hatchrun.models.reinit import clone, seeded
from hatchrun.train.problem import Problem
from hatchrun.widening import Channels


def load_network(problem: Problem, spec: NetworkSpec, weights: dict[str, Tensor]) -> nn.Module:
    """A trained network as a module."""
    model = problem.network(spec)
    # Take only the keys that the model has: a SeedNet that was trained whole also has the weights
    # of a shared trunk.
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    return model


def starting_model(
    problem: Problem, spec: NetworkSpec, load: Callable[[NetworkSpec], nn.Module]
) -> nn.Module:
    """The network before its training. `load` gives a new copy of one that the spec `needs`."""
    if spec.peers:
        return Joint(starting_model(problem, peer, load) for peer in spec.peers)
    parent = load(spec.parent) if spec.parent else None
    if isinstance(parent, Joint):
        return parent[spec.index]
    model = problem.build(spec.stream("weights")) if parent is None else parent
    if parent is None and problem.initialised_by_model and spec.index == 0:
        model = clone(problem.template)
    inherited = spec.parent.widths if spec.parent else {}
    if spec.widths and spec.widths != inherited:
        # The problem's trace is of the template, which a widened parent no longer matches.
        channels = Channels(model, problem.example) if inherited else problem.channels
        model = channels.widen(model, spec.widths, spec.noise, spec.stream("widening"))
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
