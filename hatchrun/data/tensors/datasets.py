"""What a Dataset's or DataLoader's attributes tell, without reading a sample."""

import logging
import os
from collections.abc import Callable, Hashable
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, Subset

from hatchrun.data.tensors.conversion import collate
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)


def unwrap_loader(data: Any, name: str) -> tuple[Any, Callable[[list[Any]], Any]]:
    """A DataLoader's samples and its way of batching them. Other data is returned as it is."""
    if not isinstance(data, DataLoader):
        return data, collate
    if isinstance(data.dataset, torch_data.IterableDataset):
        return data.dataset, collate
    if data.batch_sampler is None:
        raise HatchrunError(f"{name} has batch_size=None. Pass a Dataset of single samples.")
    sampler, dataset = getattr(data.batch_sampler, "sampler", None), data.dataset
    if isinstance(sampler, torch_data.SubsetRandomSampler | list | range):
        dataset = Subset(dataset, [int(row) for row in getattr(sampler, "indices", sampler)])
    elif isinstance(sampler, torch_data.WeightedRandomSampler):
        log.warning(f"The sampler's weights in {name} are not used. Weight the loss instead.")
    elif not isinstance(sampler, torch_data.RandomSampler | torch_data.SequentialSampler):
        raise HatchrunError(
            f"Cannot tell which samples the sampler of {name} reads. Pass the loader's .dataset, "
            "or a Subset of it, which must have a length."
        )
    return dataset, collate if data.collate_fn is torch_data.default_collate else data.collate_fn


def class_names(dataset: Any, name: str) -> list[str] | None:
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
    return [str(each) for each in classes] or None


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
