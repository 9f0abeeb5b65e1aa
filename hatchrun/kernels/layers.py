"""Layers that use the faster convolutions where they help, and PyTorch's elsewhere."""

import torch
from torch import Tensor, nn

from hatchrun.kernels import pooled_conv, winograd
from hatchrun.utils.machine import has_amx, has_avx2, has_bf16

# Winograd's method is faster only from MIN_CHANNELS channels (in some cases DEEP_CHANNELS: see
# `_tile`), and from MIN_TILES tiles in a batch.
MIN_CHANNELS, DEEP_CHANNELS, MIN_TILES = 32, 128, 32


def products_pay(device: torch.device, bf16: bool) -> bool:
    """Whether these layers help on this device. With AMX, PyTorch's bfloat16 is fast already."""
    return device.type == "cpu" and ((has_bf16(device) and not has_amx()) if bf16 else has_avx2())


def use_products(model: nn.Module, pooled: set[nn.Module]) -> None:
    """Switch the model's layers to the faster classes. Parameters and their names do not change.

    `pooled` holds the convolutions to fuse with their max-pool: a subset of `pooled_convolutions`.
    """
    for module in model.modules():
        if module in pooled:
            module.__class__ = _PooledConv2d
        elif type(module) is nn.Sequential and pooled:
            module.__class__ = PoolingSequential
        elif type(module) is nn.Conv2d and _suits_winograd(module):
            module.__class__ = FastConv2d
        elif _halves(module):
            module.__class__ = _HalvingPool


def pooled_convolutions(model: nn.Module, bf16: bool) -> set[nn.Module]:
    """The convolutions that are faster when fused with the max-pool that follows them."""
    sequences = [list(module) for module in model.modules() if type(module) is nn.Sequential]
    return {
        layer
        for each in sequences
        for i, layer in enumerate(each)
        if type(layer) is nn.Conv2d and _is_narrow(layer, bf16) and _pool_after(each[i:])
    }


def _is_narrow(conv: nn.Conv2d, bf16: bool) -> bool:
    """Whether a convolution has too few channels to fill the SIMD vectors in PyTorch's kernel."""
    outputs, inputs = conv.weight.shape[:2]
    narrow = inputs * outputs < 256 if bf16 else inputs < 32 and conv.kernel_size == (5, 5)
    narrow = outputs < 16 if inputs <= 3 else narrow
    shaped = conv.kernel_size in ((3, 3), (5, 5)) and len(set(conv.padding)) == 1
    return narrow and shaped and _is_plain(conv)


class FastConv2d(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.ndim == 4 and input.is_cpu and _suits_winograd(self):
            input = _as_autocast(input)
            if tile := _tile(input, min(weight.shape[:2])):
                return winograd.convolve(input, weight, bias, tile)
        return super()._conv_forward(input, weight, bias)


def _tile(x: Tensor, channels: int) -> int | None:
    """The side of Winograd's tiles, or None where a direct convolution is faster."""
    pixels, tile = x.shape[2] * x.shape[3], 4 if min(x.shape[2:]) > 2 else 2
    if x.dtype == torch.bfloat16:
        # Larger tiles would lose too much precision. Products are cheap in bfloat16, while the
        # transforms cost in proportion to the pixels, so only small feature maps with many channels
        # gain.
        if channels < max(DEEP_CHANNELS, 4 * pixels):
            return None
        tile = 2
    elif channels < DEEP_CHANNELS and has_bf16(x.device) and not torch.is_grad_enabled():
        return None  # AVX-512's direct forward pass is too fast to beat with few channels
    return tile if pixels >= 4 and len(x) * winograd.tile_count(x, tile) >= MIN_TILES else None


class _PooledConv2d(nn.Conv2d):
    def forward(self, x: Tensor, pool: bool = False) -> Tensor:
        if not pool:
            return super().forward(x)
        x, padding = _as_autocast(x), int(self.padding[0])
        # Without Winograd's method, the fused form takes 44 % more multiplications. It is then
        # faster only where those are cheap.
        cheap = x.dtype == torch.bfloat16 or self.weight.shape[1] <= 3
        if x.is_cpu and (cheap or pooled_conv.is_one_tile(x, self.weight, padding)):
            return pooled_conv.convolve_and_pool(x, self.weight, self.bias, padding)
        x = x.contiguous(memory_format=_memory_format(self))
        return nn.functional.max_pool2d(super().forward(x), 2)


class _HalvingPool(nn.MaxPool2d):
    """A 2×2 max-pool that is faster without gradients.

    PyTorch's always finds where each maximum lies, which only the backward pass needs.
    """

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or x.shape[-2] % 2 or x.shape[-1] % 2:
            return super().forward(x)
        rows = torch.maximum(x[..., ::2, :], x[..., 1::2, :])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])


class PoolingSequential(nn.Sequential):
    """Fuses each narrow convolution with its max-pool.

    The pairs are found on each call, so a slice of this module is still correct.
    """

    def forward(self, x: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            place, layer = _pool_after(layers), layers.pop(0)
            if not (place and isinstance(layer, _PooledConv2d) and x.ndim == 4):
                x = layer(x)
                continue
            del layers[place - 1]
            x = layer(x, pool=True)
            # The result has the batch as its innermost axis. That layout suits only ReLU and
            # another fused convolution.
            following = next((each for each in layers if type(each) is not nn.ReLU), None)
            if not isinstance(following, _PooledConv2d):
                x = x.contiguous(memory_format=_memory_format(following))
        return x


def _pool_after(layers: list[nn.Module]) -> int | None:
    """The index of the 2×2 max-pool that follows the first layer, if there is one."""
    place = 2 if [type(x) for x in layers[1:2]] == [nn.ReLU] else 1  # pooling commutes with ReLU
    if place >= len(layers) or not _halves(layers[place]) or layers[place].ceil_mode:
        return None
    # Forward hooks on the convolution would get its output already pooled, so every such hook must
    # declare that it commutes with pooling.
    allowed = all(hasattr(x, "commutes_with_pooling") for x in layers[0]._forward_hooks.values())
    unhooked = allowed and not any(map(is_hooked, layers[1 : place + 1]))
    return place if unhooked else None


def _halves(pool: nn.Module) -> bool:
    """Whether the module is a plain 2×2 max-pool."""
    return (
        type(pool) in (nn.MaxPool2d, _HalvingPool)
        and all(size in (2, (2, 2)) for size in (pool.kernel_size, pool.stride))
        and (pool.padding, pool.dilation, pool.return_indices) == (0, 1, False)
    )


def _memory_format(layer: nn.Module | None) -> torch.memory_format:
    """The memory format that a layer would convert its input to."""
    last = isinstance(layer, nn.Conv2d) and not layer.weight.is_contiguous()
    return torch.channels_last if last else torch.contiguous_format


def _suits_winograd(conv: nn.Conv2d) -> bool:
    shaped = (conv.kernel_size, conv.padding) == ((3, 3), (1, 1)) and _is_plain(conv)
    return shaped and min(conv.weight.shape[:2]) >= MIN_CHANNELS


def _is_plain(conv: nn.Conv2d) -> bool:
    return (
        (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _as_autocast(x: Tensor) -> Tensor:
    return x.bfloat16() if torch.is_autocast_enabled(x.device.type) else x
