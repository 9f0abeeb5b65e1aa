"""A user's class folders."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from pictures import scene, write
from PIL import Image

from hatchrun.data import (
    FolderInfo,
    Geometry,
    describe_folder,
    labelled_images,
    list_images,
    load_folder,
    load_ood,
)
from hatchrun.utils.errors import HatchrunError

GEOMETRY = Geometry(4)


def picture(number):
    """Its first pixel tells its number."""
    pixels = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
    pixels[0, 0, :2] = divmod(number, 256)
    return Image.fromarray(pixels)


def numbers(*sets):
    return [int(x[0, 0, 0]) * 256 + int(x[0, 0, 1]) for split in sets for x in split[:]]


def fill(root, layout):
    for folder, contents in layout.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for place, number in enumerate(contents):
            picture(number).save(root / folder / f"{place:03}.png")
    return root


def fingerprint(splits):
    sets = splits.train, splits.tuning, splits.conformal, splits.test
    return splits.classes, splits.mean, splits.std, [split.digest for split in sets]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


@pytest.fixture
def load(tmp_path):
    def load(path, validation=None, subset=None, seed=0, **options):
        listing, data_dir = list_images(path), tmp_path / "data"
        return load_folder(listing, GEOMETRY, data_dir, validation, subset, seed, **options)

    return load


TRAIN = {"train/cat": range(20), "train/dog": range(20, 40)}
VAL = {"val/cat": range(100, 106), "val/dog": range(106, 112)}
TEST = {"test/cat": range(200, 203), "test/dog": range(203, 206)}


def test_two_hundred_images_in_unequal_classes(root, load):
    fill(root, {"a": range(150), "b": range(150, 197), "c": [197, 198], "d": [199]})
    before = sorted(root.rglob("*"))
    splits = load(root)
    sets = splits.train, splits.tuning, splits.conformal, splits.test
    assert [len(split) for split in sets] == [128, 16, 16, 40]
    assert sorted(numbers(*sets)) == list(range(200))
    assert set(splits.train.labels) == {0, 1, 2, 3}
    assert np.bincount(splits.test.labels)[0] in (30, 31)
    assert numbers(splits.test) == sorted(numbers(splits.test))
    for split in sets:
        assert (split.labels == np.digitize(numbers(split), [150, 197, 199])).all()
    assert splits.mean == pytest.approx(splits.train[:].mean(axis=(0, 1, 2)) / 255)
    assert load(root, seed=1).test.digest != splits.test.digest
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("subset", [None, 10])
def test_a_messy_folder_equals_its_clean_copy(tmp_path, load, subset):
    layout = {"café, <b>=1": range(30), "two words": range(30, 50)}
    clean, messy = fill(tmp_path / "clean", layout), tmp_path / "messy"
    for name, contents in layout.items():
        folder = messy / unicodedata.normalize("NFD", name)
        (folder / "nested").mkdir(parents=True)
        for number in contents:
            suffix, kind = [(".JPG", "PNG"), (".tif", "TIFF"), ("", "BMP")][number % 3]
            picture(number).save(folder / "nested" / f"IMG {number:02}{suffix}", kind)
        for junk in ["._a.jpg", ".DS_Store", "Thumbs.db", "notes.txt"]:
            (folder / junk).write_text("junk")
        fill(folder, {".ipynb_checkpoints": [300]})
        (folder / "up").symlink_to(messy)
        (folder / "nested/itself").symlink_to("itself")
        os.mkfifo(folder / "pipe")
    fill(messy, {"__MACOSX/a": [301], ".ipynb_checkpoints": [302], "empty": [], ".": [303]})
    (messy / "here").symlink_to(".")
    splits = load(messy, subset=subset)
    assert splits.classes == list(layout)
    assert fingerprint(splits) == fingerprint(load(clean, subset=subset))


def test_file_names_do_not_choose_the_splits(tmp_path, load):
    first = load(fill(tmp_path / "1", {"a": range(20), "b": range(20, 40)}))
    second = load(fill(tmp_path / "2", {"a": range(20)[::-1], "b": range(20, 40)[::-1]}))
    assert fingerprint(first)[-1][:3] == fingerprint(second)[-1][:3]
    assert sorted(numbers(first.test)) == sorted(numbers(second.test))


def test_duplicates_stay_on_one_side(root, load):
    splits = load(fill(root, {"a": [*range(20)] * 3, "b": [*range(20, 40)] * 2}))
    sets = [set(numbers(p)) for p in (splits.train, splits.tuning, splits.conformal, splits.test)]
    assert all(sets)
    assert sum(map(len, sets)) == 40


def test_linked_classes_and_files_are_followed(tmp_path, root, load):
    real = fill(tmp_path / "real", {"a": range(10), "b": range(10, 20)})
    (root / "b").mkdir(parents=True)
    (root / "a").symlink_to(real / "a")
    for file in (real / "b").iterdir():
        (root / "b" / file.name).symlink_to(file)
    assert fingerprint(load(root)) == fingerprint(load(real))


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_given_splits_are_kept(root, load, val):
    fill(root, TRAIN | VAL | TEST)
    (root / "val").rename(root / val)
    (root / "train").rename(root / "Train")
    splits = load(root, presplit_only=True)
    assert sorted(numbers(splits.train)) == list(range(40))
    assert sorted(numbers(splits.tuning, splits.conformal)) == list(range(100, 112))
    assert numbers(splits.test) == list(range(200, 206))
    assert [len(load(root, count).tuning) for count in (0, 4)] == [0, 2]
    with pytest.raises(HatchrunError, match="validation=12 or less"):
        load(root, 13)


def test_without_test_the_val_folder_is_divided(root, load):
    splits = load(fill(root, TRAIN | VAL))
    assert (len(splits.train), len(splits.test)) == (40, 6)
    assert sorted(numbers(splits.tuning, splits.conformal, splits.test)) == list(range(100, 112))
    assert len(load(root, 0).test) == 12
    with pytest.raises(HatchrunError, match="validation=10 or less"):
        load(root, 12)


def test_a_checkpoint_needs_images_that_it_has_not_seen(root, load):
    fill(root, TRAIN)
    for path in root, root / "train":
        with pytest.raises(HatchrunError, match="val/ and test/"):
            load(path, 0, presplit_only=True)
    fill(root, TEST)
    with pytest.raises(HatchrunError, match="val/ and test/"):
        load(root, presplit_only=True)
    assert len(load(root, 0, presplit_only=True).train) == 40


def test_test_classes_match_by_name_and_leave_training_alone(root, load):
    before = load(fill(root, TRAIN | TEST))
    shutil.rmtree(root / "test/cat")
    after = load(fill(root, {"test/ant": [300], "test/dog/more": [25]}))
    assert after.classes == ["cat", "dog"]
    assert after.test.labels.tolist() == [1, 1, 1]
    assert after.train.digest == before.train.digest
    assert after.left_out == [
        ("test/ant/000.png", "in a class that has no training images"),
        (
            "test/dog/more/000.png",
            "in test but also in an earlier split (same as train/dog/005.png)",
        ),
    ]
    assert "no test image: cat" in after.notes[-1]
    assert [y for _, y in labelled_images(root / "test", ["dog", "cat", "ant"])] == [0] * 4 + [2]


def test_a_class_may_be_named_train(root, load):
    assert load(fill(root, {"bus": range(9), "train": range(9, 18)})).classes == ["bus", "train"]


def test_classes_may_be_named_like_splits(root, load):
    assert len(load(fill(root, {"bullet_train": range(9), "test_tube": range(9, 18)})).classes) == 2


def test_an_image_in_two_given_splits_serves_only_the_first(root, load):
    divided = fingerprint(load(fill(root, TRAIN | VAL)))
    shutil.copytree(root / "val", root / "test")
    assert fingerprint(load(root)) == divided
    splits = load(fill(root, {"val/cat/more": [3], "test/cat/more": [4, 200]}))
    assert sorted(numbers(splits.tuning, splits.conformal)) == list(range(100, 112))
    assert numbers(splits.test) == [200]


def test_a_checkpoint_is_not_scored_on_copies_or_on_classes_in_doubtful_order(root, load):
    fill(root, TRAIN | {"val/cat": range(5), "val/dog": range(20, 25)})
    with pytest.raises(HatchrunError, match="has not seen"):
        load(root, presplit_only=True)
    fill(root, VAL | {"train/e\u0301clair": [50], "train/flan": [51]})
    with pytest.raises(HatchrunError, match="sort differently"):
        load(root, presplit_only=True)


def test_only_training_images_choose_the_size(root):
    fill(root, {"training/a": [1], "training/b": [2], "testing/a": []})
    for index in range(5):
        Image.new("RGB", (9, 9)).save(root / f"testing/a/{index}.png")
    Image.new("RGB", (4, 7)).save(root / "training/a/000.png")
    Image.new("RGB", (7, 4)).save(root / "training/b/000.png")
    assert describe_folder(list_images(root)) == FolderInfo(4, 7, True)


def test_tiny_imagenet_as_a_plain_folder(root, load):
    layout = {"train/n2/images": range(5), "train/n1/images": range(5, 10)}
    fill(root, layout | {"val/images": range(10, 18), "test/images": [99]})
    lines = [f"{i:03}.png\tn{1 + i % 2}\t0\t0\t3\t3\n" for i in range(8)]
    (root / "val/val_annotations.txt").write_text("".join(lines))
    splits = load(root)
    assert splits.classes == ["n1", "n2"]
    assert sorted(numbers(splits.tuning, splits.conformal, splits.test)) == list(range(10, 18))
    assert splits.test.labels.tolist() == [number % 2 for number in numbers(splits.test)]


def test_the_cache_follows_the_folder(root, load, monkeypatch):
    first = load(fill(root, TRAIN | TEST), 0)
    file = root / "train/cat/000.png"
    os.utime(file, (1, 1))
    assert fingerprint(load(root, 0)) == fingerprint(first)
    picture(77).save(file)
    assert 77 in numbers(load(root, 0).train)
    file.rename(root / "train/dog/moved.png")
    moved = load(root, 0)
    assert moved.train.labels[numbers(moved.train).index(77)] == 1
    monkeypatch.delattr(Image, "open")
    monkeypatch.chdir(root)
    assert fingerprint(load(root.relative_to(root), 0)) == fingerprint(moved)


def test_every_unreadable_file_is_listed_at_once(tmp_path, root, load):
    fill(root, TRAIN | TEST)
    os.truncate(root / "train/cat/003.png", 60)
    (root / "test/dog/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    (root / "train/dog/link.jpg").symlink_to("nowhere")
    with pytest.raises(HatchrunError, match=r"(?s)cat/003.png.*link.jpg.*phone.heic"):
        load(root)
    assert not list((tmp_path / "data").rglob("*.npy"))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({}, "task.path=.* is not a folder"),
        ({".": range(5)}, "no class folder"),
        ({"a": range(5), "b": []}, "only one class, a"),
        ({"a": [1], "b": [2]}, "too few different images"),
        (VAL | TEST, "no images in train/"),
        (TEST | {"cat": [1], "dog": [2]}, "no images in train/"),
        ({"training_set/a": [1], "TestSet/a": [2]}, "look like splits"),
        ({"seg_train/seg_train/a": [1], "seg_test/seg_test/a": [2]}, "look like splits"),
        ({"a/train": [1], "a/test": [2], "b/train": [3], "b/val": [4]}, "Each class .* is split"),
        (TRAIN | {"bus": [1]}, "train/ beside bus"),
        ({"a": range(9), os.fsdecode(b"caf\xe9"): range(9, 18)}, "not UTF-8"),
        (TRAIN | VAL | {"valid/cat": [1]}, "both val/ and valid/"),
        (TRAIN | {"test/cats": [1], "test/dogs": [2]}, "The classes are cat, dog"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(root, load, layout, message):
    with pytest.raises(HatchrunError, match=message):
        load(fill(root, layout))


def test_the_cache_is_never_put_in_the_users_folder(root):
    with pytest.raises(HatchrunError, match="Set data_dir"):
        load_folder(list_images(fill(root, TRAIN)), GEOMETRY, root / "data", None, None, 0)


def test_any_folder_can_be_out_of_distribution(tmp_path, root):
    fill(root, {".": range(3), "a/b": range(3, 8), "empty": []})
    assert sorted(numbers(load_ood(str(root), GEOMETRY, tmp_path, None))) == list(range(8))
    assert load_ood(root, Geometry(6, 1), tmp_path, 5)[:].shape == (5, 6, 6, 1)
    with pytest.raises(HatchrunError, match=r"ood=.* has no images"):
        load_ood(root / "empty", GEOMETRY, tmp_path, None)
    with pytest.raises(HatchrunError, match=r"ood=mnst .* Did you mean mnist"):
        load_ood("mnst", GEOMETRY, tmp_path, None)


def outline(number):
    y, x = np.mgrid[:32, :32]
    return (255 * (np.hypot(x - 8 - number % 13, y - 12) < number % 11)).astype(np.uint8)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask.png"),
        ("{c}/{n}.png", "{c}/{n}_gt_1.jpg"),
        ("{c}/img_{n}.png", "{c}/seg_{n}.png"),
        ("{c}/exp{n}.jpg", "{c}/exp{n}.png"),
        ("{c}/images/{n}.png", "{c}/labels/{n}.png"),
        ("{c}/{n}.png", "outlines/{n}.png"),
    ],
)
def test_masks_are_left_out_and_named(root, load, image, mask):
    images, masks = ([x.format(c="ab"[n % 2], n=n) for n in range(40)] for x in (image, mask))
    write(root, {name: scene(n, 32) for n, name in enumerate(images)})
    splits = load(write(root, {name: outline(n) for n, name in enumerate(masks[:30])}))
    assert splits.classes == ["a", "b"]
    assert dict(splits.left_out) == {
        masks[n]: f"which are segmentation masks (of {images[n]})" for n in range(30)
    }


@pytest.mark.parametrize(
    ("photo", "other", "is_flat"),
    [
        ("{c}/{n}.png", "{c}/{n}_mask.png", False),
        ("photo/{n}.png", "drawing/{n}.png", True),
        ("{c}/photo{n}.png", "{c}/drawing10{n}.png", True),
    ],
)
def test_a_name_or_flat_colours_alone_make_no_mask(root, photo, other, is_flat):
    for n in range(20):
        second = outline(n) if is_flat else scene(100 + n, 32)
        names = (x.format(c="ab"[n % 2], n=n) for x in (photo, other))
        write(root, dict(zip(names, [scene(n, 32), second], strict=True)))
    assert len(list_images(root).paths) == 40
