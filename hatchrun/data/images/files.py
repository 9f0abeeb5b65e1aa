"""A list of labelled image files, decoded into the cache."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hatchrun.data.images import decode
from hatchrun.data.images.arrays import Geometry
from hatchrun.data.images.cache import Example, cached, contents_digest
from hatchrun.data.images.pool import Pool
from hatchrun.data.splitting import duplicates
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate


class UnreadableImages(HatchrunError):
    """Some files could not be decoded."""


def entry_name(use: str, folder: Path, geometry: Geometry) -> str:
    """The name of the cache entry for a user's folder. It does not depend on the folder's files."""
    return f"{use}-{digest([str(folder.resolve()), replace(geometry, value_range=None).key])}"


def decode_files(
    root: Path,
    files: list[tuple[str, int]],
    geometry: Geometry,
    data_dir: Path,
    name: str,
    fingerprints: bool = False,
) -> Pool:
    """Decode the files into the cache.

    `fingerprints` adds one to each image, to find duplicates.
    """
    paths = [file for file, _ in files]
    contents = contents_digest(data_dir, paths)
    source = [contents, [label for _, label in files], geometry.key]
    source += [[duplicates.VERSION]] if fingerprints else []

    def decoded() -> Iterator[Example]:
        yield from examples(root, files, geometry, fingerprints)
        if contents_digest(data_dir, paths) != contents:  # the pixels may not be those of the key
            raise HatchrunError(
                f"The images in {root} changed while they were being read. Try again once they "
                "have all been written."
            )

    return cached(data_dir, name, source, (len(files), *geometry.shape), decoded(), fingerprints)


def examples(
    root: Path, files: list[tuple[str, int]], geometry: Geometry, fingerprints: bool = False
) -> Iterator[Example]:
    """Decode each file. Errors are raised together at the end, so that one run reports them all."""

    def read(path: Path) -> tuple[Any, ...]:
        if not fingerprints:
            return (decode.read_image(path, geometry),)
        pixels, original = decode.read_with_original(path, geometry)
        return pixels, duplicates.fingerprint(original)

    faults = []
    results = decode.read_each(read, (Path(file) for file, _ in files))
    for (_, result), (_, label) in zip(results, files, strict=True):
        if isinstance(result, HatchrunError):
            faults.append(str(result))
        else:
            yield result[0], label, *result[1:]
    if faults:
        raise UnreadableImages(
            f"{len(faults):,} of the images in {root} cannot be read. Replace or remove them:\n  "
            + abbreviate(faults, 50, "\n  ")
        )
