"""Of an image file's metadata only the orientation is used, so no fault in the rest matters."""

import re
import struct
import zlib
from contextlib import suppress

from PIL import ExifTags, Image, PngImagePlugin

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The optional chunks that are part of the picture: its transparency, and an animation's frames.
PICTURE_CHUNKS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")
# What turns an image upright, for each EXIF orientation that needs it.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What turns the image upright. As in a viewer, nothing does if its EXIF is damaged."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # Pillow's parser raises many kinds
        return None


def upright(image: Image.Image) -> Image.Image:
    image.load()  # first, since Pillow turns a TIFF itself as it loads it
    return image if (turn := turn_of(image)) is None else image.transpose(turn)


def plain_png(content: bytes) -> bytes:
    """A PNG file with only its picture and its orientation.

    Pillow refuses a whole file if any other chunk is damaged, or unpacks to more than 1 MB.
    """
    position, view = len(PNG_SIGNATURE), memoryview(content)
    pieces: list[bytes | memoryview] = [PNG_SIGNATURE]
    while position + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, position)
        chunk = view[position : (position := position + 12 + length)]
        if not kind[:1].islower() or kind in PICTURE_CHUNKS:
            pieces.append(chunk)
        elif kind == b"eXIf":
            pieces.append(_chunk(kind, bytes(chunk[8:-4])))  # with a checksum that is right
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            with suppress(ValueError, zlib.error):
                pieces.append(_orientation_text(kind, bytes(chunk[8:-4])))
        if kind == b"IEND":
            break
    return b"".join(pieces)


def _orientation_text(kind: bytes, body: bytes) -> bytes:
    """A plain chunk with the start of this text if it holds EXIF or XMP, and otherwise nothing."""
    keyword, text = body.split(b"\0", 1)
    if not re.search(b"exif|xmp", keyword):
        return b""
    most = PngImagePlugin.MAX_TEXT_CHUNK
    is_packed = kind == b"zTXt" or (kind == b"iTXt" and text[:1] != b"\0")
    if kind == b"iTXt":
        _language, _translated_keyword, text = text[2:].split(b"\0", 2)
    elif kind == b"zTXt":
        text = text[1:]
    text = zlib.decompressobj().decompress(text, most) if is_packed else text[:most]
    return _chunk(b"tEXt", keyword + b"\0" + text)


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
