"""The training images that are nearest to new ones, as far as they are still on disk."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hatchrun.data import find_images
from hatchrun.data.images.decode import read_each, read_image
from hatchrun.inference.inputs import stacked
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.traits import hashes_of, name_hash
from hatchrun.report.details import thumbnail
from hatchrun.utils.errors import HatchrunError

SHOWN, THUMBNAIL = 4, 96
_AT_ONCE = 256


class Neighbour(NamedTuple):
    path: str | None  # None if the image is no longer in the training images' folder
    label: str
    similarity: float  # the cosine, in the features that the first member's last layer reads


def nearest(
    ensemble: Predictor, features: np.ndarray, folder: Path | None
) -> tuple[list[list[Neighbour]], dict[str, str]]:
    """Each input's neighbours, the nearest first, and a thumbnail for each of their paths."""
    seen = ensemble.seen
    if not (seen and (gallery := seen.gallery)):
        return [[] for _ in features], {}
    training, count = _unit(gallery.features.astype(np.float32)), min(SHOWN, len(gallery.names))
    rows, similarities = [], []
    for start in range(0, len(features), _AT_ONCE):
        cosines = _unit(features[start : start + _AT_ONCE]) @ training.T
        best = np.argpartition(-cosines, count - 1)[:, :count]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(cosines, best, 1)), 1)
        rows += best.tolist()
        similarities += np.take_along_axis(cosines, best, 1).tolist()
    found = _on_disk(ensemble, {row for each in rows for row in each}, folder)
    paths, labels = (
        {row: x[0] for row, x in found.items()},
        ensemble.target.text(gallery.targets, ensemble.names),
    )
    neighbours = [
        [Neighbour(paths.get(row), labels[row], cosine) for row, cosine in zip(*pair, strict=True)]
        for pair in zip(rows, similarities, strict=True)
    ]
    return neighbours, dict(found.values())


def _on_disk(
    ensemble: Predictor, rows: set[int], folder: Path | None
) -> dict[int, tuple[str, str]]:
    """The path and a thumbnail of each of these training images that is still there.

    A file must have the same name and the same pixels, but may have moved to another subfolder.
    """
    seen, geometry = ensemble.seen, ensemble.manifest.geometry
    assert seen and seen.gallery and geometry
    if not (folder and folder.is_dir()):
        return {}
    names = set(seen.gallery.names[sorted(rows)].tolist())
    wanted = defaultdict(list)
    for row in rows:
        wanted[int(seen.known.hashes[row])].append(row)

    def read(path: Path) -> tuple[list[int], str]:
        pixels = read_image(path, geometry)
        matching = wanted.get(int(hashes_of(stacked([pixels]))[0]), [])
        return matching, thumbnail(pixels, THUMBNAIL) if matching else ""

    files = (x for x in find_images([folder], lambda _: None) if name_hash(x.name) in names)
    results = ((path, x) for path, x in read_each(read, files) if not isinstance(x, HatchrunError))
    return {row: (str(path), picture) for path, (matching, picture) in results for row in matching}


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)
