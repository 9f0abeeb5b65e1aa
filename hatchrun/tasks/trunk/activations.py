"""A shared trunk's outputs as training data: cached on disk, or computed for each batch."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from hatchrun.data.batches import Batch, BatchSource, in_order
from hatchrun.tasks.trunk.cache import ActivationCache, Location, input_name
from hatchrun.utils.bars import Bar

log = logging.getLogger(__name__)

FILE_BYTES = 2**25  # an interrupted pass loses at most one file


@dataclass(frozen=True)
class CachedSource:
    """Outputs that are all in the cache's files."""

    rows: list[Location]
    example: Tensor  # one output, in the type that all are rounded to
    targets: Tensor
    seconds: float  # that the trunk took on these samples
    digest: str
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __len__(self) -> int:
        return len(self.targets)

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def batches(self, order: Tensor, size: int, seed: int | None = None) -> Iterator[Batch]:
        dtype = torch.promote_types(self.example.dtype, torch.float32)
        for rows in order.split(size):
            x = self.example.new_empty(len(rows), *self.example.shape)
            for row, output in zip(rows.tolist(), x, strict=True):
                self.rows[row].read_into(output)
            yield x.to(self.device).to(dtype), self.targets[rows].to(self.device)


@dataclass(frozen=True)
class CachedTrunk:
    """A trunk that reads the outputs that the cache has, and computes the others."""

    run: Callable[[Tensor], Tensor]
    example: Tensor  # one output, in the type that all are rounded to
    folders: Sequence[Path]

    @cached_property
    def cache(self) -> ActivationCache:
        return ActivationCache(self.folders)

    def __call__(self, x: Tensor) -> Tensor:
        found = [self.cache.find(input_name(row)) for row in x] if self.cache else [None] * len(x)
        outputs = self.example.new_empty(len(x), *self.example.shape)
        for location, output in zip(found, outputs, strict=True):
            if location:
                location.read_into(output)
        outputs = outputs.to(x.device) if any(found) else torch.empty_like(outputs, device=x.device)
        if new := [row for row, location in enumerate(found) if not location]:
            outputs[new] = self.run(x[new]).to(outputs.dtype)
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


class _SharedBatch:
    """A batch that one member made and others read. On a GPU, each has a stream of its own."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self._batch = x, y
        self._ready = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def take(self) -> Batch:
        if self._ready:
            stream = torch.cuda.current_stream(self._batch[0].device)
            stream.wait_event(self._ready)
            for tensor in self._batch:  # or its memory could be reused while this stream reads it
                tensor.record_stream(stream)
        return self._batch


@dataclass(frozen=True)
class TrunkSource:
    """The trunk's outputs on another source's inputs, computed for each batch.

    Members that ask for the same batch one after another share the result.
    """

    source: BatchSource
    trunk: Callable[[Tensor], Tensor]
    _last: dict[Any, _SharedBatch] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def targets(self) -> Tensor:
        return self.source.targets

    @property
    def digest(self) -> str:
        return self.source.digest

    def to(self, device: torch.device) -> BatchSource:
        return replace(self, source=self.source.to(device))

    def batches(self, order: Tensor, size: int, seed: int | None = None) -> Iterator[Batch]:
        for index, rows in enumerate(order.split(size)):
            key = seed, index, tuple(rows.tolist())
            if key not in self._last:
                x, y = next(self.source.batches(rows, size, None if seed is None else seed + index))
                self._last.clear()
                self._last[key] = _SharedBatch(self.trunk(x), y)
            yield self._last[key].take()


@dataclass(frozen=True)
class CachingSource(TrunkSource):
    """Fills the cache when it is first moved to a device, so a stored run never has to."""

    trunk: CachedTrunk
    batch_size: int
    reserved: int  # the bytes that must stay free on the disk
    _filled: list[BatchSource] = field(default_factory=list, init=False)

    def to(self, device: torch.device) -> BatchSource:
        if not self._filled:
            try:
                self._filled.append(self._fill(device))
            except OSError as error:  # the outputs are the same without a cache
                log.warning(f"Running the trunk for each batch, since caching failed: {error}")
                self._filled.append(TrunkSource(self.source, replace(self.trunk)))
        return self._filled[0].to(device)

    def _fill(self, device: torch.device) -> CachedSource:
        cache, example = ActivationCache(self.trunk.folders), self.trunk.example
        names: list[str] = []
        unsaved: dict[str, Tensor] = {}
        seconds = 0.0
        with Bar(None, "Trunk", len(self), unit=" inputs") as bar:
            for x, _ in in_order(self.source, self.batch_size):
                names += (batch := [input_name(row) for row in x])
                new = [i for i, key in enumerate(batch) if not (key in unsaved or cache.find(key))]
                if new:
                    start = time.perf_counter()
                    outputs = self.trunk.run(x[new].to(device)).to("cpu", example.dtype)
                    seconds += time.perf_counter() - start
                    unsaved |= {batch[i]: y for i, y in zip(new, outputs.contiguous(), strict=True)}
                is_full = len(unsaved) * example.nbytes >= FILE_BYTES
                if unsaved and (is_full or len(names) == len(self)):
                    cache.add(unsaved, seconds, self.reserved)
                    unsaved, seconds = {}, 0.0
                bar.update(len(x))
        rows = [location for name in names if (location := cache.find(name))]
        seconds = sum(cache.seconds[name] for name in names)
        return CachedSource(rows, example, self.targets, seconds, self.digest)
