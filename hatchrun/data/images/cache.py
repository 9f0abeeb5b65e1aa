"""Decode once: images are kept under `data_dir/hatchrun/` as .npy files and mapped from there."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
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


def stamp(root: Path, files: Iterable[str]) -> str:
    """A digest of the files' names under `root`, sizes and modification times."""
    prefix = str(root)
    state = hashlib.sha256()
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116 (a Path for each of 100,000 files is slow)
            facts = f"{status.st_size} {status.st_mtime_ns}"
        except OSError:  # reported when the file is read
            facts = "missing"
        state.update(os.fsencode(f"{file.removeprefix(prefix)}\0{facts}\0"))
    return state.hexdigest()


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


def contents_digest(data_dir: Path, root: Path, files: list[str]) -> str:
    """A digest of the files' bytes, which are read again only when their stamp changes."""

    def read() -> str:
        try:
            return digest([file_digest(Path(file)) for file in files])
        except OSError as error:
            raise HatchrunError(f"Cannot read {error.filename}: {error.strerror}.") from error

    return remembered(data_dir, "digests", stamp(root, files), read)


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
    with sole_writer(entry):
        if (pool := _open(entry, key)) is not None:  # made while we waited for the lock
            return pool
        require_space(entry.parent, math.prod(shape), f"Decoding {shape[0]:,} images")
        with atomic(entry) as draft:
            draft.mkdir()
            progress = Bar(examples, f"Decoding {name}", shape[0], unit=" images")
            _write(draft, key, shape, progress, summary_type(shape[-1], fingerprints))
        return _read(entry, key)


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
