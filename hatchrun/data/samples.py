"""The library's data, a Dataset or an (x, y) pair, checked and turned into batch sources."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from hatchrun.data.batches import ArraySource, BatchSource, DatasetSource, as_samples, in_order
from hatchrun.data.tensors import as_tensor, check_finite, column_names, in_columns
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest


def columns_of(data: Any) -> list[str] | None:
    return column_names(data[0]) if isinstance(data, Sequence) and len(data) == 2 else None


def source_of(
    data: Any, name: str, dtype: torch.dtype, columns: list[str] | None, key: str | None
) -> BatchSource:
    """`key` is the caller's name for the data, which stands for the samples if they are random."""
    if type(data) is TensorDataset:
        data = data.tensors[:2]
    elif type(data) is Subset and type(data.dataset) is TensorDataset:  # from random_split
        data = data.dataset[list(data.indices)][:2]
    if not isinstance(data, Sized) or not hasattr(data, "__getitem__") or hasattr(data, "shape"):
        hint = " Pass the loader's .dataset." if isinstance(data, DataLoader) else ""
        raise HatchrunError(f"{name} must be a Dataset with a length, or an (x, y) pair.{hint}")
    if isinstance(data, Sequence) and len(data) == 2:
        source: BatchSource = _pair(in_columns(data[0], columns, name), data[1], name, dtype)
    else:
        source = _dataset(data, name, dtype, key)
    if len(source) < 2:
        raise HatchrunError(f"{name} needs at least two samples.")
    return source


def _pair(x: Any, y: Any, name: str, dtype: torch.dtype) -> ArraySource:
    x = as_tensor(x, f"The inputs in {name}")
    y = as_tensor(y, f"The targets in {name}, with classes numbered from 0,")
    if x.ndim < 2 or y.ndim < 1 or len(x) != len(y):
        raise HatchrunError(
            f"{name} needs x of shape [N, ...] and N targets, not {[*x.shape]} and {[*y.shape]}."
        )
    x, y = as_samples(x.cpu(), y.cpu(), dtype)
    check_finite(x, name)
    check_finite(y, name)
    return ArraySource(x, y, digest=tensors_digest({"x": x, "y": y}))


def _dataset(data: Any, name: str, dtype: torch.dtype, key: str | None) -> DatasetSource:
    """Reads every sample once, for the targets and the digest."""
    source = DatasetSource(data, torch.arange(len(data)), dtype)
    try:
        read = [(tensors_digest({"x": x}), y) for x, y in in_order(source, 32)]
        again, _ = next(source.batches(source.rows, 32, seed=len(data)))
        targets = torch.cat([y for _, y in read])
    except (TypeError, AttributeError, RuntimeError, ValueError, StopIteration) as error:
        raise HatchrunError(
            f"{name} must give pairs of a tensor, always of one shape, and a numeric target. "
            f"Images need a transform such as ToTensor. ({error})"
        ) from error
    is_random = tensors_digest({"x": again}) != read[0][0]
    contents = [key, name] if is_random else [[x for x, _ in read], tensors_digest({"y": targets})]
    return replace(
        source, targets=targets, digest=digest([len(data), contents]), is_random=is_random
    )


def divide(source: BatchSource, count: int) -> tuple[BatchSource, BatchSource]:
    """`count` samples drawn at random, always the same ones, and the rest."""
    order = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))
    return take(source, order[:count]), take(source, order[count:])


def take(source: BatchSource, rows: Tensor) -> BatchSource:
    name = digest([source.digest, tensors_digest({"rows": rows})])
    if isinstance(source, DatasetSource):
        return replace(source, rows=source.rows[rows], targets=source.targets[rows], digest=name)
    return ArraySource(torch.as_tensor(source.inputs)[rows], source.targets[rows], digest=name)
