"""Compare a run of a widened model with a run of the original."""

from collections.abc import Mapping

import torch
from torch import Tensor, fx

from hatchrun.models.trace import LAYERS, Trace, describe, is_unused
from hatchrun.widening.coupling import ChannelAxis
from hatchrun.widening.resize import Growth
from hatchrun.widening.rules import EXPANDS, RESHAPES, shape


def structure_mismatch(
    before: Trace, after: Trace, channel_axes: Mapping[str, ChannelAxis], growth: Growth
) -> str | None:
    """What differs in the operations, their constants or their shapes, beyond the widening.

    This finds hard-coded widths, as in `x.view(-1, 400)`, and code that reads a width, as in `x /
    x.size(1)`, whatever the input and the weights happen to be.
    """
    ran = list(after.graph.nodes)
    for position, old in enumerate(before.graph.nodes):
        if old.op == "get_attr" or is_unused(old):
            continue
        if position >= len(ran):
            return f"{describe(old)} fails at the new width ({after.error})"
        new = ran[position]
        expected = shape(old)
        if old.name in channel_axes:
            axis, segments = channel_axes[old.name]
            size = len(growth.along(segments).origin)
            expected = (*expected[:axis], size, *expected[axis + 1 :])
        if _call(old) != _call(new) or shape(new) != expected:
            return f"{describe(old)} depends on the width"
    return None


def value_mismatch(
    before: Trace,
    after: Trace,
    channel_axes: Mapping[str, ChannelAxis],
    growth: Growth,
    tolerance: float,
) -> str | None:
    """A message that says where the two runs' values first differ, or None if they agree.

    Every layer's input is compared as well as the output, each at its own scale. A later layer with
    zero or tiny weights therefore cannot hide a difference.
    """
    for (node, old), (_, new) in zip(before.values, after.values, strict=True):
        if node.name in channel_axes:
            axis, segments = channel_axes[node.name]
            old = old.index_select(axis, growth.along(segments).origin.to(old.device))
        if not _close(old, new, tolerance):
            return f"the values change at or before {describe(node)}"
    return None


def _call(node: fx.Node) -> str:
    op = node.meta["op"]
    sized = op in RESHAPES | EXPANDS | LAYERS  # a depthwise layer's `groups` is a size too
    return repr((op, node.all_input_nodes) if sized else (op, node.args, node.kwargs))


def _close(old: Tensor, new: Tensor, tolerance: float) -> bool:
    if not old.is_floating_point() or old.numel() == 0:
        return torch.equal(old, new)
    scale = float(old.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(old, new, rtol=0, atol=tolerance * scale, equal_nan=True)
