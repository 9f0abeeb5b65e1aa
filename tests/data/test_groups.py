"""The pictures show which column or level of folders names the groups."""

import re
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from pictures import each_split, kept_apart, load, scene, write, write_scenes
from PIL import Image

from hatchrun.utils.errors import HatchrunError

BURSTS, FRAMES = 40, 4
COUNT = BURSTS * FRAMES


def shot(subject, number):
    """Like the other shots of its subject, but no near-copy of them."""
    return Image.blend(scene(10_000 + subject), scene(number), 0.4)


def burst(path):
    return int(re.search(r"\d+", path)[0]) // FRAMES


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    root = tmp_path_factory.mktemp("bursts") / "photos"
    return write(root, {f"im{n}.png": shot(n // FRAMES, n) for n in range(COUNT)})


@pytest.fixture(scope="module")
def unrelated(tmp_path_factory):
    root = tmp_path_factory.mktemp("unrelated") / "photos"
    return write_scenes(root, [f"im{n}.png" for n in range(COUNT)])


def read(root, columns=None, **contents):
    """Each column is a function of the row's number."""
    contents = {"label": lambda n: "ab"[n // FRAMES % 2]} | contents
    rows = [[f"im{n}.png", *(str(x(n)) for x in contents.values())] for n in range(COUNT)]
    (sheet := root.parent / "labels.csv").write_text(
        "\n".join(map(",".join, [["file", *contents], *rows]))
    )
    return load(root, labels=sheet, columns=columns)


def first_row_only(n):
    return "" if n % FRAMES else f"P{n // FRAMES}"


def test_a_column_of_alike_images_is_a_group(bursts):
    contents = {"frame": lambda n: n % FRAMES, "camera": lambda n: n // (2 * FRAMES)}
    contents |= {"event": lambda n: n // FRAMES, "age": lambda n: n % 37}
    splits = read(bursts, **contents)
    assert kept_apart(splits, burst)
    assert splits.notes[0].endswith('group from "event"; unused: "frame", "camera", "age".')
    assert "group from" not in read(bursts, {"group": "none"}, **contents).notes[0]


def test_a_column_that_follows_the_class_or_the_look_is_no_group(tmp_path):
    def picture(n):
        y, x = np.mgrid[:16, :16]
        angle = n // 4 * np.pi / 40
        stripes = 128 + 60 * np.sin(0.6 * (x * np.cos(angle) + y * np.sin(angle) - 8))
        return Image.blend(Image.fromarray(stripes).convert("RGB"), scene(n), 0.4)

    root = write(tmp_path / "photos", {f"im{n}.png": picture(n) for n in range(COUNT)})
    contents = {"label": lambda n: "ab"[n // 80], "clinic": lambda n: f"c{n // 20}"}
    contents |= {"angle": lambda n: n // 4 * 4.5, "score": lambda n: n // 80 * 50 + n % 23}
    assert read(root, **contents).notes[0].endswith('unused: "clinic", "angle", "score".')


def test_an_id_whose_images_share_their_class_is_a_group(unrelated):
    splits = read(unrelated, slide_id=lambda n: n // FRAMES, reader_id=lambda n: n % 31)
    assert splits.notes[0].endswith('group from "slide_id"; unused: "reader_id".')


def test_several_group_columns_are_all_kept(unrelated):
    splits = read(unrelated, lesion_id=lambda n: n // 2, patient_id=lambda n: n // FRAMES)
    assert kept_apart(splits, burst)
    assert "in 40 groups" in splits.notes[1]


def test_too_few_patients_are_not_silently_mixed(unrelated):
    with pytest.raises(HatchrunError, match="too few groups"):
        read(unrelated, patient=lambda n: ["ann", "bob"][n % 2])


def test_merged_cells_hold_for_all_their_rows(unrelated):
    book = openpyxl.Workbook()
    book.active.append(["patient", "label", "file"])
    for n in range(COUNT):
        book.active.append([n // FRAMES, "ab"[n // FRAMES % 2], f"im{n}.png"])
    for row in range(2, COUNT, FRAMES):
        for column in "AB":
            book.active.merge_cells(f"{column}{row}:{column}{row + FRAMES - 1}")
    book.save(sheet := unrelated.parent / "labels.xlsx")
    splits = load(unrelated, labels=sheet)
    assert kept_apart(splits, burst) and not splits.left_out


def test_a_patient_may_be_named_only_on_their_first_row(bursts, unrelated):
    assert kept_apart(read(unrelated, patient=first_row_only), burst)
    assert kept_apart(read(bursts, label=lambda n: n % 3, animal=first_row_only), burst)
    with pytest.raises(HatchrunError, match="label is filled in only on the first row"):
        read(bursts, label=lambda n: "" if n % FRAMES else n % 3, patient=first_row_only)


@pytest.mark.parametrize(
    "patient", [lambda n: n // FRAMES if n < 40 else "", lambda n: "" if n % 7 else n]
)
def test_a_mostly_empty_group_column_is_refused(unrelated, patient):
    with pytest.raises(HatchrunError, match=r"patient .* is empty for 1\d\d of 160"):
        read(unrelated, patient=patient)
    assert len(read(unrelated, {"group": "none"}, patient=patient).test) == 32


def test_the_notes_count_groups_and_do_not_name_them(unrelated):
    splits = read(unrelated, patient=lambda n: f"smith{n // FRAMES}")
    assert "smith" not in str(splits.notes) and "smith0" in splits.private_notes[0]


KINDS = ["adenosis", "ductal", "fibroma", "lobular", "mucinous", "tubular", "papillary", "cystic"]


def nested(root, layout, alike=False):
    """Eight outer folders, with five inner ones each, of four images."""
    images = {}
    for n in range(COUNT):
        outer, inner = n // 20, n // FRAMES
        fields = {"kind": KINDS[outer], "o": outer, "i": inner, "j": inner % 5, "k": n % 2}
        name = f"{'ab'[outer % 2]}/{layout.format(**fields)}/{n}.png"
        images[name] = shot(outer, n) if alike else scene(n)
    return write(root, images)


@pytest.mark.parametrize(
    ("layout", "count"),
    [
        ("SOB/{kind}/SOB_{i}/{k}00X", 40),
        ("type{o}/patient_{i}", 40),
        ("kind{o}_{k}/scan{i}", 40),
        ("patient{o}/study{i}", 8),
        ("{o}/visit{j}", 8),
    ],
)
def test_the_level_of_the_groups_is_found(tmp_path, layout, count):
    splits = load(nested(tmp_path / "photos", layout))
    assert f"160 images are in {count} groups" in splits.notes[0]
    assert kept_apart(splits, lambda path: int(path.rpartition("/")[2][:-4]) * count // COUNT)


@pytest.mark.parametrize(("layout", "alike"), [("{o}/s{i}", False), ("{kind}/s{i}", True)])
def test_two_possible_levels_are_refused_with_a_pattern_for_each(tmp_path, layout, alike):
    root = nested(tmp_path / "photos", layout, alike)
    with pytest.raises(HatchrunError, match="Two levels") as refusal:
        load(root)
    patterns = re.findall(r"group_pattern='(.*?)'", str(refusal.value))
    for pattern, count in zip(patterns, [8, 40], strict=True):
        splits = load(root, group_pattern=pattern)
        assert len({x for split in each_split(splits) for x in split.groups}) == count


@pytest.mark.parametrize("shown", [False, True])
def test_a_run_names_groups_only_if_it_shows_images(cli, no_figures, unrelated, shown):
    read(unrelated, patient=lambda n: f"smith{n // FRAMES}")
    data = f"task.path={unrelated}", f"task.labels={unrelated.parent / 'labels.csv'}"
    quick = "task.model=lenet", "train.epochs=1", "ensemble_size=2", "output_dir=o"
    cli("task=folder", *data, *quick, *["report.images=true"] * shown)
    for file in Path("o/report.html"), next(Path("o").glob("*/run.json")):
        text = file.read_text(encoding="utf-8")
        assert "in 40 groups" in text and ("smith" in text) == shown


def test_a_few_long_clips_under_an_id_are_groups(tmp_path):
    root = write(tmp_path / "photos", {f"im{n}.png": shot(n // 20, n) for n in range(COUNT)})
    splits = read(root, label=lambda n: "ab"[n // 20 % 2], seq_id=lambda n: f"s{n // 20}")
    assert 'group from "seq_id"' in splits.notes[0]
    assert kept_apart(splits, lambda path: burst(path) * FRAMES // 20)


def test_new_rows_below_the_last_name_are_not_put_into_its_group(unrelated):
    contents = {"label": lambda n: "ab"[n >= 80], "patient": lambda n: f"P{n}" * (n < 130)}
    assert not any("Kept each group" in note for note in read(unrelated, **contents).notes)


def test_too_few_videos_in_each_class_are_refused(tmp_path):
    frames = {f"{'ab'[n // 20 % 2]}/video{n // 20}/{n}.png": shot(n // 20, n) for n in range(120)}
    root = write(tmp_path / "photos", frames)
    with pytest.raises(HatchrunError, match="seem to be patients, sites or videos"):
        load(root)
    assert len(load(root, group_pattern="(.*)").test) == 24


@pytest.mark.parametrize("shown", [False, True])
def test_a_patients_folder_is_not_named_by_the_reports_paths(cli, no_figures, tmp_path, shown):
    names = [f"{'ab'[n // FRAMES % 2]}/smith{n // FRAMES}/{n}.png" for n in range(COUNT)]
    typed = f"task.path={write_scenes(tmp_path / 'photos', names)}", f"report.images={shown}"
    cli(
        "task=folder",
        *typed,
        "task.model=digitnet",
        "method=vanilla",
        "budget=0.02",
        "output_dir=o",
    )
    page = Path("o/report.html").read_text(encoding="utf-8")
    assert ("smith" in page, "/…/" in page) == (shown, not shown)
    assert "smith" in next(Path("o").glob("*/predictions.csv")).read_text()
