"""What tells the classes apart reaches the network, or the file is refused."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from pictures import digests, load, scene, write
from PIL import Image

from hatchrun.data import Geometry
from hatchrun.data.images.decode import DECODER, read_deep_values, read_image
from hatchrun.utils.errors import HatchrunError

OLD, NEW = Geometry(16), Geometry(16, decoder=DECODER)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "scans"


def grey(number):
    return np.asarray(scene(number).convert("L"), np.float64)


def write_tiffs(root, convert, count=20):
    for number in range(count):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        values = convert(grey(number))
        kind = "rgb" if values.ndim == 3 else "minisblack"
        tifffile.imwrite(root / "ab"[number % 2] / f"{number}.tif", values, photometric=kind)
    return root


def with_corner(values, fill, size):
    values[:size, :size] = fill
    return values


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: (x * 4).astype(np.uint16),
        lambda x: (x * 16).astype(">u2"),
        lambda x: (x * 2 + 29_000).astype(np.uint16),
        lambda x: (x * 8 - 1000).astype(np.int16),
        lambda x: (x * 2**24).astype(np.uint32),
        lambda x: (x * -1000).astype(np.int32) + 10**5,
        lambda x: x.astype(np.float32),
        lambda x: (x * 1e-6).astype(np.float32),
        lambda x: np.dstack([x * 4] * 3).astype(np.uint16),
        lambda x: with_corner(x * 4, 65535, 1).astype(np.uint16),
        lambda x: with_corner(x, -3.4e38, 4).astype(np.float32),
        lambda x: with_corner(x, np.nan, 4).astype(np.float32),
    ],
)
def test_deep_values_get_one_range_that_preserves_their_detail(root, convert):
    splits = load(write_tiffs(root, convert))
    truth = np.stack([grey(int(path[2:-4])) for path in splits.train.paths])[:, 4:]
    decoded = splits.train[:][:, 4:, :, 0]
    assert abs(np.corrcoef(truth.ravel(), decoded.ravel())[0, 1]) > 0.999
    assert np.ptp(decoded) > 150
    assert (read_image(root / splits.test.paths[0], splits.geometry) == splits.test[0]).all()
    assert load(root).geometry == splits.geometry


def test_sixteen_bit_copies_equal_the_eight_bit_images(tmp_path):
    images = {f"{'ab'[n % 2]}/{n}.png": grey(n).astype(np.uint8) for n in range(20)}
    deep = {name: x.astype(np.uint16) * 257 for name, x in images.items()}
    assert digests(load(write(tmp_path / "16", deep))) == digests(
        load(write(tmp_path / "8", images))
    )


def test_deep_images_among_eight_bit_ones_are_scaled_by_their_bit_depth(root):
    write_tiffs(root, lambda x: (x * 4 + 2100).astype(np.uint16))
    splits = load(write(root, {"a/plain.png": scene(99)}))
    assert splits.geometry.value_range == (0, 4095)
    assert (read_image(root / "a/plain.png", splits.geometry) == scene(99)).all()


def test_scales_that_no_range_suits_are_refused(root):
    write_tiffs(root, lambda x: x.astype(np.uint16))
    with pytest.raises(HatchrunError, match=r"different scales\. a/wide\.png"):
        load(write(root, {"a/wide.png": (grey(50) * 250).astype(np.uint16)}))


def test_a_new_image_on_another_scale_is_refused_but_not_by_an_old_ensemble(tmp_path):
    write(tmp_path, {f"{k}.png": (grey(0) * k).astype(np.uint16) for k in (4, 257)})
    assert np.abs(read_image(tmp_path / "4.png", OLD)[..., 0] - grey(0) * 4 / 257).max() <= 0.5
    with pytest.raises(HatchrunError, match="would look black"):
        read_image(tmp_path / "4.png", NEW)
    with pytest.raises(HatchrunError, match="from 0 to 1023"):
        read_image(tmp_path / "257.png", Geometry(16, value_range=(0, 1023), decoder=DECODER))


def deep_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_both_bytes_of_a_colour_png_are_read(tmp_path, channels):
    values = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels), np.uint16)
    (tmp_path / "a.png").write_bytes(deep_png(values))
    assert (read_deep_values(tmp_path / "a.png") == values[..., : 3 if channels > 2 else 1]).all()


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    "options",
    [{"rowsperstrip": 2}, {"compression": "zlib"}, {"compression": "lzw"}, {"tile": (16, 16)}],
)
def test_both_bytes_of_a_colour_tiff_are_read(tmp_path, byteorder, options):
    values = np.random.default_rng(0).integers(0, 2**16, (20, 37, 3), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", byteorder=byteorder, **options)
    assert (read_deep_values(tmp_path / "a.tif") == values).all()


def test_colour_in_separate_planes_is_read(tmp_path):
    planes = np.random.default_rng(0).integers(0, 2**16, (3, 5, 7), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    assert (read_deep_values(tmp_path / "a.tif") == planes.transpose(1, 2, 0)).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_are_turned_as_others_are(tmp_path, orientation):
    pixels, tags = np.asarray(scene(0))[:9], [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "8.tif", pixels, extratags=tags)
    tifffile.imwrite(tmp_path / "16.tif", pixels.astype(np.uint16) * 257, extratags=tags)
    assert (read_image(tmp_path / "16.tif", NEW) == read_image(tmp_path / "8.tif", NEW)).all()


@pytest.mark.parametrize(
    ("dtype", "white"), [("u1", 255), ("<u2", 65535), (">u2", 65535), ("f4", 1)]
)
def test_white_is_zero_is_heeded_at_any_depth(tmp_path, dtype, white):
    values = ((255 - grey(0)) * white / 255).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="miniswhite")
    assert (read_image(tmp_path / "a.tif", NEW)[..., 0] == grey(0)).all()


def test_a_folder_may_mix_both_polarities(tmp_path):
    plain, mixed = (write_tiffs(tmp_path / x, lambda x: (x * 200).astype("u2")) for x in "pm")
    for file in mixed.glob("a/*"):
        tifffile.imwrite(file, 65535 - tifffile.imread(file), photometric="miniswhite")
    assert digests(load(mixed)) == digests(load(plain))


def test_an_ensemble_that_may_have_learnt_negatives_still_gets_them(tmp_path):
    values = (65535 - grey(0) * 257).astype(np.uint16)
    tifffile.imwrite(file := tmp_path / "a.tif", values, photometric="miniswhite")
    for geometry in (OLD, Geometry(16, value_range=(0, 65535), decoder=2)):
        assert (read_image(file, geometry)[..., 0] == 255 - grey(0)).all()
    trained_on_eight_bits = Geometry(16, decoder=2)
    assert (read_image(file, trained_on_eight_bits)[..., 0] == grey(0)).all()


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_stacks_and_animations_are_refused_but_not_by_an_old_ensemble(tmp_path, suffix):
    scene(0).save(file := tmp_path / f"a.{suffix}", save_all=True, append_images=[scene(1)])
    assert read_image(file, OLD).any()
    with pytest.raises(HatchrunError, match="2 pages or frames"):
        read_image(file, NEW)


@pytest.mark.parametrize(
    ("kind", "extra"), [("MPO", scene(1)), ("TIFF", scene(0, 8)), ("TIFF", scene(0))]
)
def test_previews_and_repeated_frames_are_fine(tmp_path, kind, extra):
    scene(0).save(tmp_path / "a", kind, save_all=True, append_images=[extra])
    assert (read_image(tmp_path / "a", NEW) == read_image(tmp_path / "a", OLD)).all()


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(("kind", "channels"), [("rgb", 4), ("rgb", 5), ("minisblack", 8)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_extra_channels_are_refused(tmp_path, planes, kind, channels, dtype):
    shape = (9, 9, channels) if planes == "contig" else (channels, 9, 9)
    extra = [0] * (channels - (3 if kind == "rgb" else 1))
    options = {"photometric": kind, "planarconfig": planes, "extrasamples": extra}
    tifffile.imwrite(tmp_path / "a.tif", np.ones(shape, dtype), **options)
    with pytest.raises(HatchrunError, match="channels"):
        read_image(tmp_path / "a.tif", NEW)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_shape_that_is_only_in_the_alpha_channel_is_kept(tmp_path, ink):
    write(tmp_path, {"a.png": np.dstack([np.full((16, 16), ink), grey(0)]).astype(np.uint8)})
    expected = grey(0) if ink else 255 - grey(0)
    assert np.abs(read_image(tmp_path / "a.png", NEW)[..., 0] - expected).max() <= 1
    assert (read_image(tmp_path / "a.png", OLD) == 255).all() == bool(ink)


def test_an_empty_alpha_channel_hides_nothing(tmp_path):
    write(tmp_path, {"a.png": np.dstack([scene(0), np.zeros((16, 16), np.uint8)])})
    assert (read_image(tmp_path / "a.png", NEW) == scene(0)).all()


def test_a_large_jpeg_is_drafted_only_for_new_ensembles(tmp_path):
    Image.effect_noise((1100, 1300), 60).save(file := tmp_path / "a.jpg")
    exact = np.asarray(Image.open(file).resize((300, 300), Image.Resampling.BILINEAR), int)
    old, new = (read_image(file, Geometry(300, 1, squash=True, decoder=d))[..., 0] for d in (1, 2))
    assert (old == exact).all()
    assert 0 < np.abs(new - exact).mean() < 3


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"", "an empty file"),
        (b"\n<!DOCTYPE html><html><svg>", "an HTML page"),
        (b'<?xml version="1.0"?>\n<svg xmlns=', "an SVG drawing"),
        (b'<?xml version="1.0"?><Error>', "an XML document"),
        (b'{"error": 403}', "JSON text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"%PDF-1.7", "a PDF document"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC photo"),
        (b"\0\0\0\x14ftypqt  ", "a video"),
        (bytes(128) + b"DICM", "a DICOM file"),
        (b"404: Not Found", "plain text"),
        (b"\x01\x02\x03", "damaged"),
    ],
)
def test_a_file_that_is_something_else_is_named(tmp_path, start, kind):
    (tmp_path / "a.jpg").write_bytes(start)
    with pytest.raises(HatchrunError, match=kind):
        read_image(tmp_path / "a.jpg", NEW)
