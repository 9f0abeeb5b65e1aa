"""Follow channels through a graph: one rule for each kind of operation.

A rule returns where the channels lie in its operation's result, or raises `_Inexact` if copied
channels would change that result. Channels that reach an operation without a rule cannot be
widened.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import fx

from hatchrun.models.trace import LAYERS, VALUE_READS, describe, is_mask_test, is_unused, names
from hatchrun.widening.coupling import ChannelAxis, Coupling, Segment, Segments, Slot

POINTWISE = names("""
    relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh
    softplus softsign log_sigmoid tanhshrink softshrink hardshrink threshold erf sin cos exp log
    log1p abs neg sign sqrt rsqrt square reciprocal pow rpow clamp clip clamp_min clamp_max
    add radd sub rsub mul rmul div truediv rdiv rtruediv maximum minimum addcmul lerp where
    gt ge lt le masked_fill nan_to_num clone detach data
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
""")
# These operations' arguments spell out the result's shape, so they may change with a width.
RESHAPES = names("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
EXPANDS = names("expand expand_as broadcast_to")
PER_CHANNEL = names("batch_norm instance_norm prelu")
PERMUTATIONS = names("permute transpose t T mT")
CONCATENATIONS = names("cat concat concatenate stack")
POOLS = {
    f"{kind}_pool{n}d": n
    for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg")
    for n in (1, 2, 3)
}


class _Inexact(Exception):
    pass


def shape(node: fx.Node) -> tuple[int, ...]:
    return node.meta["shape"]


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def source(node: fx.Node) -> fx.Node:
    """The tensor that an operation works on."""
    return argument(node, 0, "input")


class Flow:
    """The channels of every tensor in one graph. Groups and obstacles are added to `coupling`."""

    def __init__(self, graph: fx.Graph, coupling: Coupling) -> None:
        self.graph, self.coupling = graph, coupling
        self.channel_axes: dict[fx.Node, ChannelAxis] = {}
        # The first node that hands input-dependent values to Python.
        self.branch: fx.Node | None = None
        self._carried: list[tuple[fx.Node, ChannelAxis]] = []
        # (operand, operation) wherever the operand is required to hold the operation's channels.
        self.demanded: set[tuple[fx.Node, fx.Node]] = set()
        for node in graph.nodes:
            if not is_unused(node):
                self._visit(node)
        for node, channels in self.channel_axes.items():
            # An unused `detach` is harmless: the model is only saving an activation for inspection.
            if not node.users and node.meta["op"] != "detach":
                reason = f"the result of {describe(node)} is unused or goes to untraceable code"
                coupling.block(channels.segments, reason)
        # A parameter may be resized only if every use of it expects that.
        for node, channels in self._carried:
            for user in node.users:
                if (node, user) not in self.demanded:
                    coupling.block(channels.segments, f"{describe(user)} also uses its parameters")
            if node.op != "get_attr":
                self.channel_axes[node] = channels

    def _visit(self, node: fx.Node) -> None:
        op = node.meta["op"]
        if op in VALUE_READS and node.meta["varies"] and shape(node) is None:
            self.branch = self.branch or (None if is_mask_test(node) else node)
        if op not in LAYERS and not any(x in self.channel_axes for x in node.all_input_nodes):
            return
        try:
            if op not in _RULES:
                raise _Inexact
            if channels := _RULES[op](self, node):
                self.channel_axes[node] = channels
        except _Inexact:
            for operand in node.all_input_nodes:
                self.stop(operand, node)

    def stop(self, operand: fx.Node, node: fx.Node) -> None:
        """Rule out widening the channels that `operand` brings to `node`."""
        if operand in self.channel_axes:
            self.coupling.block(self.channel_axes[operand].segments, f"it reaches {describe(node)}")

    def channels(self, operand: fx.Node) -> ChannelAxis:
        if operand not in self.channel_axes:
            raise _Inexact
        return self.channel_axes[operand]

    def along(self, operand: fx.Node, axis: int, node: fx.Node) -> Segments:
        """The channels on one axis of an operand.

        Channels on any other axis are barred from growing.
        """
        if operand in self.channel_axes and self.channel_axes[operand].axis == axis:
            return self.channel_axes[operand].segments
        self.stop(operand, node)
        return (Segment(None, shape(operand)[axis]),)

    def bind(self, parameter: fx.Node, axis: int, slot: Slot, node: fx.Node) -> None:
        self.coupling.bind(str(parameter.target), axis, slot, describe(node))
        self._carried.append((parameter, ChannelAxis(axis, slot.segments)))
        self.demanded.add((parameter, node))

    def demand(self, operand: fx.Node, channels: ChannelAxis, node: fx.Node) -> None:
        """Require an operand of `node` to hold these channels, tracing back to its parameters."""
        op = operand.meta["op"]
        self.demanded.add((operand, node))
        if operand.op == "get_attr":
            self.bind(operand, channels.axis, Slot(channels.segments, "follows"), node)
        elif operand in self.channel_axes or operand.meta["varies"]:
            found = self.along(operand, channels.axis, node)
            self.coupling.join(channels.segments, found, describe(node))
        elif op in POINTWISE:
            self._carried.append((operand, channels))
            self.broadcast(operand, channels, operand.all_input_nodes)
        elif op in RESHAPES | {"getitem"} and (before := _only_axis(source(operand), operand)):
            self._carried.append((operand, channels))
            self.demand(source(operand), ChannelAxis(before[0], channels.segments), operand)
        else:
            self.coupling.block(channels.segments, f"{describe(node)} ties it to a fixed size")

    def broadcast(self, node: fx.Node, channels: ChannelAxis, operands: list[fx.Node]) -> None:
        """Require each operand to hold the result's channels or be broadcast over them."""
        for operand in operands:
            axis = channels.axis - len(shape(node)) + len(shape(operand))
            if axis >= 0 and shape(operand)[axis] == shape(node)[channels.axis]:
                if shape(operand)[axis] > 1 or operand in self.channel_axes:
                    self.demand(operand, ChannelAxis(axis, channels.segments), node)
            else:
                self.stop(operand, node)


def _only_axis(vector: fx.Node, result: fx.Node) -> list[int]:
    """The one axis of `vector` that is longer than 1, if `result` only adds axes of length 1.

    An example is `scale[:, None]`. In any other case the list is empty.
    """
    axes = [axis for axis, size in enumerate(shape(vector)) if size > 1]
    same = len(axes) == 1 and [size for size in shape(result) if size > 1] == [max(shape(vector))]
    return axes if same and (result.meta["op"] != "getitem" or _is_basic(result)) else []


def _layer(flow: Flow, node: fx.Node) -> ChannelAxis | None:
    """A convolution or linear layer reads one group and writes another."""
    op, x = node.meta["op"], source(node)
    weight, bias = argument(node, 1, "weight"), argument(node, 2, "bias")
    groups = argument(node, 6, "groups", 1)
    rows, columns = (1, 0) if "transpose" in op else (0, 1)
    if weight.op != "get_attr" or len(shape(weight)) < 2 or (rows == 1 and groups > 1):
        raise _Inexact
    axis = len(shape(x)) - len(shape(weight)) + 1
    read = flow.along(x, axis, node)
    if groups > 1 and groups == shape(x)[axis]:  # depthwise: the channels pass through
        times = shape(weight)[0] // groups
        written = tuple(segment._replace(repeat=segment.repeat * times) for segment in read)
    else:
        written = flow.coupling.written_by(str(weight.target), shape(weight)[rows])
        if groups > 1 and (len(read) > 1 or read[0].repeat > 1):
            flow.stop(x, node)
        flow.coupling.divide(read + written, groups)
        flow.bind(weight, columns, Slot(read, "reads", groups), node)
    flow.bind(weight, rows, Slot(written, "writes"), node)
    if bias is not None:
        flow.demand(bias, ChannelAxis(0, written), node)
    return ChannelAxis(axis, written) if flow.coupling.roots(written) else None


def _per_channel(flow: Flow, node: fx.Node) -> ChannelAxis:
    channels = flow.channels(source(node))
    if channels.axis != 1:
        raise _Inexact
    flow.coupling.norms[node.meta["module"]] = channels.segments
    for vector in node.all_input_nodes:
        single_slope = node.meta["op"] == "prelu" and math.prod(shape(vector)) == 1
        if vector is not source(node) and not single_slope:
            flow.demand(vector, ChannelAxis(0, channels.segments), node)
    return channels


def _pointwise(flow: Flow, node: fx.Node) -> ChannelAxis:
    """Activations, sums and gates. The operands' channels become one group."""
    operands = [source(node)] if node.meta["op"] in EXPANDS else node.all_input_nodes
    for operand in operands:
        if operand in flow.channel_axes:
            before, segments = flow.channel_axes[operand]
            axis = before + len(shape(node)) - len(shape(operand))
            if shape(node)[axis] == shape(operand)[before]:
                flow.broadcast(node, ChannelAxis(axis, segments), operands)
                return ChannelAxis(axis, segments)
    raise _Inexact


def _spatial(flow: Flow, node: fx.Node) -> ChannelAxis:
    """Pooling, resizing and padding work on the last axes only."""
    op, rank = node.meta["op"], len(shape(node))
    channels = flow.channels(source(node))
    if op == "pad":
        amounts = argument(node, 1, "pad")
        axes = max((i // 2 + 1 for i, amount in enumerate(amounts) if amount), default=0)
    else:
        axes = POOLS.get(op, rank - 2)
    if channels.axis >= rank - axes:
        raise _Inexact
    return channels


def _other_axes(flow: Flow, node: fx.Node) -> ChannelAxis:
    """Reductions and softmax allow widening unless they run over the channel axis."""
    dims = argument(node, 1, "dim", node.kwargs.get("axis"))
    if isinstance(dims, fx.Node):  # torch.max(a, b)
        return _pointwise(flow, node)
    axis, segments = flow.channels(source(node))
    rank = len(shape(source(node)))
    dims = [dims] if isinstance(dims, int) else dims
    axes = {dim % rank for dim in dims or range(rank)}
    if axis in axes or isinstance(argument(node, 1, "dim"), bool):  # x.std(False) has no axes
        raise _Inexact
    return ChannelAxis(axis - sum(dim < axis for dim in axes if len(shape(node)) < rank), segments)


def _reshape(flow: Flow, node: fx.Node) -> ChannelAxis:
    """The channel axis may merge with its neighbours, but not be split."""
    axis, segments = flow.channels(source(node))
    old, new = shape(source(node)), shape(node)
    # The position is ambiguous only if there is a single channel. Prefer the nearest axis then.
    for target in sorted(range(len(new)), key=lambda other: abs(other - axis)):
        outer, rest_before = divmod(math.prod(old[:axis]), math.prod(new[:target]))
        inner, rest_after = divmod(math.prod(old[axis + 1 :]), math.prod(new[target + 1 :]))
        if rest_before == rest_after == 0:
            stretched = tuple(x._replace(repeat=x.repeat * inner) for x in segments)
            return ChannelAxis(target, stretched * outer)
    raise _Inexact


def _permute(flow: Flow, node: fx.Node) -> ChannelAxis:
    axis, segments = flow.channels(source(node))
    op, rank = node.meta["op"], len(shape(node))
    order = list(range(rank))
    if op == "permute":
        dims: Any = node.args[1:] if len(node.args) > 2 else argument(node, 1, "dims")
        dims = [dims] if isinstance(dims, int) else dims
        order = [dim % rank for dim in dims]
    elif op in ("t", "T"):
        order.reverse()
    else:
        a, b = argument(node, 1, "dim0", -2), argument(node, 2, "dim1", -1)
        order[a], order[b] = order[b], order[a]
    return ChannelAxis(order.index(axis), segments)


def _concatenate(flow: Flow, node: fx.Node) -> ChannelAxis:
    operands = argument(node, 0, "tensors")
    dim = argument(node, 1, "dim", node.kwargs.get("axis", 0)) % len(shape(node))
    channels = next(flow.channel_axes[x] for x in operands if x in flow.channel_axes)
    stacked = node.meta["op"] == "stack"
    if channels.axis == dim and not stacked:
        return ChannelAxis(dim, sum((flow.along(operand, dim, node) for operand in operands), ()))
    for operand in operands:
        flow.demand(operand, channels, node)
    return channels._replace(axis=channels.axis + (stacked and dim <= channels.axis))


def _indices(node: fx.Node) -> list[Any]:
    index = node.args[1]
    return list(index) if isinstance(index, tuple) else [index]


def _is_basic(node: fx.Node) -> bool:
    return all(x is None or x is ... or type(x) in (int, slice) for x in _indices(node))


def _index(flow: Flow, node: fx.Node) -> ChannelAxis:
    """Slicing that takes all of the channels, as in `x[:, :, ::2]` or `x[:, 0]` on tokens."""
    axis, segments = flow.channels(source(node))
    if not _is_basic(node):
        raise _Inexact
    indices = _indices(node)
    at = indices.index(...) if ... in indices else len(indices)
    missing = len(shape(source(node))) - sum(x is not None and x is not ... for x in indices)
    indices[at : at + 1] = [slice(None)] * missing
    position = [i for i, x in enumerate(indices) if x is not None][axis]
    if indices[position] != slice(None):
        raise _Inexact
    return ChannelAxis(sum(not isinstance(x, int) for x in indices[:position]), segments)


def _dtype_only(flow: Flow, node: fx.Node) -> None:
    """`x.new_empty(size)` reads nothing of `x` but its dtype and device."""


_RULES: dict[str, Callable[[Flow, fx.Node], ChannelAxis | None]] = {
    op: rule
    for ops, rule in [
        (LAYERS, _layer),
        (PER_CHANNEL, _per_channel),
        (POINTWISE | EXPANDS, _pointwise),
        ({*POOLS, "interpolate", "pad"}, _spatial),
        (names("mean sum amax amin max min var std logsumexp softmax log_softmax"), _other_axes),
        (RESHAPES, _reshape),
        (PERMUTATIONS, _permute),
        (CONCATENATIONS, _concatenate),
        ({"getitem"}, _index),
        (names("new_empty new_zeros new_ones new_full new_tensor"), _dtype_only),
    ]
    for op in ops
}
