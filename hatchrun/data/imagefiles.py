"""A list of labelled image files, decoded into the cache."""

from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import numpy as np

from hatchrun.data.cache import cached, stamp
from hatchrun.data.decode import read_images
from hatchrun.data.images import Geometry
from hatchrun.data.pool import Pool
from hatchrun.data.scan import abbreviate
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest


class UnreadableImages(HatchrunError):
    """Some files could not be decoded."""


def entry_name(use: str, folder: Path, geometry: Geometry) -> str:
    """A user's folder has one cache entry for each use and geometry, replaced when it changes."""
    return f"{use}-{digest([str(folder.resolve()), astuple(geometry)])}"


def decode_files(
    root: Path, files: list[tuple[str, int]], geometry: Geometry, data_dir: Path, name: str
) -> Pool:
    source = [stamp(root, (file for file, _ in files)), [y for _, y in files], astuple(geometry)]
    shape = (len(files), *geometry.shape)
    return cached(data_dir, name, source, shape, examples(root, files, geometry))


def examples(
    root: Path, files: list[tuple[str, int]], geometry: Geometry
) -> Iterator[tuple[np.ndarray, int]]:
    """Every file is tried before the error is raised, so that one run finds them all."""
    faults = []
    results = read_images((Path(file) for file, _ in files), geometry)
    for (_, result), (_, label) in zip(results, files, strict=True):
        if isinstance(result, HatchrunError):
            faults.append(str(result))
        else:
            yield result, label
    if faults:
        raise UnreadableImages(
            f"{len(faults):,} of the images in {root} cannot be read. Replace or remove them:\n  "
            + abbreviate(faults, 50, "\n  ")
        )
