"""Images as uint8 arrays: built-in sets, users' folders, shifted and out-of-distribution sets."""

from hatchrun.data.benchmarks.ood import load_ood
from hatchrun.data.benchmarks.published import DATASETS, load_dataset
from hatchrun.data.benchmarks.shift import Shift, shifted
from hatchrun.data.folder.listing import FolderInfo, describe_folder, labelled_images, list_images
from hatchrun.data.folder.loading import load_folder
from hatchrun.data.images.arrays import Geometry, Images, Splits
from hatchrun.data.images.decode import read_images
from hatchrun.data.images.scan import find_images
from hatchrun.data.splitting.duplicates import find_duplicates

__all__ = [
    "DATASETS",
    "FolderInfo",
    "Geometry",
    "Images",
    "Shift",
    "Splits",
    "describe_folder",
    "find_duplicates",
    "find_images",
    "labelled_images",
    "list_images",
    "load_dataset",
    "load_folder",
    "load_ood",
    "read_images",
    "shifted",
]
