"""Files are read as a viewer shows them."""

import itertools
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from hatchrun.data import Geometry, describe_folder, find_images, list_images, read_images
from hatchrun.data.images.decode import read_image
from hatchrun.utils.errors import HatchrunError

ORANGE = (200, 100, 50)
SMALL = Geometry(8)


def palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "shown"),
    [
        ("a.JPG", Image.new("RGB", (31, 17), ORANGE), {}, ORANGE),
        ("a.jpeg", Image.new("L", (5, 90), 70), {}, 70),
        ("a.webp", Image.new("RGB", (8, 8), ORANGE), {"lossless": True}, ORANGE),
        ("a.tif", Image.new("RGB", (1, 1), ORANGE), {}, ORANGE),
        ("cmyk.jpg", Image.new("RGB", (8, 8), ORANGE).convert("CMYK"), {}, ORANGE),
        ("palette.gif", palette_image(), {}, ORANGE),
        ("clear_palette.png", palette_image(), {"transparency": 1}, 255),
        ("clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), {}, 255),
        ("half_clear.png", Image.new("LA", (8, 8), (0, 128)), {}, 127),
        ("one_bit.png", Image.new("1", (8, 8), 1), {}, 255),
        ("deep.png", Image.new("I;16", (8, 8), 100 * 257), {}, 100),
        ("deep.tif", Image.new("I;16B", (8, 8), 100 * 257), {}, 100),
        ("deep.pgm", Image.new("I", (8, 8), 100 * 257), {}, 100),
        ("float.tif", Image.new("F", (8, 8), 0.2), {}, 51),
        ("really_png.jpg", Image.new("RGB", (8, 8), ORANGE), {"format": "PNG"}, ORANGE),
        ("strip.png", Image.new("RGB", (50_000, 1), ORANGE), {}, ORANGE),
    ],
)
def test_colours(tmp_path, name, image, options, shown):
    image.save(tmp_path / name, **options)
    pixels = read_image(tmp_path / name, SMALL)
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
    assert np.abs(pixels.astype(int) - shown).max() <= 2


def test_one_channel_is_luminance(tmp_path):
    Image.new("RGB", (8, 8), ORANGE).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", Geometry(2, 1)).tolist() == [[[124]] * 2] * 2


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_rotation(tmp_path, suffix):
    upright = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1))
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    Image.fromarray(np.rot90(upright)).save(tmp_path / f"a.{suffix}", exif=exif)
    pixels = read_image(tmp_path / f"a.{suffix}", Geometry(16, 1))
    assert np.abs(pixels[..., 0].astype(int) - upright).max() <= 4


UPRIGHT = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1))
# Its orientation can be read, but its resolution is text and not a number.
HALF_SOUND_EXIF = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 4, b"abc", 0)


def is_upright(file):
    return np.abs(read_image(file, Geometry(16, 1))[..., 0].astype(int) - UPRIGHT).max() <= 4


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
@pytest.mark.parametrize("exif", [b"garbage!!", b"II", HALF_SOUND_EXIF])
def test_damaged_exif_costs_at_most_the_orientation(tmp_path, suffix, exif):
    image = Image.fromarray(np.rot90(UPRIGHT) if exif is HALF_SOUND_EXIF else UPRIGHT)
    image.save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + exif, lossless=True)
    assert is_upright(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("suffix", ["png", "webp"])
@pytest.mark.parametrize("packed", [True, False])
def test_megabytes_of_metadata_are_no_obstacle(tmp_path, suffix, packed):
    xmp, text = f'<x tiff:Orientation="6">{" " * 2**21}</x>', PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp, zip=packed)
    text.add_text("Comment", xmp, zip=packed)
    options = {"pnginfo": text, "xmp": xmp.encode(), "icc_profile": bytes(2**21), "lossless": True}
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.rot90(UPRIGHT)).save(tmp_path / name / "0", suffix, **options)
    assert is_upright(tmp_path / "a/0")
    assert describe_folder(list_images(tmp_path)).longer_side == 16


def test_a_wrong_checksum_matters_only_in_a_pngs_picture(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "first")
    Image.fromarray(UPRIGHT).save(file := tmp_path / "a.png", pnginfo=text)
    file.write_bytes(content := file.read_bytes().replace(b"first", b"other"))
    assert is_upright(file)
    file.write_bytes(content[: content.index(b"IDAT") + 12])
    with pytest.raises(HatchrunError, match="truncated"):
        is_upright(file)


@pytest.mark.parametrize("size", [(101, 67), (40, 333), (20, 25)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resizing_agrees_with_torchvision(tmp_path, size, interpolation):
    from torchvision.transforms import InterpolationMode, functional

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    image.save(tmp_path / "a.png")
    resized = functional.resize(image, 32, InterpolationMode(interpolation))
    expected = np.asarray(functional.center_crop(resized, 28), int)
    pixels = read_image(tmp_path / "a.png", Geometry(28, 3, 28 / 32, interpolation))
    assert np.abs(pixels - expected).max() <= 1


def test_each_fault_is_named_and_the_rest_are_read_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    Image.effect_noise((64, 64), 50).save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:900])
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    (tmp_path / "empty.png").touch()
    Image.new("1", (200, 200)).save(tmp_path / "bomb.png")
    causes = {
        "cut.jpg": "truncated",
        "phone.heic": "Convert it",
        "empty.png": "an empty file",
        "bomb.png": "decompression bomb",
        "gone.png": "No such file",
    }
    paths = [tmp_path / name for name in [*causes, "good.jpg"]]
    *faults, (_, good) = read_images(paths, SMALL)
    assert [path for path, _ in faults] == paths[:-1]
    for path, fault in faults:
        assert isinstance(fault, HatchrunError)
        assert str(path) in str(fault) and causes[path.name] in str(fault)
    assert (good == read_image(paths[-1], SMALL)).all()


def test_reading_runs_only_a_little_ahead():
    numbers = itertools.count()
    results = read_images((Path(f"{n}.png") for n in numbers), SMALL)
    assert next(results)[0] == Path("0.png")
    assert next(numbers) < 100


def test_folders_are_searched_and_named_files_passed_on(tmp_path):
    for name in ["b/2.png", "b/1.PNG", "a/deep/no_suffix", "a/._1.png", "__MACOSX/a/1.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / name, "PNG")
    (tmp_path / "a/phone.HEIC").touch()
    (tmp_path / "notes.txt").write_text("P1 is the first patient")
    found = find_images([tmp_path, tmp_path / "notes.txt", tmp_path / "gone.png"])
    assert [path.relative_to(tmp_path).as_posix() for path in found] == [
        "a/deep/no_suffix",
        "a/phone.HEIC",
        "b/1.PNG",
        "b/2.png",
        "notes.txt",
        "gone.png",
    ]
