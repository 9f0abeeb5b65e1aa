"""Images as uint8 arrays: built-in sets, users' folders, and shifted and foreign test sets."""

from hatchrun.data.decode import read_image, read_images
from hatchrun.data.images import Geometry, Images, Splits
from hatchrun.data.published import DATASETS, load_dataset
from hatchrun.data.scan import find_images, labelled_images

__all__ = [
    "DATASETS",
    "Geometry",
    "Images",
    "Splits",
    "find_images",
    "labelled_images",
    "load_dataset",
    "read_image",
    "read_images",
]
