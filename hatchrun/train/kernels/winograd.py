"""3×3 convolutions in 16 multiplications for every 2×2 outputs, where the direct way takes 36.

This is Winograd's F(2×2, 3×3), as in Lavin and Gray 2016. Each of its transforms is one matrix
product over a whole feature map, which is cheap for the small, deep maps at a network's end.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

INPUT = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
KERNEL = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
OUTPUT = [[1, 0], [1, 1], [1, -1], [0, -1]]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)` in `x`'s dtype and `weight`'s memory format."""
    count, channels, height, width = x.shape
    to_tiles, to_points, from_tiles = _transforms(height, width, x.dtype, x.device)
    taps = weight.permute(2, 3, 0, 1).to(x.dtype, memory_format=torch.contiguous_format)
    points = to_points @ taps.reshape(9, -1)
    tiles = to_tiles @ x.permute(2, 3, 0, 1).reshape(height * width, -1)
    products = _Mix.apply(tiles.view(16, -1, channels), points.view(16, -1, channels))
    y = (from_tiles @ products.view(len(tiles), -1)).view(height, width, count, -1)
    y = y if bias is None else y + bias.to(y.dtype)
    memory_format = torch.contiguous_format if weight.is_contiguous() else torch.channels_last
    return y.permute(2, 3, 0, 1).contiguous(memory_format=memory_format)


class _Mix(torch.autograd.Function):
    """`a @ b.mT`. Autograd's own gradient for `b` comes out transposed, and costs a copy."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a @ b.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return grad @ b, grad.mT @ a


@cache
def _transforms(height: int, width: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """From pixels to (16 points, tiles); from 9 taps to 16 points; and from the first back."""

    def both_axes(block: list[list[int]], padding: int) -> Tensor:
        axes = (_along(size, torch.tensor(block).float(), padding) for size in (height, width))
        return torch.einsum("ath,buw->abtuhw", *axes).reshape(-1, height * width)

    kernel = torch.tensor(KERNEL)
    matrices = both_axes(INPUT, 1), torch.kron(kernel, kernel), both_axes(OUTPUT, 0).T
    return [matrix.contiguous().to(device, dtype) for matrix in matrices]


def _along(size: int, block: Tensor, padding: int) -> Tensor:
    """[4, tiles, size]: the block at every second pixel, cut off where it overhangs the map."""
    tiles = (size + 1) // 2
    placed = block.new_zeros(4, tiles, 2 * tiles + 2)
    for tile in range(tiles):
        placed[:, tile, 2 * tile : 2 * tile + block.shape[1]] = block
    return placed[..., padding : padding + size]
