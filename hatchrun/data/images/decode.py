"""From an image file to a network's input. Training and prediction both come through here."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from hatchrun.data.images import depth, filetypes, metadata
from hatchrun.data.images.arrays import DECODER, Geometry
from hatchrun.data.images.uploads import ImageSource
from hatchrun.utils.errors import HatchrunError

# The formats that are opened. Pillow's others include documents, videos, and EPS, which runs
# Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
# Some of these extensions cannot be read. They are listed so that such files are reported, and not
# silently skipped.
PICTURE_NAME = re.compile(
    r"\.(avif|bmp|gif|jfif|jp2|jpe?g|p[bgnp]m|png|tiff?|webp"
    r"|arw|cr[23]|dcm|dng|exr|hei[cf]|jxl|nef|orf|psd|raf|rw2|svg|tga)$",
    re.IGNORECASE,
)
DRAFT_SIDE = 512  # a JPEG is decoded at 1/2, 1/4 or 1/8 of its size, down to this shorter side


@cache
def thread_count() -> int:
    import joblib  # it respects a container's CPU limit, but is slow to import

    return min(8, joblib.cpu_count())


def is_image(file: str) -> bool:
    """Whether the file has a picture's extension or, failing that, a picture's first bytes."""
    if PICTURE_NAME.search(file):
        return True
    try:
        with _open(Path(file)):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False


def _open(path: ImageSource) -> ImageFile:
    with path.open("rb") as file:
        if (start := file.read(len(metadata.PNG_SIGNATURE))) == metadata.PNG_SIGNATURE:
            return Image.open(io.BytesIO(metadata.plain_png(start + file.read())), formats=["PNG"])
    return Image.open(path if isinstance(path, Path) else path.open("rb"), formats=FORMATS)


@contextmanager
def opened(path: ImageSource) -> Iterator[ImageFile]:
    """Open an image. Any failure inside the block becomes a message that names the file."""
    try:
        with _open(path) as image:
            yield image
    except UnidentifiedImageError as error:
        raise HatchrunError(f"{path}: {filetypes.explain(path)}") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise HatchrunError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def read_image(path: ImageSource, geometry: Geometry) -> np.ndarray:
    """The picture as a viewer shows it, fitted to `geometry`: uint8 [H, W, C]."""
    return fit(_load(path, geometry, _can_draft(geometry))[0], geometry)


def read_with_original(path: ImageSource, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The result of `read_image`, and the pixels before resizing and cropping."""
    picture, values = _load(path, geometry, draft=True)
    # A 16-bit copy of an 8-bit image holds 257 times its values, and counts as the same image.
    if values is not None and values.dtype.kind != "f" and not (values % 257).any():
        values = np.broadcast_to(np.atleast_3d(values // 257), (*values.shape[:2], 3)).astype("u1")
    pixels = fit(picture, geometry) if _can_draft(geometry) else read_image(path, geometry)
    return pixels, np.asarray(picture) if values is None else values


def read_deep_values(path: ImageSource) -> np.ndarray | None:
    """The values of an image with more than 8 bits a channel. Otherwise None, without decoding."""
    with opened(path) as image:
        return _deep_values(path, image, Geometry(0, decoder=DECODER))[0]


def read_images[S: ImageSource](
    paths: Iterable[S], geometry: Geometry
) -> Iterator[tuple[S, np.ndarray | HatchrunError]]:
    """Each file with its pixels or its error, in order."""
    return read_each(partial(read_image, geometry=geometry), paths)


def read_each[S, T](
    read: Callable[[S], T], paths: Iterable[S]
) -> Iterator[tuple[S, T | HatchrunError]]:
    """Each file with the result of `read` or its error, in order. Threads read a little ahead."""

    def attempt(path: S) -> tuple[S, T | HatchrunError]:
        try:
            return path, read(path)
        except HatchrunError as error:
            return path, HatchrunError(str(error))  # without the traceback, which holds pixels

    with ThreadPoolExecutor(thread_count()) as threads:
        yield from threads.map(attempt, paths, buffersize=8 * thread_count())


def _can_draft(geometry: Geometry) -> bool:
    return geometry.decoder > 1 and geometry.size / geometry.crop <= DRAFT_SIDE


def _load(
    path: ImageSource, geometry: Geometry, draft: bool
) -> tuple[Image.Image, np.ndarray | None]:
    """The upright 8-bit RGB picture, and the file's original values if they have more bits."""
    strict = geometry.decoder > 1
    with opened(path) as image:
        if strict:
            _check_channels(image)
            if image.format != "MPO" and getattr(image, "is_animated", False):
                _check_frames(path)  # an MPO is a phone's JPEG with a preview or a depth map
        if draft:
            image.draft(None, (DRAFT_SIDE, DRAFT_SIDE))
        values, alpha = _deep_values(path, image, geometry)
        if values is None:
            return _flatten(metadata.upright(image), geometry), None
        picture = Image.fromarray(depth.to_bytes(values, geometry.value_range, strict))
        if alpha is not None and alpha.min() < 255:
            picture.putalpha(Image.fromarray(alpha))
            values = None  # the values alone would leave out the transparency
        return _flatten(picture, geometry), values


def _deep_values(
    path: ImageSource, image: ImageFile, geometry: Geometry
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The values of an image with more than 8 bits a channel, and its 8-bit alpha if it has any."""
    if not (depth.is_deep_grey(image) or (geometry.decoder > 1 and depth.is_deep_colour(image))):
        return None, None
    values = depth.read_values(path, image)
    if image.mode == "RGBA":
        return values[..., :3], (values[..., 3] >> 8).astype(np.uint8)
    # Earlier decoders read such a file as its negative, and an ensemble may have learnt those.
    # Decoder 2 has a `value_range` if its training images had more than 8 bits.
    may_know_negatives = geometry.decoder == 1 or (geometry.decoder == 2 and geometry.value_range)
    if depth.is_negative(image) and not may_know_negatives:
        values = depth.full_scale(values)[1] - values
    return values, None


def _check_channels(image: ImageFile) -> None:
    channels = getattr(image, "tag_v2", {}).get(277, 1)  # a TIFF's SamplesPerPixel
    if channels > len(image.getbands()):
        raise ValueError(
            f"it has {channels} channels, and only {len(image.getbands())} would be used. "
            "Save the 1 or 3 channels that matter."
        )


def _check_frames(path: ImageSource) -> None:
    """Refuse a file with several different pages or frames.

    Later pages are allowed if they are smaller previews, as in a pyramid TIFF, or repeat the first.
    """
    with _open(path) as image:

        def contents() -> bytes:
            return (image if depth.is_deep_grey(image) else image.convert("RGBA")).tobytes()

        area, first = image.width * image.height, contents()
        for index in range(1, count := getattr(image, "n_frames", 1)):
            image.seek(index)
            preview_or_mask = getattr(image, "tag_v2", {}).get(254, 0) & 0b101  # NewSubfileType
            if (
                not preview_or_mask
                and 2 * image.width * image.height > area
                and contents() != first
            ):
                raise ValueError(
                    f"it has {count} pages or frames, and only the first would be used. Save "
                    "each as an image of its own, in one subfolder, or combine them into one."
                )


def _flatten(image: Image.Image, geometry: Geometry) -> Image.Image:
    """RGB, with white behind whatever is transparent, unless that would hide the picture."""
    if image.has_transparency_data:
        image, background = image.convert("RGBA"), "white"
        alpha = image.getchannel("A")
        if geometry.decoder > 1 and alpha.getextrema() != (255, 255):
            visible = image.convert("L").histogram(mask=alpha)
            if not any(visible):  # an alpha channel that was never filled in
                return image.convert("RGB")
            if sum(visible[240:]) > 0.9 * sum(visible):  # a white shape
                background = "black"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == "RGB" else image.convert("RGB")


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
    if image.mode != (mode := "L" if geometry.channels == 1 else "RGB"):
        image = image.convert(mode)
    image = image.resize((size, size), Image.Resampling[geometry.interpolation.upper()], box)
    return np.array(image).reshape(geometry.shape)


def from_array(pixels: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Fit uint8 [H, W, C] pixels to `geometry`, exactly as the same picture in a file would be."""
    if pixels.shape == geometry.shape and geometry.crop == 1:
        return pixels
    return fit(_flatten(to_pillow(pixels), geometry), geometry)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
