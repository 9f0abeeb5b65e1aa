"""The files that hold trunks' outputs: where they are, what they have, and whether more fit."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.data.batches import BatchSource, in_order
from hatchrun.data.images.cache import CACHE_FOLDER
from hatchrun.models.cut import Cut
from hatchrun.models.trace import trace_digest
from hatchrun.utils import checksummed
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.files import digest

DISK_FRACTION = 0.8  # of the free space, that the cache may take
MODEL_COPIES = 5  # how many times its model's size a run is expected to write, besides the cache


class Location(NamedTuple):
    """Where one output is."""

    file: Path
    offset: int  # in bytes
    dtype: torch.dtype

    def read_into(self, output: Tensor) -> None:
        """Mapping the files instead would add their size to the process's."""
        stored = (
            output if output.dtype == self.dtype else torch.empty_like(output, dtype=self.dtype)
        )
        with self.file.open("rb", buffering=0) as file:
            file.seek(self.offset)
            file.readinto(stored.view(-1).view(torch.uint8).numpy().data)
        if stored is not output:
            output.copy_(stored)


class ActivationCache:
    """One trunk's outputs. Each is found by the hash of its input.

    New outputs go into the first of the `folders`. The others hold more precise outputs, which
    serve as well. Files are only ever added, each whole or not at all, so commands can share them.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self.seconds: dict[str, float] = {}  # that the trunk took on each input that was found
        self._found: dict[str, Location] = {}
        self._unchecked: dict[str, Path] = {}
        for folder in reversed(folders):
            for file in sorted(folder.glob("[!.]*.safetensors")):
                with suppress(OSError):  # it may be unreadable or read-only, or have just gone
                    try:
                        self._unchecked |= dict.fromkeys(checksummed.peek(file)["inputs"], file)
                    except checksummed.DamagedFile, KeyError:
                        file.unlink()

    def __bool__(self) -> bool:
        return bool(self._found or self._unchecked)

    def count(self, source: BatchSource) -> int:
        """How many of these samples have an output here. No file's checksum is tested."""
        rows = (row for x, _ in in_order(source, 32) for row in x) if self and source else ()
        return sum(name in self._found or name in self._unchecked for name in map(input_name, rows))

    def find(self, name: str) -> Location | None:
        """A file's checksum is tested when it is first needed."""
        if file := self._unchecked.get(name):
            found = None
            with suppress(OSError):
                found = checksummed.read_or_discard(file)
            if found:
                names = found[1]["inputs"]
                wanted = {x for x in names if self._unchecked.get(x) == file}
                self._index(file, found[0]["outputs"], names, found[1]["seconds"], wanted)
            else:
                self._unchecked = {key: x for key, x in self._unchecked.items() if x != file}
        return self._found.get(name)

    def add(self, outputs: dict[str, Tensor], seconds: float, reserved: int) -> None:
        """Raises OSError if the file cannot be written with `reserved` bytes to spare."""
        names, stacked = list(outputs), torch.stack([*outputs.values()])
        if shutil.disk_usage(_nearest(self.folders[0])).free < stacked.nbytes + reserved:
            raise OSError(f"there is too little room in {self.folders[0].parent}")
        # No name is used twice, so no command replaces a file that another is reading.
        file = self.folders[0] / f"{uuid.uuid4().hex}.safetensors"
        checksummed.write(file, {"outputs": stacked}, {"inputs": names, "seconds": seconds})
        self._index(file, stacked, names, seconds, set(names))

    def _index(
        self, file: Path, outputs: Tensor, names: list[str], seconds: float, wanted: set[str]
    ) -> None:
        start, size = checksummed.data_offset(file), outputs[0].nbytes
        for row, name in enumerate(names):
            if name in wanted:
                self._found[name] = Location(file, start + row * size, outputs.dtype)
                self.seconds[name] = seconds / len(names)
                self._unchecked.pop(name, None)


def input_name(x: Tensor) -> str:
    """Images are usually channels_last, and are then hashed without a copy."""
    values = np.ascontiguousarray((x.permute(1, 2, 0) if x.ndim == 3 else x).cpu().numpy())
    return hashlib.sha256(values.data).hexdigest()[:24]


def trunk_digest(cut: Cut, model: nn.Module, example: Tensor) -> str:
    """Of all that the outputs depend on, which includes buffers that `state_dict` leaves out."""
    values = dict(model.named_buffers()) | model.state_dict()
    used = {key: values[key] for key in cut.frozen & values.keys()}
    return digest([cut.name, trace_digest(cut.trunk(model), example), tensors_digest(used)])


def trunks_folder(data_dir: str) -> Path:
    return Path(data_dir).absolute() / CACHE_FOLDER / "trunks"


def outputs_folder(data_dir: str, trunk: str, dtype: torch.dtype, bf16: bool = False) -> Path:
    """For the trunk with this digest, stored as `dtype`. `bf16` says how it was computed."""
    return trunks_folder(data_dir) / f"{trunk}-{digest([str(dtype), bf16])[:6]}"


def room_for_networks(model: nn.Module) -> int:
    """The bytes that a run's store, checkpoints and saved ensemble are likely to need."""
    return MODEL_COPIES * sum(x.nbytes for x in model.parameters())


def half_of_the_room(folder: Path) -> int:
    """In bytes, on the disk of this folder, which need not exist yet."""
    return shutil.disk_usage(_nearest(folder)).free // 2


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def has_room(folders: Iterable[Path], missing: int, cached: int, reserved: int) -> bool:
    """Whether `missing` more bytes can be written to these folders, which need not exist yet.

    The `cached` bytes count on both sides, so that a resumed run decides as it did before.
    `reserved` bytes must stay free for the networks.
    """
    nearest = [_nearest(folder) for folder in folders]
    room = DISK_FRACTION * (shutil.disk_usage(nearest[0]).free + cached) - reserved
    return not missing or (missing + cached <= room and all(os.access(x, os.W_OK) for x in nearest))
