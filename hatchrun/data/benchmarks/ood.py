"""Images from elsewhere, for out-of-distribution scores."""

from pathlib import Path

import numpy as np

from hatchrun.data.benchmarks.published import DATASETS, SOURCES
from hatchrun.data.folder.loading import check_cache_is_outside
from hatchrun.data.images.arrays import Geometry, Images
from hatchrun.data.images.cache import VERSION, gather
from hatchrun.data.images.decode import from_array
from hatchrun.data.images.files import decode_files, entry_name
from hatchrun.data.images.scan import walk
from hatchrun.utils.errors import HatchrunError, suggest
from hatchrun.utils.files import digest


def load_ood(
    name_or_path: str | Path, geometry: Geometry, data_dir: Path, subset: int | None = None
) -> Images:
    """A built-in set's test images, or all the images under a folder. Every label is 0."""
    if isinstance(name_or_path, str) and name_or_path in SOURCES:
        test = SOURCES[name_or_path].load(data_dir, "test")[1].shortened(subset).images()
        fitted = (from_array(test[i], geometry) for i in range(len(test)))
        pixels = gather(data_dir, (len(test), *geometry.shape), fitted)
        name = digest([VERSION, test.digest, geometry.key])
        return Images(pixels, np.arange(len(test)), np.zeros_like(test.labels), name)

    folder = Path(name_or_path).expanduser()
    if not folder.is_dir():
        raise HatchrunError(
            f"ood={name_or_path} is neither a data set nor a folder. "
            + suggest(str(name_or_path), DATASETS)
        )
    check_cache_is_outside(folder, data_dir)
    files = [(file, 0) for file in walk(folder)]
    if not files:
        raise HatchrunError(f"ood={name_or_path} has no images. Name a folder that has some.")
    pool = decode_files(folder, files, geometry, data_dir, entry_name("ood", folder, geometry))
    # The images are sorted by their contents, so that file names do not choose the subset.
    return pool.take(pool.hashes.argsort(kind="stable")).shortened(subset).images()
