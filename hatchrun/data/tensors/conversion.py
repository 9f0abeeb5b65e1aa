"""Arrays, DataFrames and PIL images as checked tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

type Label = bool | int | float | str  # a class, as the user gave it


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to_dense()
    try:
        if isinstance(values, Sequence) and values and isinstance(values[0], Tensor | Image.Image):
            return torch.stack([as_tensor(each, name) for each in values])
        if isinstance(values, Image.Image):
            return _from_pillow(values)
        # SciPy's sparse arrays have `toarray`.
        array = np.array(values.toarray() if hasattr(values, "toarray") else values)
        # A table that mixes numbers and flags comes as objects.
        return torch.from_numpy(array.astype(float) if array.dtype == object else array)
    except (TypeError, ValueError, RuntimeError) as error:
        hint = str(error)
        if hasattr(values, "select_dtypes"):  # a DataFrame
            others = [*map(str, values.select_dtypes(exclude=["number", "bool"]))]
            hint = f"encode or drop {abbreviate(others)}." if others else "fill the missing values."
        raise HatchrunError(f"{name} must be numbers, in one shape: {hint}") from error


def _from_pillow(image: Image.Image) -> Tensor:
    """[C, H, W] from 0 to 1, as torchvision's `ToTensor` gives it."""
    if image.mode not in ("L", "F", "RGB", "RGBA") and not image.mode.startswith("I"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    white = 1 if image.mode == "F" else 65535 if image.mode.startswith("I") else 255
    return torch.from_numpy(np.atleast_3d(np.array(image, np.float32))).permute(2, 0, 1) / white


def collate(samples: list[Any]) -> Any:
    """PyTorch's usual batching, which also takes PIL images and lists of numbers."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    numbers = isinstance(first, list) and all(isinstance(x, int | float) for x in first)
    if numbers or isinstance(first, Image.Image):
        return as_tensor(samples, "The samples")
    if isinstance(first, tuple | list):
        return [collate(list(column)) for column in zip(*samples, strict=True)]
    return samples if isinstance(first, str | None) else default_collate(samples)


def row_hashes(x: Tensor) -> list[int]:
    """Equal rows get equal numbers, within one process."""
    return [hash(row.tobytes()) for row in x.reshape(len(x), -1).numpy()]


def side_by_side(inputs: Sequence[Tensor]) -> Tensor:
    """A model's several inputs as one tensor, [N, values], which an `Adapter` takes apart again."""
    if len(inputs) == 1:
        return inputs[0]
    if len(lengths := {len(x) for x in inputs}) > 1:
        raise HatchrunError(f"The model's inputs differ in length: {sorted(lengths)}.")
    return torch.cat([x.reshape(len(x), -1) for x in inputs], 1)


def check_finite(values: Tensor, name: str, dtype: torch.dtype = torch.float64) -> None:
    """Refuse NaN and infinity, and values that would become infinite in `dtype`."""
    if not values.is_floating_point() or not values.numel():
        return
    # The extremes are NaN if any value is, and finding them needs no copy of the values.
    extremes = torch.stack(values.aminmax())
    if not extremes.isfinite().all():
        raise HatchrunError(f"There are NaN or infinite values in {name}. Remove or fill them.")
    if dtype.is_floating_point and not extremes.to(dtype).isfinite().all():
        raise HatchrunError(
            f"There are values of size {extremes.abs().max():.3g} in {name}, too large for "
            f"{dtype}. Scale them down, or remove them if they stand for missing values."
        )


def column_names(x: Any) -> list[str] | None:
    """A DataFrame's column names, or None unless they are all different strings."""
    names = list(getattr(x, "columns", []))
    named = all(isinstance(name, str) for name in names) and 0 < len(names) == len(set(names))
    return names if named else None


def as_label(value: Any) -> Label:
    """The value as a type that JSON can hold. Anything else, such as a date, becomes its text."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if type(value) in (bool, int, float) else str(value)


def in_columns(x: Any, names: Sequence[Label] | None, subject: str) -> Any:
    """A DataFrame with the columns that were trained on, in their order."""
    present = [*map(as_label, getattr(x, "columns", []))]
    # Columns that are only numbered are taken in their order, unless the trained ones were too.
    if not names or not present or isinstance(names[0], str) != isinstance(present[0], str):
        return x
    if len(set(present)) < len(present):
        return x
    if missing := [str(name) for name in names if name not in present]:
        raise HatchrunError(f"{subject} lacks columns that were trained on: {abbreviate(missing)}.")
    return x[[x.columns[present.index(name)] for name in names]]
