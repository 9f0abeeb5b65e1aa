"""The library's data, a Dataset or an (x, y) pair, checked and turned into sources."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from hatchrun.data.batches import ArraySource, Batch, BatchSource, DatasetSource, as_samples
from hatchrun.data.tensors import as_tensor, check_finite, column_names, in_columns
from hatchrun.utils.errors import HatchrunError

LOOKED_AT = 512  # samples of a Dataset that are read to learn what it holds


def columns_of(data: Any) -> list[str] | None:
    return column_names(data[0]) if isinstance(data, Sequence) and len(data) == 2 else None


def source_of(
    data: Any, name: str, dtype: torch.dtype, columns: list[str] | None = None
) -> BatchSource:
    if type(data) is TensorDataset:
        data = data.tensors[:2]
    elif type(data) is Subset and type(data.dataset) is TensorDataset:  # from random_split
        data = data.dataset[list(data.indices)][:2]
    if isinstance(data, Sequence) and len(data) == 2:
        source: BatchSource = _pair([in_columns(data[0], columns, name), data[1]], name, dtype)
    elif isinstance(data, Sized) and hasattr(data, "__getitem__") and not hasattr(data, "shape"):
        source = DatasetSource(data, torch.arange(len(data)), dtype)  # type: ignore[arg-type]
    else:
        hint = " Pass the loader's .dataset." if isinstance(data, DataLoader) else ""
        raise HatchrunError(f"{name} must be a Dataset with a length, or an (x, y) pair.{hint}")
    if len(source) < 2:
        raise HatchrunError(f"{name} needs at least two samples.")
    return source


def _pair(data: Sequence[Any], name: str, dtype: torch.dtype) -> ArraySource:
    x = as_tensor(data[0], f"The inputs in {name}")
    y = as_tensor(data[1], f"The targets in {name}, with classes numbered from 0,")
    if x.ndim < 2 or y.ndim < 1 or len(x) != len(y):
        raise HatchrunError(
            f"{name} needs x of shape [N, ...] and N targets, not {[*x.shape]} and {[*y.shape]}."
        )
    x, y = as_samples(x.cpu(), y.cpu(), dtype)
    check_finite(x, name)
    check_finite(y, name)
    return ArraySource(x, y)


def look(source: BatchSource, name: str) -> Batch:
    """One input, and the targets: all of them from arrays, and a spread of them from a Dataset."""
    if isinstance(source, ArraySource):
        return torch.as_tensor(source.inputs[:1]).contiguous(), source.targets
    spread = torch.linspace(0, len(source) - 1, min(len(source), LOOKED_AT)).long()
    try:
        batches = [(x[:1].clone(), y) for x, y in source.batches(spread, 32)]
    except (TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise HatchrunError(
            f"{name} must give pairs of a tensor, always of one shape, and a numeric target. "
            f"Images need a transform such as ToTensor. ({error})"
        ) from error
    return batches[0][0], torch.cat([y for _, y in batches])


def divide(source: BatchSource, count: int) -> tuple[BatchSource, BatchSource]:
    """`count` samples drawn at random, always the same ones, and the rest."""
    order = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))
    return _take(source, order[:count]), _take(source, order[count:])


def _take(source: BatchSource, rows: Tensor) -> BatchSource:
    if isinstance(source, DatasetSource):
        return replace(source, rows=source.rows[rows])
    return ArraySource(torch.as_tensor(source.inputs)[rows], source.targets[rows])
