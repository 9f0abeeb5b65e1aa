"""Synthetic images and folders for the tests of users' data."""

import io

import numpy as np
from PIL import Image, ImageEnhance

from hatchrun.data import Geometry, load_folder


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


def load(root, geometry=None, **options):
    return load_folder(root, geometry or Geometry(16), root.parent / "cache", **options)


def parts(splits):
    return splits.train, splits.tuning, splits.conformal, splits.test


def digests(splits):
    return splits.classes, [part.digest for part in parts(splits)]


def kept_apart(splits, name_of):
    """Whether every part has images, and no `name_of(path)` is in two parts."""
    names = [set(map(name_of, part.paths)) for part in parts(splits)]
    return all(names) and sum(map(len, names)) == len(set.union(*names))
