"""Round widths up for the hardware's sake, with channels that are zero and stay zero.

Every parameter of a padding channel is zero. The weights that read it are zero, so no gradient
flows back into it; and if its value is zero wherever it is read, those weights get no gradient
either. An optimiser that leaves a zero weight with a zero gradient alone then never moves it.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from hatchrun.models.reinit import clone
from hatchrun.models.trace import LAYERS, names, state
from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import rules
from hatchrun.widening.channels import Channels
from hatchrun.widening.resize import Growth

# The name of a plain attribute, which survives copying and is not in the state dict.
_POSITIONS = "_unpadded_positions"
# These only move, select or average values within a channel.
_MOVES = (
    rules.RESHAPES
    | rules.EXPANDS
    | rules.PERMUTATIONS
    | rules.CONCATENATIONS
    | {pool for pool in rules.POOLS if not pool.startswith("lp")}
    | names("getitem interpolate mean sum amax amin")
)
# These operations' value or slope can be infinite at zero, and zero times infinity is NaN.
_SINGULAR = names("sqrt rsqrt log log1p reciprocal pow rpow rdiv rtruediv")


def pad(model: nn.Module, example_input: Any, multiple: int, layers: Iterable[str]) -> nn.Module:
    """A copy in which the named layers' groups are rounded up to a multiple with zero channels.

    The real channels train as they would without the padding. A group for which that is not certain
    is left unpadded.
    """
    if multiple < 1:
        raise HatchrunError(f"The multiple to pad to must be 1 or more; got {multiple}.")
    channels = Channels(model, example_input)
    unsafe = set().union(*map(_unsafe_groups, channels.flows))
    targets = {}
    for name in map(channels.group, layers):
        if name is not None and name not in unsafe:
            group = channels.coupling.groups[name]
            if missing := -group.width % math.lcm(multiple, group.blocks):
                targets[name] = group.width + missing
    padded = clone(model)
    growth = Growth(channels.coupling, channels.passing(targets), seed=0)
    setattr(padded, _POSITIONS, growth.add_zeros(padded))
    return padded


def unpad(padded_model: nn.Module, true_model: nn.Module) -> None:
    """Copy the parameters and buffers of a result of `pad` into a model of the true widths."""
    values = {key: tensor.detach() for key, tensor in state(padded_model).items()}
    for key, axis, positions in getattr(padded_model, _POSITIONS, ()):
        values[key] = values[key].index_select(axis, positions.to(values[key].device))
    targets = state(true_model)
    if {k: x.shape for k, x in values.items()} != {k: x.shape for k, x in targets.items()}:
        raise HatchrunError("The padded model was not made from a model of these widths.")
    with torch.no_grad():
        for key, target in targets.items():
            target.copy_(values[key])


def _unsafe_groups(flow: rules.Flow) -> set[str]:
    """Groups whose padding might be read while it is not zero, or might turn into NaN."""
    unsafe: set[str] = set()
    # For each tensor, the groups whose padding may be nonzero.
    nonzero: dict[fx.Node, set[str]] = {}
    for node in flow.graph.nodes:
        if node not in flow.channel_axes:
            continue
        op, operands = node.meta["op"], node.all_input_nodes
        groups = flow.coupling.roots(flow.channel_axes[node].segments)
        inherited = set().union(*(nonzero.get(x, ()) for x in operands))
        holders = [x for x in operands if (x, node) in flow.demanded]
        if op in LAYERS | rules.PER_CHANNEL:
            unsafe |= inherited
        elif op in _MOVES:
            nonzero[node] = inherited
        elif op not in rules.POINTWISE | {"pad"} or _is_singular(node, holders):
            unsafe |= groups
        elif len(operands) == 1:
            nonzero[node] = inherited if _preserves_zero(node) else groups
        # A product is zero if either factor is, even if the other is a gate of 0.5.
        elif op in ("mul", "div"):
            nonzero[node] = groups.intersection(*(nonzero.get(x, ()) for x in holders))
        else:
            nonzero[node] = inherited if op in ("add", "sub") and holders == operands else groups
    return unsafe


def _is_singular(node: fx.Node, holders: list[fx.Node]) -> bool:
    if node.meta["op"] in ("div", "truediv"):
        return rules.argument(node, 1, "other") in holders
    return node.meta["op"] in _SINGULAR


def _preserves_zero(node: fx.Node) -> bool:
    """Whether the operation maps zeros to zeros.

    It is run to find out, since the answer can depend on its arguments, as with `clamp` or `x + 3`.
    """
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: torch.zeros(rules.shape(x)))
    assert callable(node.target)
    with torch.random.fork_rng(devices=[]):
        return not node.target(*args, **kwargs).any()
