"""Trained networks, keyed by what determines them, in a folder that commands can share."""

import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field

from hatchrun import migrations
from hatchrun.methods.spec import NetworkSpec
from hatchrun.utils import checksummed
from hatchrun.utils.checksummed import Tensors, read_or_discard
from hatchrun.utils.files import DRAFT_SUFFIX, remove

log = logging.getLogger(__name__)

NETWORK_FILE = "network.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"


class Inputs(BaseModel):
    """Of a problem whose inputs another network has computed."""

    digest: str  # of that network
    seconds: float  # that it took


class Record(BaseModel):
    """How a network's training went."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    epochs: float = 0  # of plain steps: an epoch of steps that cost twice as much counts as two
    seconds: float = 0
    parameters: int
    multiply_adds: int
    history: list[dict[str, float]] = []
    execution: dict[str, Any] = {}
    inputs: Inputs | None = Field(
        default=None, validation_alias="trunk", serialization_alias="trunk"
    )


@dataclass(frozen=True)
class Entry:
    key: str
    about: str
    finished: bool
    size: int  # in bytes
    used: float  # Unix time


class MemoryStore:
    """Networks kept in memory for the length of one library call."""

    def __init__(self) -> None:
        self._records: dict[str, Record] = {}
        self._weights: dict[str, Tensors] = {}
        self._cache: dict[tuple[str, str], Tensors] = {}

    def key_of(self, network: NetworkSpec) -> str:
        """The name of its folder."""
        return network.key

    def record(self, network: NetworkSpec) -> Record | None:
        """None if the network has yet to be trained."""
        return self._records.get(network.key)

    def weights(self, network: NetworkSpec) -> Tensors:
        return self._weights[network.key]

    def put(self, network: NetworkSpec, weights: Tensors, record: Record, label: str) -> None:
        self._records[network.key], self._weights[network.key] = record, weights

    def claim(self, key: str) -> bool:
        """Take the sole right to train a network, unless somebody else has it."""
        return True

    def release(self, key: str) -> None:
        """Give up a claim."""

    def forget(self, network: NetworkSpec) -> None:
        """Have it trained again."""
        self._records.pop(network.key, None)

    @contextmanager
    def using(self, keys: Iterable[str]) -> Iterator[None]:
        """Keep `hatchrun store remove` from deleting these networks meanwhile."""
        yield

    def checkpoint(self, network: NetworkSpec) -> Path | None:
        return None

    def cached(self, network: NetworkSpec, name: str) -> Tensors | None:
        """Something that was computed from a network, such as its logits on some images."""
        return self._cache.get((network.key, name))

    def cache(self, network: NetworkSpec, name: str, tensors: Tensors) -> Tensors:
        return self._cache.setdefault((network.key, name), tensors)


class Store(MemoryStore):
    """Networks in a folder, one subfolder for each key.

    Each file is written once. If two commands compute the same thing, both go on with what the
    first one stored. What cannot be written stays in memory, so that the command can finish.
    """

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._has_warned = False
        self._locks: dict[str, BaseFileLock] = {}

    def key_of(self, network: NetworkSpec) -> str:
        old = migrations.network_key([spec.description for spec in network.lineage])
        return old if (self.root / old).is_dir() else network.key

    def record(self, network: NetworkSpec) -> Record | None:
        path = self.root / self.key_of(network) / NETWORK_FILE
        if network.key not in self._records and (found := read_or_discard(path)):
            self._records[network.key] = Record(**found[1]["record"])
            with suppress(OSError):  # the store may be somebody else's
                os.utime(path)  # `hatchrun store` shows when a network was last used
        return super().record(network)

    def weights(self, network: NetworkSpec) -> Tensors:
        if network.key in self._weights:
            return super().weights(network)
        return checksummed.read(self.root / self.key_of(network) / NETWORK_FILE)[0]

    def put(self, network: NetworkSpec, weights: Tensors, record: Record, label: str) -> None:
        folder = self.root / self.key_of(network)
        about = {"label": label, "network": network.description, "record": record.model_dump()}
        try:
            with self._write_lock(network):
                if self.record(network) is None:
                    for file in folder.glob("outputs-*"):  # they came from earlier weights
                        remove(file)
                    checksummed.write(folder / NETWORK_FILE, weights, about)
                    self._records[network.key] = record
                for file in [folder / CHECKPOINT_FILE, *folder.glob(f".*{DRAFT_SUFFIX}")]:
                    remove(file)
        except OSError as error:
            self._warn_unwritten(error)
            super().put(network, weights, record, label)

    def claim(self, key: str) -> bool:
        # The system drops such a lock when its owner dies, however it dies.
        lock = self._lock(key)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._locks[key] = lock
        return True

    def release(self, key: str) -> None:
        self._locks.pop(key).release()

    def forget(self, network: NetworkSpec) -> None:
        stale = self._records.pop(network.key, None)
        with self._write_lock(network):
            if self.record(network) == stale:  # otherwise another command has trained it again
                super().forget(network)
                remove(self.root / self.key_of(network) / NETWORK_FILE)

    @contextmanager
    def using(self, keys: Iterable[str]) -> Iterator[None]:
        name = f"using-{uuid.uuid4().hex}"
        listing = self.root / "locks" / f"{name}.keys"
        self.claim(name)
        try:
            with self._lock("removal"):
                listing.write_text(" ".join(keys))
            self._records.clear()  # some may have been removed since they were looked up
            yield
        finally:
            remove(listing)
            self.release(name)
            remove(listing.with_suffix(""))

    def checkpoint(self, network: NetworkSpec) -> Path:
        return self.root / self.key_of(network) / CHECKPOINT_FILE

    def cached(self, network: NetworkSpec, name: str) -> Tensors | None:
        if network.key in self._weights or (network.key, name) in self._cache:
            return super().cached(network, name)
        found = read_or_discard(self._outputs(network, name))
        return found[0] if found else None

    def cache(self, network: NetworkSpec, name: str, tensors: Tensors) -> Tensors:
        if network.key not in self._weights:  # the folder holds outputs only of its own weights
            try:
                with self._write_lock(network):
                    if (first := self.cached(network, name)) is not None:
                        return first
                    checksummed.write(self._outputs(network, name), tensors, {})
                    return tensors
            except OSError as error:
                self._warn_unwritten(error)
        return super().cache(network, name, tensors)

    def entries(self) -> list[Entry]:
        """What the store holds, least recently used first. Nothing else in its folder counts."""
        folders = [path for path in self.root.glob("[0-9a-f]" * 20) if path.is_dir()]
        return sorted(map(_entry, folders), key=lambda entry: entry.used)

    def remove(self, key: str) -> bool:
        """Delete a network, unless a running command is training it or needs it."""
        with self._lock("removal"):
            if key in self._in_use() or not self.claim(key):
                return False
            remove(self.root / key)
            self.release(key)
            return True

    def _lock(self, name: str) -> BaseFileLock:
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "locks" / name)

    def _write_lock(self, network: NetworkSpec) -> BaseFileLock:
        """It is held while a file is written. A claim is held for all of a network's training."""
        return self._lock(f"writing-{network.key}")

    def _warn_unwritten(self, error: OSError) -> None:
        if not self._has_warned:
            log.warning(
                f"Cannot write to store_dir={self.root}: {error.strerror or error}. This command "
                "goes on, but the next one has to repeat what was not stored."
            )
        self._has_warned = True

    def _in_use(self) -> set[str]:
        keys: set[str] = set()
        for listing in (self.root / "locks").glob("using-*.keys"):
            if self.claim(listing.stem):  # its command was killed
                remove(listing)
                self.release(listing.stem)
            with suppress(FileNotFoundError):
                keys.update(listing.read_text().split())
        return keys

    def _outputs(self, network: NetworkSpec, name: str) -> Path:
        return self.root / self.key_of(network) / f"outputs-{name}.safetensors"


def _entry(folder: Path) -> Entry:
    files = []
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):  # a running command has renamed its draft
            files.append(file.stat())
    about, finished = "unfinished", False
    try:
        found = checksummed.peek(folder / NETWORK_FILE)
        epochs, seed = found["record"]["epochs"], found["network"]["seed"]
        about, finished = f"{found['label']}, seed {seed}, {epochs:.4g} epochs", True
    except FileNotFoundError:
        pass
    except checksummed.DamagedFile, KeyError:
        about = "damaged"
    used = max((file.st_mtime for file in files), default=folder.stat().st_mtime)
    return Entry(folder.name, about, finished, sum(file.st_size for file in files), used)
