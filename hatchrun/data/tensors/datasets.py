"""What a Dataset's or DataLoader's attributes tell, without reading a sample."""

import logging
import os
from collections.abc import Callable, Hashable
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, Subset

from hatchrun.data.tensors.conversion import Label, as_label, collate
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.random_state import restoring_random_state

log = logging.getLogger(__name__)

MOST_PASSES = 100  # a sampler that reads its dataset more often than this may never end


def unwrap_loader(data: Any, name: str) -> tuple[Any, Callable[[list[Any]], Any]]:
    """A DataLoader's samples and its way of batching them. Other data is returned as it is."""
    if not isinstance(data, DataLoader):
        return data, collate
    batching = collate if data.collate_fn is torch_data.default_collate else data.collate_fn
    if isinstance(data.dataset, torch_data.IterableDataset):
        return data.dataset, batching
    if data.batch_sampler is None:
        raise HatchrunError(f"{name} has batch_size=None. Pass a Dataset of single samples.")
    rows = _rows_read(data, name)
    return data.dataset if rows is None else Subset(data.dataset, rows), batching


def warn_of_weights(data: Any, name: str) -> None:
    if isinstance(_sampler_of(data), torch_data.WeightedRandomSampler):
        log.warning(f"The sampler's weights in {name} are not used. Weight the loss instead.")


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return batches.sampler if type(batches) is torch_data.BatchSampler else None


def _rows_read(loader: Any, name: str) -> list[int] | None:
    """The rows of its dataset that a loader draws from, or None for all of them."""
    sampler, size = _sampler_of(loader), len(loader.dataset)
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return None
    listed = getattr(sampler, "indices", sampler)
    if type(sampler) in (torch_data.SubsetRandomSampler, list, tuple, range, np.ndarray):
        return [int(row) for row in listed]
    if type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler):
        rows = set(range(len(sampler.data_source)))
    else:
        rows, again = _two_epochs(loader, sampler, MOST_PASSES * size)
        if rows != again:
            raise HatchrunError(
                f"The sampler of {name} reads other samples in each epoch. Pass a DataLoader "
                "without it, of the whole dataset or of a Subset."
            )
    return None if len(rows) == size else sorted(rows)


def _two_epochs(loader: Any, sampler: Any, most: int) -> list[set[int]]:
    """The rows that each of two epochs reads. The caller's random state is left as it was."""
    with restoring_random_state():
        epochs = (
            chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
            for _ in range(2)
        )
        return [set(map(int, islice(rows, most))) for rows in epochs]


def class_names(dataset: Any, name: str) -> list[Label] | None:
    """The name of each label, as torchvision's datasets have them."""
    if isinstance(dataset, Subset):
        return class_names(dataset.dataset, name)
    if isinstance(dataset, ConcatDataset):
        named = [names for each in dataset.datasets if (names := class_names(each, name))]
        if any(names != named[0] for names in named):
            raise HatchrunError(
                f"The datasets joined in {name} have different classes, so one label means "
                "different things in them. Give each of them the same class folders."
            )
        return named[0] if named else None
    classes = getattr(dataset, "classes", None)
    if getattr(dataset, "target_transform", None) or not isinstance(classes, list | tuple):
        return None
    return [as_label(each) for each in classes] or None


def origins(dataset: Any) -> list[Hashable]:
    """The file or the row that each sample comes from, which random transforms do not change."""
    if isinstance(dataset, Subset):
        every = origins(dataset.dataset)
        return [every[int(row)] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [origin for each in dataset.datasets for origin in origins(each)]
    if hasattr(dataset, "loader") and len(getattr(dataset, "imgs", ())) == len(dataset):
        return [os.path.realpath(file) for file, _ in dataset.imgs]  # an ImageFolder
    return [(id(dataset), row) for row in range(len(dataset))]
