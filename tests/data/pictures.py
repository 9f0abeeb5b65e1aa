"""Synthetic images and folders for the tests of users' data."""

import io

import numpy as np
from PIL import Image, ImageEnhance

from hatchrun.data import Geometry, list_images, load_folder


def scene(number, size=16):
    """Smooth patches of random colour. Different numbers give unrelated pictures."""
    patches = np.random.default_rng(number).integers(30, 226, (5, 5, 3), np.uint8)
    return Image.fromarray(patches).resize((size, size), Image.Resampling.BICUBIC)


def edited(image, seed):
    """Resized, turned or flipped, brightened and saved as JPEG."""
    rng = np.random.default_rng(seed)
    image = image.resize((int(image.width * rng.uniform(1, 1.5)),) * 2)
    image = image.transpose(Image.Transpose(rng.integers(7)))
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return Image.open(file)


def write(root, images):
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(root / name)
    return root


def write_scenes(root, names):
    return write(root, {name: scene(number) for number, name in enumerate(names)})


def load(root, geometry=None, labels=None, columns=None, **options):
    listing = list_images(root, labels, columns)
    return load_folder(listing, geometry or Geometry(16), root.parent / "cache", **options)


def each_split(splits):
    return splits.train, splits.tuning, splits.conformal, splits.test


def digests(splits):
    return splits.classes, [split.digest for split in each_split(splits)]


def kept_apart(splits, name_of):
    """Whether every split has images, and no `name_of(path)` is in two splits."""
    names = [set(map(name_of, split.paths)) for split in each_split(splits)]
    return all(names) and sum(map(len, names)) == len(set.union(*names))
