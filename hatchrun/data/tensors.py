"""Arrays and DataFrames as checked tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hatchrun.data.scan import abbreviate
from hatchrun.utils.errors import HatchrunError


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


def column_names(x: Any) -> list[str] | None:
    """A DataFrame's, unless they are mere positions or repeat."""
    names = list(getattr(x, "columns", []))
    named = all(isinstance(name, str) for name in names) and 0 < len(names) == len(set(names))
    return names if named else None


def in_columns(x: Any, names: list[str] | None, subject: str) -> Any:
    """A DataFrame with the columns that were trained on, in their order."""
    if names is None or (own := column_names(x)) is None:
        return x
    if missing := [name for name in names if name not in own]:
        raise HatchrunError(f"{subject} lacks columns that were trained on: {abbreviate(missing)}.")
    return x[names]
