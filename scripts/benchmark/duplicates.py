"""How well the search for duplicates works on real images with planted copies, and how fast.

python scripts/benchmark/duplicates.py mnist cifar10 photos/ --data-dir data
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from hatchrun.data import DATASETS, find_images, load_dataset
from hatchrun.data.images.decode import to_pillow
from hatchrun.data.splitting.duplicates import FINGERPRINT, cluster, fingerprint

EDITS = ("re-saved", "resized", "turned", "brightened", "all four")


def edited(image: Image.Image, edit: str, rng: np.random.Generator) -> Image.Image:
    if edit in ("resized", "all four"):  # a small image is not shrunk below 20 pixels
        scale = rng.uniform(np.clip(20 / min(image.size), 0.5, 1), 1.5)
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, Image.Resampling(rng.integers(1, 4)))
    if edit in ("turned", "all four"):
        image = image.transpose(Image.Transpose(rng.integers(7)))
    if edit in ("brightened", "all four"):
        image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.7, 1.3))
    if edit in ("re-saved", "all four"):
        image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(60, 96)))
        image = Image.open(file)
    return image


def read(name: str, data_dir: Path) -> list[Image.Image]:
    """A folder's images, or the training images of built-in sets joined by `+`."""
    if not set(name.split("+")) <= set(DATASETS):
        return [Image.open(file).convert("RGB") for file in find_images([Path(name)])]
    return [
        to_pillow(x) for each in name.split("+") for x in load_dataset(each, data_dir, 0).train[:]
    ]


def measure(images: list[Image.Image], copies: int) -> str:
    rng, count = np.random.default_rng(0), len(images)
    sources = rng.choice(count, min(copies, count), replace=False)
    edits = np.resize(EDITS, len(sources))
    planted = [edited(images[i], edit, rng) for i, edit in zip(sources, edits, strict=True)]
    prints = np.fromiter((fingerprint(np.asarray(x)) for x in images + planted), FINGERPRINT)
    start = time.process_time()
    clusters = cluster(prints)
    seconds = time.process_time() - start
    found = clusters[sources] == clusters[count:]
    # Counted as wrong, although a real set has some duplicates of its own.
    merged = np.bincount(clusters[:count])[clusters[:count]] > 1
    by_edit = ", ".join(f"{edit} {found[edits == edit].mean():.1%}" for edit in EDITS)
    return (
        f"{count:,} images, {found.mean():.1%} of {len(sources):,} copies found ({by_edit}), "
        f"{merged.mean():.2%} of the images merged, {seconds:.1f} CPU seconds"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", help="folders, or built-in sets such as mnist+cifar10")
    parser.add_argument("--copies", type=int, default=2000)
    parser.add_argument("--data-dir", type=Path, default="data")
    options = parser.parse_args()
    for name in options.sets:
        print(f"{name}: {measure(read(name, options.data_dir), options.copies)}", flush=True)
