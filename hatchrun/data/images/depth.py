"""Images with more than 8 bits a channel: reading their values, and choosing black and white."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.ImageFile import ImageFile

from hatchrun.data.images.arrays import ValueRange


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_deep_colour(image: ImageFile) -> bool:
    """Whether Pillow would drop the lower byte of each value.

    Call it before the image is loaded.
    """
    if is_deep_grey(image) or not image.tile or image.format not in ("PNG", "TIFF"):
        return False
    tags = getattr(image, "tag_v2", {})
    if tags.get(284) == 2 and 16 in tags.get(258, ()):  # PlanarConfiguration, BitsPerSample
        raise ValueError("it has 16-bit colour in separate planes. Save it interleaved, or as PNG.")
    return bool(re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", _raw_mode(image.tile[0].args)))


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def colour_values(path: Path, upper: Image.Image) -> np.ndarray:
    """The 16-bit colour values, as uint16 [H, W, 3].

    Pillow decodes only the upper bytes, which `upper` holds. Decoding the file again in the
    opposite byte order gives the lower bytes.
    """
    with Image.open(path) as lower:
        mode = _raw_mode(lower.tile[0].args)
        # Pillow has no byte-swapped mode for grey with alpha, so all four bytes are read as RGBA.
        grey = mode.startswith("LA")
        little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
        swapped = "RGBA" if grey else mode[:-1] + ("B" if little else "L")
        lower.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if type(tile.args) is tuple else swapped)
            for tile in lower.tile
        ]
        ImageOps.exif_transpose(lower, in_place=True)
        lower_bytes = np.asarray(lower)[..., [1, 1, 1] if grey else [0, 1, 2]]
    return np.asarray(upper)[..., :3].astype(np.uint16) * 256 + lower_bytes


def full_scale(values: np.ndarray) -> ValueRange:
    """The values of black and white, judging by the number type alone."""
    return 0, 1 if values.dtype.kind == "f" else 65535


def bulk(values: np.ndarray) -> ValueRange | None:
    """The range of an image without hot pixels and "no data" fill. None if it is constant."""
    values = values[np.isfinite(values)]
    if not values.size or (low := values.min()) == (high := values.max()):
        return None
    inner = values[(values > low) & (values < high)]
    values = inner if inner.size and inner.min() < inner.max() else values
    values = values[:: values.size // 2**18 + 1]
    return (
        float(np.quantile(values, 0.001, method="higher")),
        float(np.quantile(values, 0.999, method="lower")),
    )


def choose_range(bulks: Sequence[ValueRange], floats: bool, mixed: bool) -> ValueRange:
    """The values of black and white for all the deep images of a set, given the `bulk` of each.

    The range is that of the smallest bit depth that holds the values, if they fill half of it or if
    the set is `mixed` with 8-bit images, which the deep images should resemble. Otherwise it is the
    values' range, with a margin.
    """
    low, high = min(low for low, _ in bulks), max(high for _, high in bulks)
    white = 1 if floats and high <= 1.1 else 2 ** max(int(max(high, 0)).bit_length(), 8) - 1
    if low >= -0.1 * white and (mixed or high - low >= white / 2):
        return 0, white
    margin = (high - low) / 8 or 1  # room for highlights, and for images that are predicted later
    return low - margin, high + margin


def to_bytes(values: np.ndarray, value_range: ValueRange | None, strict: bool) -> np.ndarray:
    """Scale to uint8. With `strict`, refuse an image on another scale than the training images."""
    black, white = value_range or full_scale(values)
    with np.errstate(over="ignore"):  # "no data" is often the most negative float
        scaled = (np.nan_to_num(values.astype(np.float32), nan=black) - black) * (
            255 / (white - black)
        )
    if value_range is None:
        if scaled.min() < -25 or scaled.max() > 280:  # more than a resampling's overshoot
            raise ValueError(
                f"its values are not between 0 and {white}. Save it with 8 or 16 bits."
            )
        if strict and white > 1 and 0 < values.max() < 2**12:
            raise ValueError(
                f"its 16-bit values only reach {values.max()}, so it would look black beside "
                "the 8-bit training images. Save it with 8 bits, as those are."
            )
    elif scaled.min() < -255 or scaled.max() > 510:
        low, high = bulk(values) or value_range
        if low < 2 * black - white or high > 2 * white - black:
            raise ValueError(
                f"its values run from {low:g} to {high:g}, and the training images' from "
                f"{black:g} to {white:g}. Save it on their scale."
            )
    return scaled.round().clip(0, 255).astype(np.uint8)
