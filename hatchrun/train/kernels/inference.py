"""A network in the form that predicts fastest on a CPU, with the same weights."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from hatchrun.models.reinit import view_of
from hatchrun.models.trace import VALUE_READS, record
from hatchrun.train.kernels.layers import FastConv2d, is_hooked, products_pay, use_products

Form = Callable[[nn.Module, Tensor], nn.Module]  # what to run in place of a model, on this input


def for_inference(model: nn.Module, example: Tensor, bf16: bool = False) -> nn.Module:
    """A view in eval mode with BatchNorm folded in and the kernels of training. It copies nothing.

    `example` is an input on the model's device.
    """
    if not products_pay(example.device, bf16):
        return model
    view = view_of(model).eval()
    for conv, norm in _foldable(view, example):
        conv.__class__, norm.__class__ = _FoldingConv2d, _FoldedNorm
        vars(conv)["norm"] = norm  # not as a submodule, since it has its place already
    use_products(view, bf16)
    return view


def as_it_is(model: nn.Module, x: Tensor) -> nn.Module:
    return model


class InferenceViews:
    """Makes each model's view once. A few inputs are done sooner without."""

    def __init__(self, batch_size: int) -> None:
        self.min_inputs = batch_size // 4
        self._views: dict[nn.Module, nn.Module] = {}

    def __call__(self, model: nn.Module, x: Tensor) -> nn.Module:
        if model not in self._views and len(x) >= self.min_inputs:
            self._views[model] = for_inference(model, x)
        return self._views.get(model, model)


def _foldable(model: nn.Module, example: Tensor) -> list[tuple[nn.Module, nn.Module]]:
    """Each convolution whose output only a BatchNorm reads, with that BatchNorm."""
    if not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return []
    trace = record(model, (example[:1],))
    if trace.error or any(node.meta["op"] in VALUE_READS for node in trace.graph.nodes):
        return []  # another input may take another way through it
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
