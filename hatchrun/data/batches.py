"""Batches for training and evaluation, from arrays or from a torch Dataset."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from hatchrun.data.images.arrays import Images
from hatchrun.data.images.scaling import Scaling, unit_range
from hatchrun.data.readers import Readers
from hatchrun.data.tensors.conversion import collate
from hatchrun.utils.files import digest

type Batch = tuple[Tensor, Tensor]

# How many values are gathered, augmented and scaled at once. On a CPU they fit in the cache. On a
# GPU they are enough to make the cost of launching the kernels negligible.
CHUNK = {"cpu": 2**19, "cuda": 2**25}


def augment(pixels: Tensor, offsets: Tensor, flips: Tensor, padding: int) -> Tensor:
    """Pad [N, H, W, C] with black, crop each image at its offset, and mirror those in `flips`."""
    count, height, width, _ = pixels.shape
    if padding:
        padded = torch.nn.functional.pad(pixels, (0, 0, padding, padding, padding, padding))
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        pixels = windows[torch.arange(count, device=pixels.device), offsets[:, 0], offsets[:, 1]]
    return torch.where(flips.view(-1, 1, 1, 1), pixels.flip(2), pixels)


@dataclass(frozen=True)
class ArraySource:
    """Inputs in one array: pixels, which have a `scaling`, or tensors ready for the network."""

    inputs: Images | Tensor
    targets: Tensor
    scaling: Scaling | None = None
    padding: int = 0
    flip: bool = False
    digest: str = ""  # of the inputs and targets
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def of(cls, images: Images, scaling: Scaling, padding: int = 0, flip: bool = False) -> Self:
        return cls(images, torch.tensor(images.targets), scaling, padding, flip, images.digest)

    def __len__(self) -> int:
        return len(self.targets)

    def to(self, device: torch.device) -> Self:
        """A source whose batches are on `device`. The inputs move there too if they fit easily."""
        inputs = self.inputs
        if device.type == "cuda" and len(self) * inputs[0].nbytes < _free_memory(device) / 3:
            first = torch.as_tensor(inputs[:1])
            inputs = first.new_empty(len(self), *first.shape[1:], device=device)
            # Copy in chunks, so that the host never holds all of the inputs.
            step = max(1, CHUNK["cuda"] // first.numel())
            for start in range(0, len(self), step):
                inputs[start : start + step] = torch.as_tensor(self.inputs[start : start + step])
        return replace(self, inputs=inputs, targets=self.targets.to(device), device=device)

    def batches(self, order: Tensor, size: int, seed: int | None = None) -> Iterator[Batch]:
        """The samples in `order`. With a seed, they are augmented."""
        augmenting = seed is not None and (self.padding > 0 or self.flip)
        if augmenting:  # drawn on the CPU, so that every device sees the same images
            draws = np.random.default_rng(seed)
            offsets = self._here(draws.integers(2 * self.padding + 1, size=(len(order), 2)))
            flips = self._here(draws.random(len(order)) < 0.5 * self.flip)
        rows = self._here(order)
        if self.scaling:  # copied once, since each copy to a GPU waits for the steps before it
            mean, std = self.scaling.tensors(self.device)
        chunk = size * max(1, CHUNK[self.device.type] // (size * math.prod(self.inputs[0].shape)))
        for start in range(0, len(order), chunk):
            span = slice(start, start + chunk)
            if isinstance(self.inputs, Images):
                x = self._here(self.inputs[order[span].numpy()])
            else:
                index = rows if self.inputs.device == rows.device else order
                x = self._here(self.inputs.index_select(0, index[span]))
            if augmenting:
                x = augment(x, offsets[span], flips[span], self.padding)
            if self.scaling:
                x = self.scaling.resized(unit_range(x)).sub_(mean).div_(std)
            yield from zip(x.split(size), self.targets[rows[span]].split(size), strict=True)

    def _here(self, values: Tensor | np.ndarray) -> Tensor:
        return torch.as_tensor(values).to(self.device)


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


@dataclass(frozen=True)
class DatasetSource:
    """Some rows of a Dataset, read anew every epoch so that random transforms stay random."""

    dataset: Dataset[Any]
    rows: Tensor
    collate: Callable[[list[Any]], Any] = collate  # from samples to inputs and targets
    targets: Tensor = field(default_factory=Tensor)  # the targets from the first reading
    digest: str = ""
    is_random: bool = False  # a sample differs each time that it is read
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # The reader processes for each `collate` function. All splits that `replace` makes of one
    # Dataset use this same dict.
    readers: dict[object, Readers] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"readers": {}}

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def batches(self, order: Tensor, size: int, seed: int | None = None) -> Iterator[Batch]:
        for x, y in self.read(order, size, seed or 0):
            yield x.to(self.device), y.to(self.device)

    def read(self, order: Tensor, size: int, seed: int = 0) -> Iterator[Any]:
        """The batches as `collate` gives them."""
        read = partial(_read_batch, self.dataset, self.collate)
        calls = ((rows.tolist(), seed + i) for i, rows in enumerate(self.rows[order].split(size)))
        if self.device.type != "cuda" or self._is_on_gpu():  # a CPU worker reads for itself
            return starmap(read, calls)
        if self.collate not in self.readers:
            self.readers[self.collate] = Readers(read, (self.rows[:2].tolist(), 0))
        return self.readers[self.collate].map(calls)

    def _is_on_gpu(self) -> bool:
        sample = self.dataset[int(self.rows[0])]
        return any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(sample))


def _read_batch(
    dataset: Dataset[Any], collate: Callable[[list[Any]], Any], rows: list[int], seed: int
) -> Any:
    """Read one batch with its own seed, so that it is the same in any process and in any order."""
    seed_process(seed)
    return collate([dataset[row] for row in rows])


def seed_process(seed: int) -> None:
    """Seed PyTorch's CPU generator, Python's and NumPy's, which transforms and layers may use."""
    torch.default_generator.manual_seed(seed)
    # All three use the Mersenne Twister, so equal seeds would give related draws.
    random.seed(f"python {seed}")
    np.random.seed(divmod(seed, 2**32))


class BatchSource(Protocol):
    """Samples that can be read in any order."""

    @property
    def targets(self) -> Tensor: ...

    @property
    def digest(self) -> str: ...

    def __len__(self) -> int: ...

    def to(self, device: torch.device) -> BatchSource: ...

    def batches(self, order: Tensor, size: int, seed: int | None = None) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class SomeRows:
    """Some of another source's samples."""

    source: BatchSource
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> Tensor:
        return self.source.targets[self.rows]

    @property
    def digest(self) -> str:
        return digest([self.source.digest, self.rows.tolist()])

    def to(self, device: torch.device) -> Self:
        return replace(self, source=self.source.to(device))

    def batches(self, order: Tensor, size: int, seed: int | None = None) -> Iterator[Batch]:
        return self.source.batches(self.rows[order], size, seed)


def in_order(source: BatchSource, size: int) -> Iterator[Batch]:
    return source.batches(torch.arange(len(source)), size)


def is_augmented(source: BatchSource) -> bool:
    return any(getattr(source, name, False) for name in ("padding", "flip", "is_random"))
