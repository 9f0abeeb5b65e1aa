"""Whatever users hand to `predict`, as batches of tensors."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hatchrun.data import Geometry, find_images, read_image
from hatchrun.errors import HatchrunError


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.array(values)
        # A table that mixes numbers and flags comes as objects.
        return torch.from_numpy(array.astype(float) if array.dtype == object else array)
    except (TypeError, ValueError) as error:
        raise HatchrunError(f"{name} must be a tensor or an array of numbers: {error}") from error


def check_finite(values: Tensor, name: str) -> None:
    # The extremes are NaN if any value is, and cost no memory to find.
    if (
        values.is_floating_point()
        and values.numel()
        and not torch.stack(values.aminmax()).isfinite().all()
    ):
        raise HatchrunError(f"There are NaN or infinite values in {name}. Remove or fill them.")


def batches(x: Any, size: int, geometry: Geometry | None) -> Iterator[Tensor]:
    if isinstance(x, str | os.PathLike):
        x = [x]
    if isinstance(x, Dataset | DataLoader):
        for batch in x if isinstance(x, DataLoader) else DataLoader(x, size):
            yield as_tensor(batch[0] if isinstance(batch, Sequence) else batch, "Each input")
    elif isinstance(x, Sequence) and x and isinstance(x[0], str | os.PathLike):
        if geometry is None:
            raise HatchrunError("This ensemble was trained on tensors, so it takes tensors.")
        files = list(find_images(x))
        for start in range(0, len(files), size):
            images = [read_image(file, geometry) for file in files[start : start + size]]
            yield torch.from_numpy(np.stack(images))
    elif hasattr(x, "shape") and len(x.shape):  # a slice at a time, since it may be mapped
        for start in range(0, len(x), size):
            yield as_tensor(x[start : start + size], "x")
    else:
        yield from filter(len, torch.atleast_1d(as_tensor(x, "x")).split(size))
