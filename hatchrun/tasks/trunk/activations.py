"""A shared trunk's outputs as training data: cached on disk, or computed for each batch."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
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
        return self.completed(x, found, self.run)

    def completed(
        self, x: Tensor, found: Sequence[Location | None], run: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The outputs: from where they were `found`, and otherwise from `run`."""
        outputs = self.example.new_empty(len(x), *self.example.shape)
        for location, output in zip(found, outputs, strict=True):
            if location:
                location.read_into(output)
        outputs = outputs.to(x.device) if any(found) else torch.empty_like(outputs, device=x.device)
        if new := [row for row, location in enumerate(found) if not location]:
            outputs[new] = run(x[new]).to(outputs.dtype)
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


@dataclass
class FillingTrunk:
    """A trunk that adds the outputs that it computes to the cache."""

    trunk: CachedTrunk
    reserved: int  # the bytes that must stay free on the disk
    _unsaved: dict[str, Tensor] = field(default_factory=dict, init=False)
    _seconds: float = field(default=0.0, init=False)

    def __call__(self, x: Tensor) -> Tensor:
        """The outputs, even if the cache cannot be written."""
        names = [input_name(row) for row in x]
        found = list(map(self.trunk.cache.find, names))
        new = [name for name, location in zip(names, found, strict=True) if not location]
        outputs = self.trunk.completed(x, found, partial(self._computed, new))
        with suppress(OSError):
            self.flush(when_full=True)
        return outputs

    def fill(self, x: Tensor, device: torch.device) -> list[str]:
        """Compute only what the cache lacks, and return the inputs' names there."""
        names, cache = [input_name(row) for row in x], self.trunk.cache
        if new := [
            i for i, key in enumerate(names) if not (key in self._unsaved or cache.find(key))
        ]:
            self._computed([names[i] for i in new], x[new].to(device))
        self.flush(when_full=True)
        return names

    def flush(self, when_full: bool = False) -> None:
        """Write what has been computed. Raises OSError if there is no room, and forgets it."""
        if (
            self._unsaved
            and len(self._unsaved) * self.trunk.example.nbytes >= FILE_BYTES * when_full
        ):
            unsaved, seconds, self._unsaved, self._seconds = self._unsaved, self._seconds, {}, 0.0
            self.trunk.cache.add(unsaved, seconds, self.reserved)

    def _computed(self, names: list[str], x: Tensor) -> Tensor:
        start = time.perf_counter()
        stored = (outputs := self.trunk.run(x)).to("cpu", self.trunk.example.dtype).contiguous()
        self._seconds += time.perf_counter() - start
        self._unsaved |= zip(names, stored, strict=True)
        return outputs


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
        filling = FillingTrunk(replace(self.trunk), self.reserved)  # it reads the folders afresh
        cache, example, names = filling.trunk.cache, self.trunk.example, list[str]()
        with Bar(None, "Trunk", len(self), unit=" inputs") as bar:
            for x, _ in in_order(self.source, self.batch_size):
                names += filling.fill(x, device)
                bar.update(len(x))
        filling.flush()
        rows = [location for name in names if (location := cache.find(name))]
        seconds = sum(cache.seconds[name] for name in names)
        return CachedSource(rows, example, self.targets, seconds, self.digest)
