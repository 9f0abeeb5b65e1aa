"""Decode once: images are kept under `data_dir/hatchrun/` as .npy files and mapped from there."""

import hashlib
import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hatchrun.data.disk import require_space, sole_writer
from hatchrun.data.pool import Pool, summarise, summary_type
from hatchrun.files import atomic, digest

CACHE_FOLDER = "hatchrun"
VERSION = 1  # raise it when the same files would decode to other pixels


def stamp(root: Path, files: Iterable[str]) -> str:
    """Changes when any of the files does, without reading them. `root` may move."""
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


def cached(
    data_dir: Path,
    name: str,
    source: object,
    shape: tuple[int, ...],
    examples: Iterable[tuple[np.ndarray, int]],
) -> Pool:
    """The images kept as `name`. The lazy `examples` are read only if `source` has changed."""
    entry = data_dir.absolute() / CACHE_FOLDER / name
    # In the files' names, so that a worker that opens them later cannot get newer pixels.
    key = digest([VERSION, source, shape])
    if (pool := _open(entry, key)) is not None:
        return pool
    with sole_writer(entry):
        if (pool := _open(entry, key)) is not None:  # made while we waited for the lock
            return pool
        require_space(entry.parent, math.prod(shape), f"Decoding {shape[0]:,} images")
        with atomic(entry) as draft:
            draft.mkdir()
            progress = tqdm(
                examples, f"Decoding {name}", shape[0], leave=False, unit=" images", disable=None
            )
            _write(draft, key, shape, progress)
        return _read(entry, key)


def _files(entry: Path, key: str) -> tuple[Path, Path]:
    return entry / f"pixels-{key}.npy", entry / f"summaries-{key}.npy"


def _read(entry: Path, key: str) -> Pool:
    pixels, summaries = _files(entry, key)
    mapped = np.load(pixels, mmap_mode="r")
    return Pool(mapped, np.load(summaries), np.arange(len(mapped)))


def _open(entry: Path, key: str) -> Pool | None:
    try:
        return _read(entry, key)
    except (OSError, ValueError, EOFError):  # missing or cut short
        return None


def _write(
    entry: Path, key: str, shape: tuple[int, ...], examples: Iterable[tuple[np.ndarray, int]]
) -> None:
    pixels_file, summaries_file = _files(entry, key)
    summaries = np.empty(shape[0], summary_type(shape[-1]))
    # Plain writes: through a mapping, memory would grow and a full disk would be a bus error.
    with pixels_file.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for row, (image, label) in enumerate(examples):
            file.write(image.tobytes())
            summaries[row] = summarise(image, label)
    np.save(summaries_file, summaries)
