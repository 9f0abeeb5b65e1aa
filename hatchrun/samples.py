"""The library's data, a Dataset or an (x, y) pair, checked and turned into feeds."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from hatchrun.errors import HatchrunError
from hatchrun.inputs import as_tensor, check_finite, column_names, in_columns
from hatchrun.train.feeds import ArrayFeed, Batch, DatasetFeed, Feed, as_samples

LOOKED_AT = 512  # samples of a Dataset that are read to learn what it holds


def columns_of(data: Any) -> list[str] | None:
    return column_names(data[0]) if isinstance(data, Sequence) and len(data) == 2 else None


def feed_of(data: Any, name: str, dtype: torch.dtype, columns: list[str] | None = None) -> Feed:
    if type(data) is TensorDataset:
        data = data.tensors[:2]
    elif type(data) is Subset and type(data.dataset) is TensorDataset:  # from random_split
        data = data.dataset[list(data.indices)][:2]
    if isinstance(data, Sequence) and len(data) == 2:
        feed: Feed = _pair([in_columns(data[0], columns, name), data[1]], name, dtype)
    elif isinstance(data, Sized) and hasattr(data, "__getitem__") and not hasattr(data, "shape"):
        feed = DatasetFeed(data, torch.arange(len(data)), dtype)  # type: ignore[arg-type]
    else:
        hint = " Pass the loader's .dataset." if isinstance(data, DataLoader) else ""
        raise HatchrunError(f"{name} must be a Dataset with a length, or an (x, y) pair.{hint}")
    if len(feed) < 2:
        raise HatchrunError(f"{name} needs at least two samples.")
    return feed


def _pair(data: Sequence[Any], name: str, dtype: torch.dtype) -> ArrayFeed:
    x = as_tensor(data[0], f"The inputs in {name}")
    y = as_tensor(data[1], f"The targets in {name}, with classes numbered from 0,")
    if x.ndim < 2 or y.ndim < 1 or len(x) != len(y):
        raise HatchrunError(
            f"{name} needs x of shape [N, ...] and N targets, not {[*x.shape]} and {[*y.shape]}."
        )
    x, y = as_samples(x.cpu(), y.cpu(), dtype)
    check_finite(x, name)
    check_finite(y, name)
    return ArrayFeed(x, y)


def look(feed: Feed, name: str) -> Batch:
    """One input, and the targets: all of them from arrays, and a spread of them from a Dataset."""
    if isinstance(feed, ArrayFeed):
        return torch.as_tensor(feed.inputs[:1]).contiguous(), feed.targets
    spread = torch.linspace(0, len(feed) - 1, min(len(feed), LOOKED_AT)).long()
    try:
        batches = [(x[:1].clone(), y) for x, y in feed.batches(spread, 32)]
    except (TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise HatchrunError(
            f"{name} must give pairs of a tensor, always of one shape, and a numeric target. "
            f"Images need a transform such as ToTensor. ({error})"
        ) from error
    return batches[0][0], torch.cat([y for _, y in batches])


def divide(feed: Feed, count: int) -> tuple[Feed, Feed]:
    """`count` samples drawn at random, always the same ones, and the rest."""
    order = torch.randperm(len(feed), generator=torch.Generator().manual_seed(0))
    return _take(feed, order[:count]), _take(feed, order[count:])


def _take(feed: Feed, rows: Tensor) -> Feed:
    if isinstance(feed, DatasetFeed):
        return replace(feed, rows=feed.rows[rows])
    return ArrayFeed(torch.as_tensor(feed.inputs)[rows], feed.targets[rows])
