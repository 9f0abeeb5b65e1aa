"""A file's bytes give what the file gives."""

import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import hatchrun

SAVED = Path(__file__).parents[1] / "fixtures/format-2/run/ensemble"


def test_bytes_and_open_files_are_decoded_as_files_are(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    Image.fromarray(pixels).save(tmp_path / "b.png")
    tifffile.imwrite(tmp_path / "c.tif", pixels.astype(np.uint16) * 257)
    ensemble, files = hatchrun.load(SAVED), sorted(tmp_path.iterdir())
    expected, (a, b, c) = ensemble.predict(files).probs, (file.read_bytes() for file in files)
    for given in ([a, b, c], (bytearray(a), files[1], io.BytesIO(c))):
        torch.testing.assert_close(ensemble.predict(given).probs, expected, rtol=0, atol=0)
    with files[0].open("rb") as file:
        for given in (a, memoryview(a), file):
            torch.testing.assert_close(ensemble.predict(given).probs, expected[:1])
    for given, message in [([b, b"<html>"], "image 1: it is an HTML page"), (b"", "empty")]:
        with pytest.raises(hatchrun.HatchrunError, match=message):
            ensemble.predict(given)
