"""A narrow convolution and the 2×2 max-pool after it, as one matrix product.

A few channels cannot fill a SIMD vector, so here the batch is the innermost axis. An input patch
one pixel larger than the kernel covers all four convolution windows that one pooled output needs.
Placing the kernel in each corner of that patch gives all four in one product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hatchrun.kernels import winograd

MAX_TILE = 6  # larger Winograd tiles would lose too much precision


def convolve_and_pool(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """`max_pool2d(conv2d(x, weight, bias, padding=padding), 2)` in the type of `x`."""
    side, product = weight.shape[-1] + 1, _winograd if is_one_tile(x, weight, padding) else _direct
    x = x.permute(1, 2, 3, 0)
    x = pad(x, (0, 0, *[padding] * 4)) if padding else x.contiguous()
    # `unfold` gives the corners in reverse. Comparing columns first breaks ties like max_pool2d.
    corners = pad(weight, [1] * 4).unfold(2, side, 1).unfold(3, side, 1).permute(3, 2, 0, 1, 4, 5)
    y = _Larger.apply(_Larger.apply(product(x, corners.flatten(0, 2).to(x.dtype))))
    y = y if bias is None else y + bias.to(y.dtype).view(-1, 1, 1, 1)
    return y.permute(3, 0, 1, 2)


def is_one_tile(x: Tensor, weight: Tensor, padding: int) -> bool:
    """Whether the feature map fits in one Winograd tile, and has enough channels to benefit."""
    side = x.shape[2] + 2 * padding
    small = x.shape[2] == x.shape[3] and side % 2 == 0 and side <= 2 * MAX_TILE + 4
    return small and weight.shape[-1] == 5 and x.shape[1] > 3 and x.dtype != torch.bfloat16


def _direct(x: Tensor, corners: Tensor) -> Tensor:
    patches = _Patches.apply(x, corners.shape[-1])
    y = corners.flatten(1) @ patches.flatten(3).flatten(0, 2)
    return y.view(-1, *patches.shape[3:])


def _winograd(x: Tensor, corners: Tensor) -> Tensor:
    """The product by Winograd's method.

    Treating each 2×2 block of pixels as four channels turns the 6×6 kernel at stride 2 into a 3×3
    kernel at stride 1.
    """
    channels, side, count = len(x), x.shape[1] // 2, x.shape[3]
    to_points, kernel_to_points, from_points = winograd.transforms(side - 2, x.dtype)
    blocks = x.view(channels, side, 2, side, 2, count).permute(1, 3, 2, 4, 0, 5).contiguous()
    taps = corners.reshape(-1, channels, 3, 2, 3, 2).permute(2, 4, 0, 3, 5, 1).reshape(9, -1)
    kernel = (kernel_to_points @ taps).view(side**2, -1, 4 * channels)
    points = kernel @ winograd.along_both_axes(to_points, blocks).view(side**2, -1, count)
    y = winograd.along_both_axes(from_points.T, points)
    return y.view(side - 2, side - 2, -1, count).permute(2, 0, 1, 3)


class _Patches(torch.autograd.Function):
    """[C, H, W, N] to [C, side, side, rows, columns, N], at every second pixel. `side` is even."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, side: int) -> Tensor:
        ctx.shape = x.shape
        return x.unfold(1, side, 2).unfold(2, side, 2).permute(0, 4, 5, 1, 2, 3).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _, side, _, rows, columns, _ = grad.shape
        total = grad.new_zeros(ctx.shape)
        blocks = total.unfold(1, 2, 2).unfold(2, 2, 2).permute(0, 4, 5, 1, 2, 3)
        for i in range(side // 2):
            for j in range(side // 2):
                block_grad = grad[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2]
                blocks[..., i : i + rows, j : j + columns, :].add_(block_grad)
        return total, None


class _Larger(torch.autograd.Function):
    """The elementwise maximum of the first axis's two halves.

    In a tie, the second half gets the gradient.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        upper, lower = y.chunk(2)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(upper - lower)
            ctx.layout = y.shape, y.stride()
        return torch.maximum(upper, lower)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (difference,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # the gradient is to be differentiated too
            upper = grad * (difference > 0)
            return torch.cat([upper, grad - upper])
        if grad.stride() != difference.stride():  # mixed layouts are many times slower
            grad = torch.empty_like(difference).copy_(grad)
        both = grad.new_empty_strided(*ctx.layout)
        upper, lower = both.chunk(2)
        torch.ops.aten.threshold_backward(grad, difference, 0, grad_input=upper)
        torch.sub(grad, upper, out=lower)
        return both
