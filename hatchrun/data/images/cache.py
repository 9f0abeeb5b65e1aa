"""Decode once: images are kept under `data_dir/hatchrun/` as .npy files and mapped from there."""

import hashlib
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hatchrun.data.disk import require_space, sole_writer, writing
from hatchrun.data.images.pool import Pool, summarise, summary_type
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, digest, file_digest

# An image, its label, and its fingerprint if the cache entry stores fingerprints.
type Example = tuple[Any, ...]

CACHE_FOLDER = "hatchrun"
VERSION = 1  # raise it when the same files would decode to other pixels
MOST_IN_MEMORY = 2**28  # bytes; `gather` uses a temporary file for more
CLOCK_TICK = 2 * 10**9  # nanoseconds; the coarsest file systems keep times in steps of this
READERS = 4  # threads that read files for their digests


def remembered[T](data_dir: Path, kind: str, key: str, compute: Callable[[], T]) -> T:
    """The JSON result of `compute`, cached on disk under `key`."""
    file = data_dir / CACHE_FOLDER / kind / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads(file.read_bytes())
        if checksum == digest(value):
            return value
    value = compute()
    with suppress(OSError), atomic(file) as draft:  # a read-only data_dir only costs time
        draft.write_text(json.dumps([value, digest(value)]))
    return value


def contents_digest(data_dir: Path, files: Sequence[str]) -> str:
    """A digest of the files' bytes, in order. They are read again only if they may have changed."""
    with suppress(OSError):  # whoever decodes the files reports one that cannot be read
        if stamp := _stamp(files):
            return remembered(data_dir, "digests", stamp, lambda: _digest(files, file_digest))
    return _digest(files, _digest_if_readable)


def _stamp(files: Iterable[str]) -> str | None:
    """A digest of what the file system knows of the files. None if one was changed just now.

    Archives and copies set a file's modification time, so that proves nothing. But any edit moves
    the change time, which no program can set, and another file at the same path has another inode.
    """
    state, settled = hashlib.sha256(), time.time_ns() - CLOCK_TICK
    for file in files:
        status = os.stat(file)  # noqa: PTH116 (a Path for each of 100,000 files is slow)
        # A second edit could get the same change time. Windows gives the time of creation instead.
        if status.st_ctime_ns > settled or os.name == "nt":
            return None
        facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        state.update(os.fsencode(f"{file}\0{facts}\0"))
    return state.hexdigest()


def _digest(files: Sequence[str], read: Callable[[Path], str]) -> str:
    def read_batch(batch: Iterable[str]) -> list[str]:
        return [read(Path(file)) for file in batch]

    with ThreadPoolExecutor(READERS) as threads:
        batches = threads.map(read_batch, batched(files, 64, strict=False), buffersize=2 * READERS)
        return digest(list(chain.from_iterable(batches)))


def _digest_if_readable(file: Path) -> str:
    try:
        return file_digest(file)
    except OSError:
        return "unreadable"


def gather(data_dir: Path, shape: tuple[int, ...], pieces: Iterable[np.ndarray]) -> np.ndarray:
    """Join images or batches without caching them: in memory or, if large, in a temporary file."""
    size = math.prod(shape)
    if size <= MOST_IN_MEMORY:
        joined = bytearray()
        for piece in pieces:
            joined += piece.tobytes()
        return np.frombuffer(joined, np.uint8).reshape(shape)
    folder = data_dir / CACHE_FOLDER  # not the system's temporary folder, which may be memory
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        require_space(folder, size, f"Preparing {shape[0]:,} images")
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(piece.tobytes() for piece in pieces)
            file.flush()
            return np.memmap(file, np.uint8, "r", shape=shape)


def cached(
    data_dir: Path,
    name: str,
    source: object,
    shape: tuple[int, ...],
    examples: Iterable[Example],
    fingerprints: bool = False,
) -> Pool:
    """The cache entry `name`. It is made from `examples` if it is damaged or `source` changed."""
    entry = data_dir.absolute() / CACHE_FOLDER / name
    # The key is in the files' names, so a worker that opens them later cannot get the pixels of a
    # newer entry by mistake.
    key = digest([VERSION, source, shape])
    if (pool := _open(entry, key)) is not None:
        return pool
    if (pool := _from_another_entry(entry, key)) is not None:
        return pool
    with sole_writer(entry):
        if (pool := _open(entry, key)) is not None:  # made while we waited for the lock
            return pool
        require_space(entry.parent, math.prod(shape), f"Decoding {shape[0]:,} images")
        with atomic(entry) as draft:
            draft.mkdir()
            progress = Bar(examples, f"Decoding {name}", shape[0], unit=" images")
            _write(draft, key, shape, progress, summary_type(shape[-1], fingerprints))
        return _read(entry, key)


def _from_another_entry(entry: Path, key: str) -> Pool | None:
    """The same images, if they were decoded from a folder that has since been moved or copied."""
    for file in entry.parent.glob(f"[!.]*/{_files(entry, key)[0].name}"):
        if (pool := _open(file.parent, key)) is not None:
            # Hard links take no room, and stay when the other folder changes and is decoded again.
            with suppress(HatchrunError), sole_writer(entry):
                if _open(entry, key) is None:
                    with atomic(entry) as draft:
                        shutil.copytree(file.parent, draft, copy_function=os.link)
                return _read(entry, key)
            return pool
    return None


def _files(entry: Path, key: str) -> tuple[Path, Path]:
    return entry / f"pixels-{key}.npy", entry / f"summaries-{key}.npy"


def _read(entry: Path, key: str) -> Pool:
    pixels, summaries = _files(entry, key)
    mapped = np.load(pixels, mmap_mode="r")
    return Pool(mapped, np.load(summaries), np.arange(len(mapped)))


def _checksum(entry: Path, key: str) -> bytes:
    state = xxhash.xxh3_128()  # several gigabytes a second, so every load can check
    for path in _files(entry, key):
        with path.open("rb") as file:
            while chunk := file.read(2**18):
                state.update(chunk)
    return state.hexdigest().encode()


def _open(entry: Path, key: str) -> Pool | None:
    """The cache entry's images, or None if the entry is missing or damaged."""
    with suppress(OSError):
        if (entry / "checksum").read_bytes() == _checksum(entry, key):
            return _read(entry, key)
    return None


def _write(
    entry: Path, key: str, shape: tuple[int, ...], examples: Iterable[Example], record: np.dtype
) -> None:
    pixels_file, summaries_file = _files(entry, key)
    summaries = np.empty(shape[0], record)
    # Use plain writes. With a memory map, memory use would grow and a full disk would cause a bus
    # error.
    with pixels_file.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for row, (image, label, *fingerprint) in enumerate(examples):
            file.write(image.tobytes())
            summaries[row] = (*summarise(image, label), *fingerprint)
    np.save(summaries_file, summaries)
    (entry / "checksum").write_bytes(_checksum(entry, key))
