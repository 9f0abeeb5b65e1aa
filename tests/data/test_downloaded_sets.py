"""Folders and sheets as public sets ship them, and a `split.csv` that gains rows."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from pictures import digests, each_split, kept_apart, load, scene, write, write_scenes

from hatchrun.data import labelled_images
from hatchrun.utils.errors import HatchrunError

SIZES = {"train": 30, "val": 10, "test": 8}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


def write_sheet(root, rows):
    with (sheet := root.parent / "sheet.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return sheet


def in_splits(layout):
    """Each file's name, with its class."""
    return {
        layout.format(s=split, c="ab"[n % 2], n=n, p=n % 10): "ab"[n % 2]
        for split, size in SIZES.items()
        for n in range(size)
    }


@pytest.mark.parametrize("inside", ["{c}/{n}.png", "{c}/{s}{p}/{n}.png"])
def test_a_split_may_be_unpacked_into_a_folder_of_its_own_name(tmp_path, inside):
    plain = load(write_scenes(tmp_path / "plain", in_splits("{s}/" + inside)))
    wrapped = load(write_scenes(tmp_path / "wrapped", in_splits("{s}/{s}/" + inside)))
    assert (digests(wrapped), wrapped.notes) == (digests(plain), plain.notes)


def test_a_folder_above_the_classes_is_refused_with_the_path_to_use(root):
    with pytest.raises(HatchrunError, match=r"use task.path=.*photos.flowers\."):
        load(write_scenes(root, in_splits("flowers/{c}/{s}{n}.png")))


@pytest.mark.parametrize(
    "layout", ["images/{s}/{n}.png", "{c}/{s}/{n}.png", "v2/x/{s}/{c}/{n}.png"]
)
def test_split_folders_count_at_any_depth_with_a_sheet(root, layout):
    labels = in_splits(layout)
    sheet = write_sheet(write_scenes(root, labels), [("file", "label"), *labels.items()])
    splits = load(root, labels=sheet)
    assert set(splits.train.paths) == {path for path in labels if "/train/" in path}
    assert set(splits.test.paths) == {path for path in labels if "/test/" in path}


@pytest.mark.parametrize("are_classes", [False, True])
def test_split_folders_count_beside_others_unless_they_are_classes(root, are_classes):
    tops = ["train", "test", "extra"]
    labels = {f"{x}/{n}.png": x if are_classes else "ab"[n % 2] for x in tops for n in range(20)}
    sheet = write_sheet(write_scenes(root, labels), [("file", "label"), *labels.items()])
    splits = load(root, labels=sheet, columns={"label": "label"})
    assert {x.split("/")[0] for x in splits.test.paths} == set(tops if are_classes else ["test"])


@pytest.mark.parametrize("indent", [None, 1])
def test_a_coco_file_is_refused_by_name(root, indent):
    write_scenes(root, ["1.png", "2.png"])
    coco = {"images": [{"id": 1, "file_name": "1.png"}], "annotations": []}
    (sheet := root.parent / "coco.json").write_text(json.dumps(coco, indent=indent))
    with pytest.raises(HatchrunError, match=r"COCO.* Convert it"):
        load(root, labels=sheet)


@pytest.mark.parametrize("relative", [False, True])
def test_masks_are_not_scored(root, relative, monkeypatch, caplog):
    images = [f"{'ab'[n % 2]}/{n}.png" for n in range(12)]
    mask = np.tri(16, dtype=np.uint8) * 255
    write(write_scenes(root, images), {x.replace(".", "_mask."): mask for x in images})
    monkeypatch.chdir(root)
    folder = Path() if relative else root
    found = dict(labelled_images(folder, ["a", "b"]))
    assert found == {folder / name: n % 2 for n, name in enumerate(images)}
    assert "Left out 12 images, which are segmentation masks" in caplog.text


def grown(root, first, names, **options):
    """Load the record of `first`, with a row for each new image."""
    write(root, {name: scene(1000 + n) for n, name in enumerate(names)})
    new = [(name, name[0], "", "") for name in names]
    sheet = write_sheet(root, [("file", "label", "group", "split"), *first.record, *new])
    return load(root, labels=sheet, **options)


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [("{c}/p{p}/{n}.png", None), ("{c}/all/p{p}/{n}.png", None), ("{c}/p{p}_{n}.png", r"p\d+")],
)
def test_a_new_photo_joins_its_patient_in_split_csv(root, layout, pattern):
    names = [layout.format(c="ab"[p % 2], p=p, n=n) for p in range(40) for n in range(3)]
    first = load(write_scenes(root, names), group_pattern=pattern)
    new = first.test.paths[0].replace("0.png", "9.png")
    splits = grown(root, first, [new], group_pattern=pattern)
    assert set(splits.train.paths) == {*first.train.paths, new}
    assert splits.test.paths == first.test.paths[3:]
    assert kept_apart(splits, lambda path: path[:-5])


def test_subfolders_that_the_record_divides_are_no_groups(root):
    names = [f"{'ab'[n % 2]}/batch{n // 10}/{n}.png" for n in range(80)]
    first = load(write_scenes(root, names), group_pattern="(.*)")
    assert grown(root, first, ["a/batch0/new.png"]).test.paths == first.test.paths


@pytest.mark.parametrize("count", [5, 100])
def test_split_csv_may_gain_any_number_of_rows(root, count):
    first = load(write_scenes(root, [f"{'ab'[n % 2]}/{n}.png" for n in range(60)]))
    new = [f"b/new{n}.png" for n in range(count)]
    splits = grown(root, first, new)
    assert set(splits.train.paths) == {*first.train.paths, *new}
    assert len(set(splits.train.groups)) == len(splits.train)
    assert digests(splits)[1][1:] == digests(first)[1][1:]
    assert all(map(len, each_split(splits)))
