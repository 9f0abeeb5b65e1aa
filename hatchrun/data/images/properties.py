"""Plain measures of a picture, which change with the camera, its focus and the light."""

import torch
from torch import Tensor

NAMES = "brightness", "contrast", "detail", "sharpness", "saturation", "redness", "blueness"


def properties(x: Tensor) -> Tensor:
    """[N, NAMES] of images [N, C, H, W]. Other inputs have none, and grey ones no colours."""
    if x.ndim != 4 or x.shape[1] > 4 or min(x.shape[2:]) < 3:
        return torch.zeros(len(x), 0)
    x = x.float()
    grey = x[:, 0] if x.shape[1] < 3 else (x[:, 0] + x[:, 1] + x[:, 2]) / 3
    brightness = grey.mean((1, 2))
    contrast = (grey - brightness[:, None, None]).abs().mean((1, 2))
    steps = [(axis, grey.diff(dim=axis)) for axis in (1, 2)]
    edges = torch.stack([each.abs().mean((1, 2)) for _, each in steps]).mean(0)
    bends = torch.stack([each.diff(dim=axis).abs().mean((1, 2)) for axis, each in steps]).mean(0)
    found = [brightness, contrast, edges, bends / (edges + 1e-12)]
    if x.shape[1] >= 3:
        red, blue = x[:, 0] - grey, x[:, 2] - grey
        found += [(red.abs() + blue.abs()).mean((1, 2)), red.mean((1, 2)), blue.mean((1, 2))]
    return torch.stack(found, 1)
