"""One black and white for all the images of a folder that have more than 8 bits a channel."""

from contextlib import suppress
from pathlib import Path

from hatchrun.data.folder.notes import Notes
from hatchrun.data.images import depth
from hatchrun.data.images.arrays import DECODER, ValueRange
from hatchrun.data.images.cache import VERSION, contents_digest, remembered
from hatchrun.data.images.decode import read_deep_values
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate, counted

FEWEST_LEVELS = 4  # an image that spans fewer of the 256 levels has lost its contents
MOST_FLATTENED = 0.25  # the fraction of such images beyond which the set is refused

# For an image with more than 8 bits: its index among the files, whether it holds floats, and the
# range of its values without outliers.
type Measured = tuple[int, bool, ValueRange | None]


def find_value_range(files: list[str], notes: Notes, data_dir: Path) -> ValueRange | None:
    """The `Geometry.value_range` for these files."""
    key = digest([VERSION, DECODER, contents_digest(data_dir, files)])
    deep = remembered(data_dir, "ranges", key, lambda: _measure(files))
    bulks = {notes.relative(files[index]): bulk for index, _, bulk in deep if bulk}
    if not bulks:
        return None
    floats = [bulk for _, is_float, bulk in deep if is_float and bulk]
    mixed = len(deep) < len(files)
    black, white = depth.choose_range(list(bulks.values()), len(floats) == len(bulks), mixed)
    if white == 65535 and floats and max(high for _, high in floats) <= 1.1:
        return None  # the set mixes 16-bit and float files, and each is on its usual scale

    step = (white - black) / 255
    flat = [path for path, (low, high) in bulks.items() if 0 < high - low < FEWEST_LEVELS * step]
    if len(flat) > MOST_FLATTENED * len(bulks):
        widest = max(bulks, key=lambda path: max(map(abs, bulks[path])))
        raise HatchrunError(
            f"The images in {notes.root} are on very different scales. {widest} runs from "
            f"{bulks[widest][0]:g} to {bulks[widest][1]:g}, and a range that holds it would leave "
            f"{counted(len(flat))} almost blank: {abbreviate(flat, 3)}. Save them all on one "
            "scale, or with 8 bits and the contrast that you want."
        )
    notes.add(
        f"In {counted(len(deep))} with more than 8 bits, {black:g} is black and {white:g} is white"
        + (". The 8-bit images are used as they are" if mixed else "")
    )
    if flat:
        notes.add(f"That range leaves {counted(len(flat))} almost blank", flat)
    return float(black), float(white)


def _measure(files: list[str]) -> list[Measured]:
    found = []
    for index, file in enumerate(files):
        with suppress(HatchrunError):  # decoding reports it
            if (values := read_deep_values(Path(file))) is not None:
                found.append((index, values.dtype.kind == "f", depth.bulk(values)))
    return found
