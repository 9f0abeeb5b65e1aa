"""A narrow convolution and the 2×2 max-pool after it, as one matrix product.

A few channels cannot fill a vector, so here the batch is the innermost axis. A patch one pixel
larger than the kernel holds all four windows of a pool, and the kernel is placed in each corner.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def convolve_and_pool(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """`max_pool2d(conv2d(x, weight, bias, padding=padding), 2)` in the type of `x`."""
    side = weight.shape[-1] + 1
    x = x.permute(1, 2, 3, 0)
    patches = _Patches.apply(pad(x, (0, 0, *[padding] * 4)) if padding else x.contiguous(), side)
    # `unfold` gives the corners in reverse. Comparing columns first breaks ties like max_pool2d.
    corners = pad(weight, [1] * 4).unfold(2, side, 1).unfold(3, side, 1).permute(3, 2, 0, 1, 4, 5)
    y = corners.reshape(4 * len(weight), -1).to(x.dtype) @ patches.flatten(3).flatten(0, 2)
    y = _Larger.apply(_Larger.apply(y))
    y = y if bias is None else y + bias.to(y.dtype)[:, None]
    return y.view(-1, *patches.shape[3:]).permute(3, 0, 1, 2)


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
                part = grad[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2]
                blocks[..., i : i + rows, j : j + columns, :].add_(part)
        return total, None


class _Larger(torch.autograd.Function):
    """The larger of a matrix's upper and lower half. The lower takes a tie's gradient."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        upper, lower = y.chunk(2)
        ctx.save_for_backward(upper - lower)
        return torch.maximum(upper, lower)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        both = grad.new_empty(2, *grad.shape)
        torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0, grad_input=both[0])
        torch.sub(grad, both[0], out=both[1])
        return both.flatten(0, 1)
