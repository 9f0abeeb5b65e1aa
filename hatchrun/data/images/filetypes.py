"""Saying what a file is, when it has a picture's name but cannot be read as one."""

import re

from hatchrun.data.images.uploads import ImageSource

CONVERT = "Convert it to JPEG or PNG."
DOWNLOAD = "The download probably failed: fetch it again."
# What the file starts with, what it then is, and what to do.
SIGNATURES = [
    (rb"\Z", "an empty file", "Copy or download it again."),
    (rb"\0+\Z", "filled with zeros at the start", "Copy or download it again."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the image."),
    (rb"(\.\./)*\.git/annex/|/annex/objects/", "a git-annex pointer", "Run `git annex get`."),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(?!!doctype html|html).*<svg|\s*<svg", "an SVG drawing", CONVERT),
    (rb"(?i)(\xef\xbb\xbf)?\s*(<.*)?<(!doctype html|html|head|body)", "an HTML page", DOWNLOAD),
    (rb"\s*<\?xml", "an XML document", DOWNLOAD),
    (rb'\s*[{\[]\s*["{]', "JSON text", DOWNLOAD),
    (rb"%PDF", "a PDF document", CONVERT),
    (rb"%!PS", "a PostScript document", CONVERT),
    (rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", "a HEIC photo", CONVERT),
    (rb"....ftypcrx|II\*\0....CR|FUJIFILMCCD|IIRO|IIU\0", "a camera raw file", CONVERT),
    (rb"....ftyp(?!avi[fs])|RIFF....AVI|\x1aE\xdf\xa3", "a video", "Save its frames as images."),
    (rb".{128}DICM", "a DICOM file", "Convert it to 16-bit PNG."),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL image", CONVERT),
    (rb"8BPS", "a Photoshop document", CONVERT),
    (rb"v/1\x01", "an OpenEXR image", CONVERT),
    (rb"\x93NUMPY", "a NumPy array", CONVERT),
    (rb"PK\x03\x04|\x1f\x8b|Rar!|7z\xbc\xaf", "a compressed archive", "Unpack it."),
    (rb"\0\x05\x16\x07", "a macOS metadata file", "Delete it."),
    (
        rb"II[*+]\0|MM\0[*+]",
        "a TIFF that is damaged, or has channels or a number type that cannot be read",
        "Save it with 1 or 3 channels of 8 or 16 bits.",
    ),
    (rb"[\t\n\r -~]+\Z", "plain text", "Replace it with the image."),
]


def explain(path: ImageSource) -> str:
    """Why `path` was not recognised as an image, and what to do about it."""
    with path.open("rb") as file:
        start = file.read(512)
    for signature, kind, remedy in SIGNATURES:
        if re.match(signature, start, re.DOTALL):
            return f"it is {kind}. {remedy}"
    return f"damaged, or not in a format that can be read. {CONVERT}"
