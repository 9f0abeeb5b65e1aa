"""Which kind of target a sheet holds, and its values however they are written."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictures import each_split, write_scenes

from hatchrun.data import Geometry, list_images, load_folder
from hatchrun.data.folder.sheet.numbers import numbers_in
from hatchrun.utils.errors import HatchrunError

COUNT = 60
TAGS = [["miner"], ["miner", "rust"], [], ["rust"], ["phoma", "rust"]]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets") / "photos"
    return write_scenes(folder, [f"im{n}.png" for n in range(COUNT)])


@pytest.fixture
def read(root, tmp_path):
    """Each column is a list that is repeated."""

    def read(contents, target="auto", separator=None, **columns):
        with (tmp_path / "labels.csv").open("w", newline="") as file:
            rows = (
                [f"im{n}.png", *(x[n % len(x)] for x in contents.values())] for n in range(COUNT)
            )
            csv.writer(file).writerows([["file", *contents], *rows])
        return list_images(root, tmp_path / "labels.csv", columns, target, separator)

    return read


def values_of(listing):
    """By the image's number."""
    numbers = [int(path.rpartition("im")[2][:-4]) for path in listing.paths]
    return dict(zip(numbers, listing.values.of(listing.paths).tolist(), strict=True))


def tags_of(listing):
    pairs = values_of(listing).items()
    return {n: sorted(np.array(listing.names)[np.array(row) > 0].tolist()) for n, row in pairs}


def flags(yes, no):
    return {name: [yes if name in x else no for x in TAGS] for name in ("rust", "miner", "phoma")}


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        (flags(1, 0), {"label": ("rust", "miner", "phoma")}),
        (flags("x", ""), {}),
        (flags(True, False) | {"kind": ["a", "b", "c"]}, {"target": "multilabel"}),
        ({"tags": [";".join(x) for x in TAGS], "kind": ["a", "b"]}, {"separator": ";"}),
        ({"tags": [" ".join(x) for x in TAGS]}, {"separator": " "}),
        (
            {"labels": ["miner", "Rust | miner|", "none", "rust", "phoma|rust"]},
            {"target": "multilabel"},
        ),
        ({"labels": [json.dumps(x) for x in TAGS]}, {}),
        ({"labels": [repr(x) for x in TAGS]}, {}),
    ],
)
def test_every_way_of_writing_several_labels_gives_the_same(read, contents, options):
    assert tags_of(read(contents, **options)) == {n: TAGS[n % 5] for n in range(COUNT)}


def test_json_lines_may_hold_lists(root, tmp_path):
    lines = (json.dumps({"file": f"im{n}.png", "labels": TAGS[n % 5]}) for n in range(COUNT))
    (tmp_path / "labels.jsonl").write_text("\n".join(lines))
    listing = list_images(root, tmp_path / "labels.jsonl")
    assert tags_of(listing) == {n: TAGS[n % 5] for n in range(COUNT)}


def test_a_row_with_a_gap_has_no_label(read):
    contents = flags(1, 0)
    contents["rust"] = ["", 1, "?", 1, 1, *contents["rust"] * 11]
    assert set(range(COUNT)) - tags_of(read(contents)).keys() == {0, 2}
    assert 1 not in tags_of(read({"labels": ["a;b", "", "none", "b"]}, separator=";"))


def test_one_mark_in_each_row_means_classes(read):
    columns = {"a": [1, 0, 0], "b": [0, 1, 0], "c": [0, 0, 1]}
    assert read(columns, label=("a", "b", "c")).kind == "classes"
    assert read(columns, "multilabel").kind == "multilabel"
    assert read(columns, label=("a", "b")).kind == "multilabel"


@pytest.mark.parametrize(
    "cells",
    [
        ["1250.5", "-0.25", "3"],
        ["1250,5", "-0,25", "3"],
        ["1,250.50", "−.25", "3.00"],
        ["1.250,50", "-0,25", "+3"],
        ["1.2505E+03", "-2.5e-1", "3"],
        ["1 250.5%", "-0.25%", "3 %"],
    ],
)
def test_fractions_mean_a_regression_however_they_are_written(read, cells):
    listing = read({"weight": [*cells, "n/a", "NA", ""], "remarks": ["blurred"] + [""] * 59})
    assert values_of(listing) == {n: [[1250.5, -0.25, 3][n % 6]] for n in range(COUNT) if n % 6 < 3}


@given(st.floats(-1e12, 1e12), st.sampled_from([",.3f", ".3f", "e", ""]), st.booleans())
def test_a_formatted_number_is_read_back(number, form, is_european):
    cells = [format(number, form), "0.5"]
    swapped = [cell.translate(str.maketrans(",.", ".,")) for cell in cells]
    expected = {float(cell.replace(",", "")) for cell in cells}
    assert numbers_in(swapped if is_european else cells).keys() == expected


def test_whole_numbers_are_classes_unless_they_could_be_ages(read):
    grades, ages = {"grade": [0, 1, 2, 3, 4]}, {"age": list(range(20, 80, 2))}
    assert read(grades).classes == ["0", "1", "2", "3", "4"]
    assert values_of(read(grades, "regression"))[7] == [2]
    for contents in (ages, {"age": list(range(20, 80))}):
        with pytest.raises(HatchrunError, match=r"task.target=regression.*task.target=classes"):
            read(contents)
    assert len(read(ages, "classes").classes) == 30
    assert values_of(read(ages | {"sex": ["f", "m"]}, "regression"))[1] == [22]


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({"label": ["a", "b", "a;b"]}, {}, r"label_separator=;.*task.target=classes"),
        ({"weight": ["1.5"] * 30 + ["12 kg"] + ["2.5"] * 29}, {}, "Row 32 .* '12 kg'"),
        ({"weight": ["1.5", "2.5", "1e30"]}, {}, "Row 4"),
        ({"weight": ["1,250", "2,500"]}, {"target": "regression"}, "decimals or thousands"),
        ({"a": np.arange(COUNT) / 4, "b": np.arange(COUNT) / 8}, {}, "could be a or b"),
        ({"weight": ["1.5"]}, {}, "two or more different labels"),
        ({"a": [1.5, 2], "b": [3.5, 4]}, {"target": "regression"}, "could be a or b"),
        (
            {"a": [1.5, 2], "b": [3.5, 4]},
            {"target": "regression", "label": ("a", "b")},
            "one column",
        ),
        (flags(1, 0), {"target": "classes"}, "Row 3 .* marks rust and miner.*=multilabel"),
        ({"a": [1, 0, 0], "b": [0, 1, 0]}, {"target": "classes"}, "Row 4 .* marks none of a, b"),
        ({"label": ["a;b", "a"]}, {"target": "classes", "separator": ";"}, "label_separator"),
    ],
)
def test_what_is_unclear_or_wrong_is_refused_by_name(read, contents, options, message):
    with pytest.raises(HatchrunError, match=message):
        read(contents, **options)


def test_class_folders_cannot_give_other_targets(root):
    with pytest.raises(HatchrunError, match=r"task\.labels"):
        list_images(root, target="regression")


@pytest.mark.parametrize(
    "contents", [{"labels": [json.dumps(x) for x in TAGS]}, {"weight": np.arange(COUNT) / 4}]
)
def test_each_image_keeps_its_values_and_split_csv_repeats_them(read, root, tmp_path, contents):
    listing = read(contents)
    splits = load_folder(listing, Geometry(16), tmp_path, "folds")
    found = {
        int(path[2:-4]): row
        for images in each_split(splits)
        for path, row in zip(images.paths, images.targets.tolist(), strict=True)
    }
    assert found == values_of(listing)
    with (tmp_path / "split.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label", "group", "split"), *splits.record])
    again = load_folder(list_images(root, tmp_path / "split.csv"), Geometry(16), tmp_path, "folds")
    np.testing.assert_array_equal(again.folds, splits.folds)
    assert [x.digest for x in each_split(again)] == [x.digest for x in each_split(splits)]


def test_folders_of_another_label_are_no_groups_and_unclear_ones_are_refused(tmp_path):
    kinds = ["oak", "elm", "ash", "fir", "yew"]
    names = [f"{kinds[n % 5]}/{n}.png" for n in range(COUNT)]
    photos = write_scenes(tmp_path / "photos", names)

    def load(header, rows):
        (tmp_path / "labels.csv").write_text("\n".join([header, *rows]))
        listing = list_images(photos, tmp_path / "labels.csv", {"label": "height"})
        return load_folder(listing, Geometry(16), tmp_path / "cache")

    rows = [f"{name},{n / 4}" for n, name in enumerate(names)]
    with pytest.raises(HatchrunError, match="kinds of image or groups"):
        load("file,height", rows)
    splits = load("file,height,tree", [f"{row},{row[:3]}" for row in rows])
    assert len({path[:3] for path in splits.test.paths}) > 2


def test_a_later_sheet_adds_fills_in_and_corrects_in_its_own_style(root, tmp_path):
    first = [f"im{n}.png,{n}.125,{'test' if n < 10 else 'train'}" for n in range(40)]
    later = ["im0.png;;x", "im1.png;7,5;", *(f"im{n}.png;1.000,{n};" for n in range(40, COUNT))]
    (tmp_path / "a.csv").write_text("\n".join(["file,label,split", *first]))
    (tmp_path / "b.csv").write_text("\n".join(["file;label;checked", *later]))
    listing = list_images(root, [tmp_path / "a.csv", tmp_path / "b.csv"])
    expected = [0.125, 7.5, *np.arange(2, 40) + 0.125, *np.arange(40, COUNT) / 100 + 1000]
    np.testing.assert_allclose([values_of(listing)[n][0] for n in range(COUNT)], expected)
    assert len(listing.files["test"]) == 10
    assert listing.contents.checked == [str(root / "im0.png")]


def test_a_stray_separator_between_known_labels_is_understood(read):
    listing = read({"labels": ["a;b", "a, b", "b", "Smith, J."]}, separator=";")
    assert listing.names == ["Smith, J.", "a", "b"]
    assert tags_of(listing)[1] == ["a", "b"]
