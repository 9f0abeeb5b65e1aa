"""3×3 convolutions by Winograd's F(2×2, 3×3) and F(4×4, 3×3), as in Lavin and Gray 2016.

A feature map is cut into tiles. A tile of m×m outputs takes (m + 2)² multiplications for each pair
of channels, where a direct convolution takes 9m². A whole 2×2 feature map takes only nine. The
transforms are matrix products too. A few images at a time go through all the steps, so that their
tiles stay in the cache.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.grad import conv2d_input, conv2d_weight

from hatchrun.kernels.matmul import uses_onednn

# Where the polynomials are evaluated. These points give small rounding errors.
POINTS = [0, 1, -1, 0.5, -2, -0.5, 2]
# Tiles for each thread in one group of images; with many channels `_groups` takes more, since each
# group has to read the whole kernel.
TILES_AT_ONCE = 128


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, tile: int) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)` in `x`'s dtype and `weight`'s memory format."""
    y = _Convolution.apply(x, weight, bias, tile)
    return y.contiguous() if weight.is_contiguous() else y


def tile_count(x: Tensor, tile: int) -> int:
    """The number of tiles in one image."""
    return math.ceil(x.shape[2] / tile) * math.ceil(x.shape[3] / tile)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tile: int) -> Tensor:
        to_points, kernel_to_points, from_points = _transforms_for(x, tile)
        taps = weight.permute(2, 3, 0, 1).to(x.dtype, memory_format=torch.contiguous_format)
        kernel = (kernel_to_points @ taps.reshape(9, -1)).view(-1, *weight.shape[:2])
        y = _empty_like(x, len(weight))
        for images in _groups(x, tile):
            points = _transform(x[images], to_points, tile) @ kernel.mT
            if bias is not None:  # the point (1, 1) is added to each of a tile's outputs
                points[len(to_points) + 1] += bias
            _transform_back(points, from_points, y[images])
        ctx.save_for_backward(x, weight, kernel)
        ctx.tile = tile
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The input's gradient is the same convolution, of the mirrored output gradient."""
        (x, weight, kernel), tile = ctx.saved_tensors, ctx.tile
        grad_bias = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled():  # the gradients are to be differentiated too
            grad_x = conv2d_input(x.shape, weight.to(x.dtype), grad, padding=1)
            return grad_x, conv2d_weight(x, weight.shape, grad, padding=1), grad_bias, None
        to_points, kernel_to_points, from_points = _transforms_for(x, tile)
        to_points, from_points = to_points.flip(1), from_points.flip(1)
        grad_x, grad_kernel = _empty_like(x, x.shape[1]), torch.empty_like(kernel)
        for images in _groups(x, tile):
            points = _transform(grad[images], to_points, tile)
            _transform_back(points @ kernel, from_points, grad_x[images])
            inputs = _transform(x[images], from_points, tile)
            grad_kernel.baddbmm_(points.mT, inputs, beta=min(images.start, 1))
        taps = (kernel_to_points.T @ grad_kernel.flatten(1)).view(3, 3, *kernel.shape[1:])
        return grad_x, torch.empty_like(weight).copy_(taps.permute(2, 3, 0, 1)), grad_bias, None


def _empty_like(x: Tensor, channels: int) -> Tensor:
    shape = len(x), channels, *x.shape[2:]
    return torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)


def _groups(x: Tensor, tile: int) -> Iterator[slice]:
    tiles = max(TILES_AT_ONCE * torch.get_num_threads(), 4 * x.shape[1] // x.itemsize)
    size = max(1, tiles // tile_count(x, tile))
    return (slice(start, start + size) for start in range(0, len(x), size))


def _transform(x: Tensor, matrix: Tensor, tile: int) -> Tensor:
    """Cut `x` into tiles and transform each, giving [points, tiles, C].

    A matrix that is wider than a tile also reads the pixels around the tile.
    """
    _, channels, height, width = x.shape
    if matrix.shape[1] > tile == height == width:  # the pixels around it are all zero padding
        matrix = matrix[:, 1:-1]
    side, x = matrix.shape[1], x.permute(0, 2, 3, 1)
    margin = (side - tile) // 2
    edges = margin, margin + -width % tile, margin, margin + -height % tile
    x = pad(x, (0, 0, *edges)) if any(edges) else x
    tiles = x.unfold(1, side, tile).unfold(2, side, tile).permute(4, 5, 0, 1, 2, 3)
    return along_both_axes(matrix, tiles.contiguous()).view(len(matrix) ** 2, -1, channels)


def _transform_back(points: Tensor, matrix: Tensor, out: Tensor) -> None:
    (count, channels, height, width), tile = out.shape, matrix.shape[1]
    shape = tile, tile, count, math.ceil(height / tile), math.ceil(width / tile), channels
    pixels = along_both_axes(matrix.T, points).view(shape).permute(2, 5, 3, 0, 4, 1)
    if height % tile or width % tile:
        out.copy_(pixels.flatten(4, 5).flatten(2, 3)[..., :height, :width])
    else:
        out.view(pixels.shape).copy_(pixels)


def along_both_axes(matrix: Tensor, tiles: Tensor) -> Tensor:
    """`matrix @ tile @ matrix.T` for each tile. A tile's two axes come first."""
    points, side = matrix.shape
    if uses_onednn(tiles.dtype):  # oneDNN is slow on the smaller products below
        return torch.kron(matrix.contiguous(), matrix.contiguous()) @ tiles.view(side**2, -1)
    rows = (matrix @ tiles.view(side, -1)).view(points, side, -1)
    return matrix.expand(points, -1, -1) @ rows


def _transforms_for(x: Tensor, tile: int) -> list[Tensor]:
    whole = x.shape[2] == x.shape[3] == tile == 2
    return _whole_map_transforms(x.dtype) if whole else transforms(tile, x.dtype)


@cache
def transforms(tile: int, dtype: torch.dtype) -> list[Tensor]:
    """The Toom-Cook matrices that transform the input, the kernel and the output, in that order.

    Each is [points, pixels]. The kernel's applies to both axes at once, and the others to one axis.
    """
    inverse = _powers(tile + 2, tile + 2).inverse().T.contiguous()
    # Scaled so that bfloat16 holds the matrices of F(2×2, 3×3) exactly.
    scale = inverse.abs().amax(1, keepdim=True)
    kernel = _powers(tile + 2, 3) * scale
    matrices = inverse / scale, torch.kron(kernel, kernel), _powers(tile + 2, tile)
    return [x.to(dtype) for x in matrices]


@cache
def _whole_map_transforms(dtype: torch.dtype) -> list[Tensor]:
    """`transforms` for a 2×2 feature map with zero padding.

    The input and the kernel swap roles, which saves one evaluation point.
    """
    kernel = _powers(3, 3).inverse().T.flip(1).contiguous()
    return [x.to(dtype) for x in (_powers(3, 2).flip(1), torch.kron(kernel, kernel), _powers(3, 2))]


def _powers(points: int, count: int) -> Tensor:
    """The [points, count] matrix that evaluates a polynomial with `count` coefficients.

    Its rows are for the first `points - 1` of `POINTS`, and then for infinity.
    """
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)
    return torch.cat([torch.vander(finite, count, True), torch.eye(count)[-1:]])
