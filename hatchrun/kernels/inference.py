"""A network in the form that predicts fastest on a CPU, with the same weights."""

from collections import Counter
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from hatchrun.kernels.layers import (
    FastConv2d,
    is_hooked,
    pooled_convolutions,
    products_pay,
    use_products,
)
from hatchrun.models.reinit import view_of
from hatchrun.models.trace import VALUE_READS, record
from hatchrun.utils.machine import has_bf16


def for_inference(model: nn.Module, example: Tensor, bf16: bool = False) -> nn.Module:
    """A view in eval mode, with BatchNorm folded into convolutions and the faster kernels in use.

    No weights are copied. `example` is an input on the model's device.
    """
    if not products_pay(example.device, bf16):
        return model
    view = view_of(model).eval()
    for conv, norm in _foldable(view, example):
        conv.__class__, norm.__class__ = _FoldingConv2d, _FoldedNorm
        vars(conv)["norm"] = norm  # bypass registration: the norm is already a submodule elsewhere
    # Without bfloat16 support the products go to MKL, and then fused convolution and pooling is
    # slower than PyTorch's on more than one thread.
    use_products(view, pooled_convolutions(view, bf16) if has_bf16(example.device) else set())
    return view


def _foldable(model: nn.Module, example: Tensor) -> list[tuple[nn.Module, nn.Module]]:
    """Each convolution whose output only a BatchNorm reads, with that BatchNorm."""
    if not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return []
    trace = record(model, (example[:1],))
    if trace.error or any(node.meta["op"] in VALUE_READS for node in trace.graph.nodes):
        return []  # another input may take a different path through the model
    counts, pairs = Counter(call.name for call in trace.calls), []
    for first, second in pairwise(trace.calls):
        conv, norm = model.get_submodule(first.name), model.get_submodule(second.name)
        if (
            (type(conv), type(norm)) == (nn.Conv2d, nn.BatchNorm2d)
            and counts[first.name] == counts[second.name] == 1
            and first.output
            and list(first.output.users) == [second.output]
            and norm.running_var is not None
            and not (conv._forward_hooks or is_hooked(norm))
        ):
            pairs.append((conv, norm))
    return pairs


class _FoldingConv2d(FastConv2d):
    norm: Any  # a BatchNorm2d

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        weight, bias = nn.utils.fuse_conv_bn_weights(
            self.weight,
            self.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        return self._conv_forward(x, weight, bias)


class _FoldedNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return x
