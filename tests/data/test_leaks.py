"""Duplicates and groups stay on one side of every split."""

import pickle
import re
from collections import Counter

import numpy as np
import pytest
from pictures import digests, each_split, edited, kept_apart, load, scene, write, write_scenes
from PIL import Image, ImageEnhance

from hatchrun.data import Geometry, load_dataset
from hatchrun.data.splitting import duplicates
from hatchrun.utils.errors import HatchrunError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


def augmented(root):
    names = {f"{'ab'[n % 2]}/{n}_{k}.png": (n, k) for n in range(40) for k in range(4)}
    return write(root, {name: edited(scene(n), 4 * n + k) for name, (n, k) in names.items()})


def patient(path):
    return re.search(r"p\d+", path)[0]


def patients(layout, count=20, images=3):
    return [layout.format(c="ab"[p % 2], p=p, i=i) for p in range(count) for i in range(images)]


def test_augmented_copies_stay_together(root):
    splits = load(augmented(root))
    assert kept_apart(splits, lambda path: path.split("_")[0])
    assert [len(split) for split in each_split(splits)] == [104, 12, 12, 32]
    assert len(set(splits.train.groups)) == 26
    assert "160 images are copies or near-copies of 40 pictures" in splits.notes[0]
    assert len(set(load(root, near_duplicates=False).train.groups)) > 100


def test_the_split_is_the_same_for_any_geometry(root):
    write(augmented(root), {f"a/large{n}.jpg": scene(100 + n, 1100) for n in range(2)})
    geometries = Geometry(16), Geometry(5, 1, 0.6), Geometry(9, squash=True), Geometry(520, 1)
    first, *others = ([split.paths for split in each_split(load(root, g))] for g in geometries)
    assert all(other == first for other in others)


def test_a_repeated_load_neither_decodes_nor_searches(root, monkeypatch):
    first = load(augmented(root))
    monkeypatch.delattr(duplicates, "cluster")
    load(root, Geometry(8), split_seed=1)
    monkeypatch.delattr(Image, "open")
    second = load(root)
    assert (digests(second), second.notes) == (digests(first), first.notes)


def test_paths_and_groups_follow_the_rows(root):
    for split in each_split(load(write_scenes(root, patients("{c}/p{p}/{i}.png")))):
        received = pickle.loads(pickle.dumps(split))
        assert (received.paths, received.groups.tolist()) == (split.paths, split.groups.tolist())
        assert all(
            (split[i] == Image.open(root / path)).all() for i, path in enumerate(split.paths)
        )
    digits = load_dataset("digits", root)
    assert (digits.train.paths, digits.train.groups, digits.geometry) == (
        None,
        None,
        Geometry(8, 1, decoder=3),
    )


def test_near_copies_of_an_earlier_split_are_left_out(root):
    counts = {"train": 30, "val": 10, "test": 10}
    write_scenes(root, [f"{p}/{'ab'[i % 2]}/{i}.png" for p, n in counts.items() for i in range(n)])
    copies = {"val/a/x.png": 0, "test/a/y.png": 2, "test/a/z.png": 30, "test/b/wrong.png": 4}
    splits = load(write(root, {name: edited(scene(n), n) for name, n in copies.items()}))
    assert [len(split) for split in each_split(splits)] == [30, 5, 5, 10]
    assert [path for path, _ in splits.left_out] == list(copies)
    assert "same as val/a/0.png" in dict(splits.left_out)["test/a/z.png"]
    assert str(root) not in str(splits.notes)


@pytest.mark.parametrize("seed", range(5))
def test_an_image_under_two_classes_is_only_trained_on(root, seed):
    write_scenes(root, [f"{'ab'[n % 2]}/{n}.png" for n in range(40)])
    write(root, {"b/same.png": scene(0), "a/similar.png": edited(scene(1), 0)})
    splits = load(root, split_seed=seed)
    assert {"a/0.png", "b/same.png", "b/1.png", "a/similar.png"} <= set(splits.train.paths)
    assert "duplicate in another class" in splits.notes[0]
    assert "a/0.png = b/same.png" in splits.notes[0]


def test_a_blank_frame_does_not_join_all_the_patients(root):
    write_scenes(root, patients("{c}/p{p}/{i}.png", images=4))
    blank = dict.fromkeys(patients("{c}/p{p}/blank.png", images=1), Image.new("L", (16, 16)))
    splits = load(write(root, blank))
    assert kept_apart(splits, patient)
    assert {path for path, _ in splits.left_out} == set(blank)


def test_classes_may_be_edits_of_the_same_pictures(root):
    for name, factor in ("dark", 0.5), ("plain", 1):
        edit = {n: ImageEnhance.Brightness(scene(n)).enhance(factor) for n in range(30)}
        write(root, {f"{name}/p{n}.png": image for n, image in edit.items()})
    assert kept_apart(load(root), patient)


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("{c}/p{p}/{i}.png", None),
        ("{c}/images/p{p}/visit{i}/x.png", None),
        ("{c}/p{p}_{i}.png", r"(p\d+)_"),
        ("{c}/visit{i}/p{p}.png", r"p\d+"),
    ],
)
@pytest.mark.parametrize("count", [8, 20])
def test_groups_stay_together(root, layout, pattern, count):
    splits = load(write_scenes(root, patients(layout, count)), group_pattern=pattern)
    assert kept_apart(splits, patient)
    assert set(splits.test.labels) == {0, 1}
    assert f"{3 * count} images are in {count} groups" in splits.notes[0]


def sides(splits):
    names = "train", "val", "val", "test"
    pairs = zip(names, each_split(splits), strict=True)
    return {path.partition("/")[2]: name for name, split in pairs for path in split.paths}


def moves(before, after):
    return Counter((side, after[name]) for name, side in before.items() if name in after)


@pytest.mark.parametrize(("added", "subset"), [(30, None), (300, None), (30, 150)])
def test_an_image_keeps_its_side_as_the_set_grows(root, added, subset):
    names = [f"{'abc'[n % 3]}/{n}.png" for n in range(300 + added)]
    before = load(write_scenes(root, names[:300]), subset=subset)
    after = load(write_scenes(root, names), subset=subset)
    moved = moves(sides(before), sides(after))
    assert moved["test", "test"] >= 0.85 * len(before.test)
    assert moved["train", "train"] >= 0.85 * len(before.train)
    assert moved["train", "test"] == 0


def test_an_image_keeps_its_side_as_labels_are_corrected(root):
    before = sides(load(write_scenes(root, [f"{'abc'[n % 3]}/{n}.png" for n in range(300)])))
    for number in range(0, 90, 3):
        (root / f"a/{number}.png").rename(root / f"b/{number}.png")
    moved = moves(before, sides(load(root)))
    assert moved["test", "test"] >= 55
    assert moved["train", "test"] == 0


def test_a_patient_keeps_their_side_when_they_get_more_photos(root):
    names = patients("{c}/p{p}/{i}.png", 40)
    before = sides(load(write_scenes(root, names)))
    after = sides(load(write_scenes(root, names + patients("{c}/p{p}/new{i}.png", 40))))
    assert before.items() <= after.items()


def test_a_subfolder_under_two_classes_is_one_group(root):
    names = [*patients("{c}/p{p}/{i}.png"), "b/p0/x.png"]
    write_scenes(root, names)
    assert all(kept_apart(load(root, split_seed=seed), patient) for seed in range(8))


@pytest.mark.parametrize(
    ("layout", "note"), [("{c}/images/{p}_{i}.png", "^$"), ("{c}/{c}{i}/{p}.png", "too few")]
)
def test_a_few_subfolders_are_not_groups(root, layout, note):
    splits = load(write_scenes(root, patients(layout)))
    assert len(set(splits.test.groups)) == 12
    assert re.search(note, " ".join(splits.notes))


def test_a_group_that_the_users_splits_divide_is_left_out_of_the_later_one(root):
    names = [*patients("train/{c}/p{p}/{i}.png"), "test/a/p0/9.png", "test/b/p77/9.png"]
    splits = load(write_scenes(root, names))
    assert splits.test.paths == ["test/b/p77/9.png"]
    reason = "in a group that an earlier split has (with train/a/p0/0.png)"
    assert splits.left_out == [("test/a/p0/9.png", reason)]
    assert any("task.group_pattern" in note for note in splits.notes)


def test_reused_subfolder_names_are_refused_with_a_pattern_that_works(root):
    names = patients("train/{c}/p{p}/{i}.png") + patients("test/{c}/p{p}/{i}.png", count=4)
    with pytest.raises(HatchrunError, match="Every group of the test samples") as refusal:
        load(write_scenes(root, names))
    splits = load(root, group_pattern=re.search(r"group_pattern='(.*?)'", str(refusal.value))[1])
    assert (len(splits.test), splits.left_out) == (12, [])
    assert kept_apart(splits, lambda path: path.rpartition("/")[0])


def test_one_held_out_group_leaves_the_conformal_half_empty(root):
    later = [
        f"{name}/{c}/{p}/{i}.png"
        for name, p in (("val", "p50"), ("test", "p51"))
        for c in "ab"
        for i in range(3)
    ]
    splits = load(
        write_scenes(root, patients("train/{c}/p{p}/{i}.png") + later), group_pattern=r"p\d+"
    )
    assert [len(split) for split in each_split(splits)] == [60, 6, 0, 6]


def test_folds_are_refused_until_a_pattern_says_what_they_are(root):
    write_scenes(root, patients("fold_{i}/{c}/{p}.png"))
    with pytest.raises(HatchrunError, match=r"subfolders a, b.*task\.group_pattern"):
        load(root)
    assert len(np.unique(load(root, group_pattern="(.*)").test.groups)) == 12


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a|b)/", r"form only 2, the largest with 30 .* train/, val/ and test/"),
        (r"(p1\d)_", r"not found in 30 paths: a/p0_0.png.* \|\$"),
        ("(p", "not a regular expression"),
    ],
)
def test_groups_that_cannot_be_used_are_refused(root, pattern, message):
    with pytest.raises(HatchrunError, match=message):
        load(write_scenes(root, patients("{c}/p{p}_{i}.png")), group_pattern=pattern)


def test_a_pattern_may_leave_images_in_no_group(root):
    splits = load(write_scenes(root, patients("{c}/p{p}_{i}.png")), group_pattern=r"(p1\d)_|$")
    assert "30 images are in 10 groups" in splits.notes[0]
