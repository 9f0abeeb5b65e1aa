"""`explain`: the map points at a planted mark, and the neighbours are real training images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from marked import MARK, SIDE, marked_folder, trained
from PIL import Image

import hatchrun


def on_the_mark(heatmaps, corners, mark=MARK, slack=0):
    """The fraction of the maps whose brightest pixel is on the mark."""
    peaks = np.array([np.unravel_index(each.argmax(), each.shape) for each in heatmaps])
    offsets = peaks - np.array(list(corners.values()))
    return ((offsets >= -slack) & (offsets < mark + slack)).all(1).mean()


def test_the_map_points_at_what_decides_the_class(cli, saved):
    corners = marked_folder(Path("new"), 30, 5)
    for file, (top, left) in corners.items():  # a brighter mark, which decides nothing
        pixels = np.array(Image.open(file))
        pixels[(top + 12) % 19 :][:4, (left + 12) % 19 :][:, :4] = 230
        Image.fromarray(pixels).save(file)
    cli("explain", saved, "new", "--output-dir", "why")
    with np.load("why/heatmaps.npz") as found:
        assert found["paths"].tolist() == list(map(str, corners))
        heatmaps = found["heatmaps"]
    assert heatmaps.shape == (30, SIDE, SIDE)
    assert (heatmaps.min(), heatmaps.max()) == (0, 1)
    assert on_the_mark(heatmaps, corners) >= 0.9  # chance is 0.04
    np.testing.assert_allclose(hatchrun.load(saved).explain("new").heatmaps, heatmaps, atol=1e-5)
    page = Path("why/report.html").read_text()
    assert page.count("data:image/jpeg") == 30 * 6
    assert str(saved.parents[2]) not in page


def test_above_a_shared_trunk_the_map_has_the_trunks_positions(home, tmp_path):
    saved = trained(home / "photos", tmp_path / "o", "convnet", **{"method.share": "relu2"})
    corners = marked_folder(tmp_path / "new", 30, 5)
    found = hatchrun.load(saved).explain(tmp_path / "new")
    assert found.coarse.shape == (30, SIDE // 2, SIDE // 2)
    assert on_the_mark(found.heatmaps, corners, slack=1) >= 0.9


@pytest.mark.full
def test_the_photo_defaults_map_points_at_the_mark(tmp_path):
    marked_folder(tmp_path / "photos", 120, 0, side=168, mark=28)
    corners = marked_folder(tmp_path / "new", 30, 1, side=168, mark=28)
    found = hatchrun.fit("auto", tmp_path / "photos", ensemble_size=3).explain(tmp_path / "new")
    assert found.coarse.shape == (30, 12, 12)
    assert on_the_mark(found.heatmaps, corners, 28, slack=7) >= 0.7  # chance is 0.06


def test_the_votes_are_the_members_and_a_training_image_is_its_own_neighbour(home, saved):
    ensemble, files = hatchrun.load(saved), sorted(home.glob("photos/*/*"))[::11]
    found = ensemble.explain(files)
    members = ensemble.member_outputs(torch.cat(list(ensemble.batches(files)))).argmax(2).T
    assert found.votes == [[ensemble.classes[k] for k in row] for row in members]
    torch.testing.assert_close(found.prediction.probs.float(), ensemble.predict(files).probs)
    split = saved.with_name("split.csv").read_text().splitlines()
    training = {line.partition(",")[0] for line in split if line.endswith(",train")}
    for file, neighbours in zip(files, found.neighbours, strict=True):
        paths = [Path(each.path) for each in neighbours]
        assert {path.relative_to(home / "photos").as_posix() for path in paths} <= training
        assert [each.label for each in neighbours] == [path.parent.name for path in paths]
        assert (paths[0] == file) == (f"{file.parent.name}/{file.name}" in training)


def test_only_neighbours_that_are_still_on_disk_are_shown(cli, tmp_path):
    marked_folder(tmp_path / "photos", 45, 0)
    marked_folder(tmp_path / "new", 3, 1)
    saved = trained(tmp_path / "photos", tmp_path / "o")
    assert b"0_00" not in b"".join(file.read_bytes() for file in saved.iterdir())  # no file's name
    Path("photos").rename("moved")
    assert "--training-images" in cli("explain", saved, "new", "--output-dir", "why").err
    assert Path("why/report.html").read_text().count("not on disk") == 12
    ensemble = hatchrun.load(saved)
    nearest, *others = ensemble.explain("new", training_images="moved").neighbours[0]
    shutil.copy(others[0].path, nearest.path)  # another picture under its name
    found = ensemble.explain("new", training_images="moved").neighbours[0]
    assert found == [nearest._replace(path=None), *others]


@pytest.mark.parametrize("kind", ["multilabel", "regression"])
def test_the_other_kinds_point_at_their_marks(cli, sheets, kind):
    root, ensembles = sheets
    cli("explain", ensembles[kind], root / "new", "--output-dir", "why")
    with np.load("why/heatmaps.npz") as found:
        pixels = np.stack([np.asarray(Image.open(path)) for path in found["paths"]])
        peaks = found["heatmaps"].reshape(100, -1).argmax(1)
    is_mark = (np.ptp(pixels, axis=3) == 255).reshape(100, -1)
    assert is_mark[np.arange(100), peaks][is_mark.any(1)].mean() >= 0.8
