"""The copy of a network that is trained: the same function, in the form that is fastest."""

import logging
from typing import TypeGuard

import torch
from torch import Tensor, nn

from hatchrun.models.inspection import CONVOLUTIONS
from hatchrun.models.reinit import clone
from hatchrun.train.job import Execution
from hatchrun.train.kernels import pooled_conv, winograd
from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import pad

log = logging.getLogger(__name__)


def optimised(model: nn.Module, example: Tensor, execution: Execution) -> nn.Module:
    """A copy with the same parameter names, which `unpad` brings back to the true widths."""
    if not execution.products:
        return _padded(model, example, execution, set())
    sequences = [list(module) for module in model.modules() if type(module) is nn.Sequential]
    pooled = {each[i] for each in sequences for i in range(len(each)) if _pool_after(each[i:])}
    model = _padded(model, example, execution, pooled)
    for module in model.modules():
        if type(module) is nn.Sequential and pooled:
            module.__class__ = PoolingSequential
        elif _is_deep_3x3(module):
            module.__class__ = WinogradConv2d
    return model


def _padded(
    model: nn.Module, example: Tensor, execution: Execution, skipped: set[nn.Module]
) -> nn.Module:
    """A copy whose convolutions fill the hardware's vectors, where that is worth the extra work."""
    multiple = execution.pad_to

    def gains(width: int) -> bool:
        missing = -width % multiple
        return missing > 0 if execution.pad_all else 0 < missing <= multiple / 2 and width < 32

    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, CONVOLUTIONS) and gains(module.out_channels) and module not in skipped
    ]
    try:
        return pad(model, example, multiple, layers) if layers else clone(model)
    except HatchrunError as error:
        log.debug(f"Training without padding: {error}")
        return clone(model)


class WinogradConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        # The transforms cost in proportion to the pixels, and the saving to the channels.
        if x.ndim != 4 or 4 * x.shape[2] * x.shape[3] > min(self.weight.shape[:2]):
            return super().forward(x)
        return winograd.convolve(_as_autocast(x), self.weight, self.bias)


class PoolingSequential(nn.Sequential):
    """Runs each narrow convolution together with its pool. A slice of it stays right."""

    def forward(self, x: Tensor) -> Tensor:
        layers, batch_last = list(self), False
        while layers:
            place, layer = _pool_after(layers), layers.pop(0)
            if place and x.ndim == 4:
                del layers[place - 1]
                assert isinstance(layer, nn.Conv2d)
                values = _as_autocast(x), layer.weight, layer.bias, int(layer.padding[0])
                x, batch_last = pooled_conv.convolve_and_pool(*values), True
                continue
            if batch_last and type(layer) is not nn.ReLU:
                x, batch_last = x.contiguous(), False
            x = layer(x)
        return x.contiguous() if batch_last else x


def _pool_after(layers: list[nn.Module]) -> int | None:
    """The index of the 2×2 max-pool, if these start with a narrow convolution and its pool."""
    conv = layers[0]
    if not _is_plain(conv) or conv.kernel_size not in ((3, 3), (5, 5)):
        return None
    outputs, inputs = conv.weight.shape[:2]
    if not (outputs < 16 or (3 < inputs < 16 and outputs < 32)) or len(set(conv.padding)) > 1:
        return None
    place = 2 if [type(x) for x in layers[1:2]] == [nn.ReLU] else 1  # pooling commutes with ReLU
    if place >= len(layers) or type(pool := layers[place]) is not nn.MaxPool2d:
        return None
    halves = all(size in (2, (2, 2)) for size in (pool.kernel_size, pool.stride))
    plain = (pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices) == (0, 1, 0, 0)
    return place if halves and plain and not any(map(_is_hooked, layers[: place + 1])) else None


def _is_deep_3x3(module: nn.Module) -> bool:
    return (
        _is_plain(module)
        and (module.kernel_size, module.padding) == ((3, 3), (1, 1))
        and min(module.weight.shape[:2]) >= 128
    )


def _is_plain(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(module) is nn.Conv2d
        and (module.stride, module.dilation, module.groups) == ((1, 1), (1, 1), 1)
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _as_autocast(x: Tensor) -> Tensor:
    return x.bfloat16() if torch.is_autocast_enabled(x.device.type) else x
