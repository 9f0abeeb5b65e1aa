"""From pixels to a network's input values, the same in training and in prediction."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate


@dataclass(frozen=True)
class Scaling:
    """Standardises each channel of images whose values lie between 0 and 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Resize to this, if the images were decoded larger for another architecture.
    size: int | None = None

    def __call__(self, images: Tensor) -> Tensor:
        mean, std = self.tensors(images.device)
        return (self.resized(images) - mean) / std

    def resized(self, images: Tensor) -> Tensor:
        if self.size is None:
            return images
        return interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)

    def tensors(self, device: torch.device) -> tuple[Tensor, ...]:
        return torch.tensor([self.mean, self.std], device=device).view(2, -1, 1, 1).unbind()


def unit_range(pixels: Tensor) -> Tensor:
    """uint8 [N, H, W, C] as float [N, C, H, W] between 0 and 1. Colour stays channels_last."""
    # After `permute`, one channel would count as contiguous and yet break `x.view(n, -1)`.
    if pixels.shape[3] == 1:
        return pixels.squeeze(3).unsqueeze(1) / 255
    return pixels.permute(0, 3, 1, 2) / 255
