"""From an image file to a network's input. Training and prediction both come through here."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hatchrun.data.images import Geometry
from hatchrun.utils.errors import HatchrunError

# Pillow knows more, but among them are documents, videos, and EPS, which runs Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
# Some of these cannot be read. They are pictures all the same, and must not be skipped in silence.
PICTURE_NAME = re.compile(
    r"\.(avif|bmp|gif|jfif|jp2|jpe?g|p[bgnp]m|png|tiff?|webp"
    r"|arw|cr[23]|dcm|dng|exr|hei[cf]|jxl|nef|orf|psd|raf|rw2|svg|tga)$",
    re.IGNORECASE,
)
THREADS = min(8, os.cpu_count() or 1)


def is_image(file: str) -> bool:
    """Judged by the name or, where that says nothing, by the first bytes."""
    if PICTURE_NAME.search(file):
        return True
    try:
        with Image.open(file, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def read_image(path: Path, geometry: Geometry) -> np.ndarray:
    """The picture as a viewer shows it, fitted to `geometry`: uint8 [H, W, C]."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            ImageOps.exif_transpose(image, in_place=True)
            flat = _flatten(image)
    except UnidentifiedImageError as error:
        raise HatchrunError(
            f"{path}: damaged, or not in a format that can be read. Convert it to JPEG or PNG."
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise HatchrunError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return fit(flat, geometry)


def read_images(
    paths: Iterable[Path], geometry: Geometry
) -> Iterator[tuple[Path, np.ndarray | HatchrunError]]:
    """Each file with its pixels or its fault, in order. Threads read a bounded way ahead."""

    def attempt(path: Path) -> tuple[Path, np.ndarray | HatchrunError]:
        try:
            return path, read_image(path, geometry)
        except HatchrunError as error:
            return path, HatchrunError(str(error))  # without the traceback, which holds pixels

    ahead: deque[Future[tuple[Path, np.ndarray | HatchrunError]]] = deque()
    with ThreadPoolExecutor(THREADS) as threads:
        for path in paths:
            ahead.append(threads.submit(attempt, path))
            if len(ahead) > 8 * THREADS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _flatten(image: Image.Image) -> Image.Image:
    """Eight bits a channel, RGB, with white behind whatever is transparent."""
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these, not scale
        white = 1 if image.mode == "F" else 65535
        scaled = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
        if scaled.min() < -25 or scaled.max() > 280:  # more than a resampling's overshoot
            raise ValueError(
                f"its values are not between 0 and {white}. Save it with 8 or 16 bits."
            )
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fit(image: Image.Image, geometry: Geometry) -> np.ndarray:
    """Resize the shorter side and cut out the centre, rounding as torchvision does."""
    size = geometry.size
    shorter = int(size / geometry.crop + 1e-6)
    width, height = (
        shorter if geometry.squash else x * shorter // min(image.size) for x in image.size
    )
    left, top = round((width - size) / 2), round((height - size) / 2)
    # Only the centre is resized: all of a long thin strip could fill the memory.
    box = (
        left * image.width / width,
        top * image.height / height,
        (left + size) * image.width / width,
        (top + size) * image.height / height,
    )
    image = image.convert("L" if geometry.channels == 1 else "RGB")
    image = image.resize((size, size), Image.Resampling[geometry.interpolation.upper()], box)
    return np.array(image).reshape(geometry.shape)


def from_array(pixels: np.ndarray, geometry: Geometry) -> np.ndarray:
    """uint8 [H, W, C], treated as the same picture in a file would be."""
    if pixels.shape == geometry.shape and geometry.crop == 1:
        return pixels
    return fit(_flatten(to_pillow(pixels)), geometry)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
