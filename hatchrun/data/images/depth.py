"""Images with more than 8 bits a channel: reading their values, and choosing black and white."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, EXTRASAMPLES, PHOTOMETRIC_INTERPRETATION

from hatchrun.data.images import metadata
from hatchrun.data.images.arrays import ValueRange
from hatchrun.data.images.uploads import ImageSource

WHITE_IS_ZERO, RGB = 0, 2  # values of a TIFF's PhotometricInterpretation
PREMULTIPLIED = 1  # a value of its ExtraSamples


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_deep_colour(image: ImageFile) -> bool:
    """Whether Pillow would drop the lower byte of each value.

    Call it before the image is loaded.
    """
    if is_deep_grey(image):
        return False
    if image.format == "PNG":
        return any(";16" in str(tile.args) for tile in image.tile)
    tags = getattr(image, "tag_v2", {})
    is_plain = PREMULTIPLIED not in tags.get(EXTRASAMPLES, ())
    is_rgb = tags.get(PHOTOMETRIC_INTERPRETATION) == RGB
    return is_rgb and is_plain and 16 in tags.get(BITSPERSAMPLE, ())


def is_negative(image: Image.Image) -> bool:
    """Whether the file says that 0 is white. Pillow heeds that only up to 8 bits."""
    return getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO


def read_values(path: ImageSource, image: ImageFile) -> np.ndarray:
    """The upright values: [H, W] for grey, or [H, W, C] with the channels of `image.mode`."""
    if image.format == "TIFF":
        import tifffile

        with path.open("rb") as stream, tifffile.TiffFile(stream) as file:
            page = file.pages.first
            values = page.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, -1) if page.axes[0] == "S" else values  # separate planes
    elif is_deep_grey(image):
        values = np.asarray(image)
    else:
        import imagecodecs

        values = imagecodecs.png_decode(metadata.plain_png(path.read_bytes()))
        values = values[..., [0, 0, 0, 1]] if values.shape[-1] == 2 else values  # grey and alpha
    # Use one float type and one integer type, so that equal values compare equal whatever the
    # file's format.
    values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
    if values.ndim == 3:
        values = values[..., : len(image.getbands())]
    if (turn := metadata.turn_of(image)) is None:
        return values
    # Pillow cannot hold these values, so it turns an image of their positions instead.
    height, width = values.shape[:2]
    positions = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    return values.reshape(-1, *values.shape[2:])[np.asarray(positions.transpose(turn))]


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
