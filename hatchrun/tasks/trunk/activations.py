"""A shared trunk's outputs as training data: cached on disk, or computed for each batch."""

import hashlib
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hatchrun.data.batches import Batch, BatchSource, in_order
from hatchrun.data.disk import writing
from hatchrun.utils import checksummed
from hatchrun.utils.bars import Bar

FILE_BYTES = 2**25  # an interrupted pass loses at most one file


class ActivationCache:
    """A folder of one trunk's outputs. Each is found by the hash of its input.

    Files are only ever added, each whole or not at all, so commands can share the folder.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows: dict[str, tuple[Path, int]] = {}
        self.seconds: dict[Path, float] = {}  # for each output in a file that has been checked
        for file in sorted(folder.glob("[!.]*.safetensors")):
            try:
                self._index(file, checksummed.peek(file)["inputs"])
            except checksummed.DamagedFile, KeyError:
                file.unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        """A file's checksum is tested when it is first needed."""
        file = self.rows[name][0] if name in self.rows else None
        if file and file not in self.seconds:
            if found := checksummed.read_or_discard(file):
                self.seconds[file] = found[1]["seconds"] / len(found[1]["inputs"])
            else:
                self.rows = {key: row for key, row in self.rows.items() if row[0] != file}
        return name in self.rows

    def add(self, outputs: dict[str, Tensor], seconds: float) -> None:
        names = list(outputs)
        # No name is used twice, so no command replaces a file that another is reading.
        file = self.folder / f"{uuid.uuid4().hex}.safetensors"
        stacked = torch.stack([*outputs.values()])
        with writing(self.folder):
            checksummed.write(file, {"outputs": stacked}, {"inputs": names, "seconds": seconds})
        self.seconds[file] = seconds / len(names)
        self._index(file, names)

    def _index(self, file: Path, names: list[str]) -> None:
        self.rows |= {name: (file, row) for row, name in enumerate(names)}


@dataclass(frozen=True)
class CachedSource:
    """Reads rows from the cache's files. Mapping them would add their size to the process's."""

    rows: list[tuple[Path, int]]  # each sample's file, and its offset there in bytes
    example: Tensor  # one output, in the type that the files hold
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
            for row, target in zip(
                rows.tolist(), x.flatten(1).view(torch.uint8).numpy(), strict=True
            ):
                with self.rows[row][0].open("rb", buffering=0) as file:
                    file.seek(self.rows[row][1])
                    file.readinto(target)
            yield x.to(self.device).to(dtype), self.targets[rows].to(self.device)


def _hash(x: Tensor) -> str:
    """Images are usually channels_last, and are then hashed without a copy."""
    values = np.ascontiguousarray((x.permute(1, 2, 0) if x.ndim == 3 else x).cpu().numpy())
    return hashlib.sha256(values.data).hexdigest()[:24]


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

    example: Tensor
    folder: Path
    batch_size: int
    _filled: list[CachedSource] = field(default_factory=list, init=False)

    def to(self, device: torch.device) -> CachedSource:
        if not self._filled:
            self._filled.append(self._fill(device))
        return self._filled[0].to(device)

    def _fill(self, device: torch.device) -> CachedSource:
        cache, example, size = ActivationCache(self.folder), self.example, self.batch_size
        names: list[str] = []
        unsaved: dict[str, Tensor] = {}
        seconds = 0.0
        with Bar(None, "Trunk", len(self), unit=" inputs") as bar:
            for x, _ in in_order(self.source, size):
                names += (batch := [_hash(row) for row in x])
                new = [
                    i for i, name in enumerate(batch) if not (name in unsaved or cache.has(name))
                ]
                if new:
                    start = time.perf_counter()
                    outputs = self.trunk(x[new].to(device)).to("cpu", example.dtype).contiguous()
                    seconds += time.perf_counter() - start
                    unsaved |= {batch[i]: output for i, output in zip(new, outputs, strict=True)}
                is_full = len(unsaved) * example.nbytes >= FILE_BYTES
                if unsaved and (is_full or len(names) == len(self)):
                    cache.add(unsaved, seconds)
                    unsaved, seconds = {}, 0.0
                bar.update(len(x))
        starts = {file: checksummed.data_offset(file) for file in cache.seconds}
        found = [cache.rows[name] for name in names]
        rows = [(file, starts[file] + row * example.nbytes) for file, row in found]
        seconds = sum(cache.seconds[file] for file, _ in found)
        return CachedSource(rows, example, self.targets, seconds, self.digest)
