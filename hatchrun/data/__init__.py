"""Images as uint8 arrays: built-in sets, users' folders, shifted and out-of-distribution sets."""

from hatchrun.data.decode import read_images
from hatchrun.data.duplicates import find_duplicates
from hatchrun.data.folder import load_folder
from hatchrun.data.images import Geometry, Images, Splits
from hatchrun.data.listing import FolderInfo, describe_folder
from hatchrun.data.ood import load_ood
from hatchrun.data.published import DATASETS, load_dataset
from hatchrun.data.scan import find_images, labelled_images
from hatchrun.data.shift import Shift, shifted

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
    "load_dataset",
    "load_folder",
    "load_ood",
    "read_images",
    "shifted",
]
