"""Labels from a sheet give what class folders give."""

import json

import openpyxl
import pytest
from pictures import digests, each_split, kept_apart, load, write_scenes

from hatchrun.data import FolderInfo, describe_folder, list_images
from hatchrun.utils.errors import HatchrunError

ROWS = [(f"{n:03}", ("1", "10", "2")[n % 3]) for n in range(30)]


@pytest.fixture
def root(tmp_path):
    return write_scenes(tmp_path / "flat", [f"img/{name}.png" for name, _ in ROWS])


@pytest.fixture
def expected(tmp_path):
    return digests(load(write_scenes(tmp_path / "sorted", [f"{y}/{n}.png" for n, y in ROWS])))


def sheet(root, head="file,label\n", row="img/{n}.png,{y}\n", tail="", rows=ROWS):
    lines = [row.format(n=n, y=y, i=int(n), p=int(n) // 3) for n, y in rows]
    (file := root.parent / "labels.csv").write_bytes((head + "".join(lines) + tail).encode())
    return file


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("file,label\n", "img/{n}.png,{y}\n"),
        ("\ufeffFile name;Class\r\n", "img\\{n}.png;{y}\r\n"),
        ("Parts, by line\nExported,today\n\n,\nImage , Label\n", " {n}.PNG , {y} \n,\n\n"),
        ("sep=;\nDatei;Sorte\n", '"./img/{n}.png";"{y},0"\n'),
        (",notes,category,path\n", '{i},"a, b",{y}.0,C:\\Users\\me\\flat\\img\\{n}.png\n'),
        ("label\tid\n", "{y}\t{i}\n"),
        ("", "{n}.png,{y}\n"),
        (",label\n", "{n}.png,{y}\n"),
        ("file,label,notes\n", '{n}.png,{y},"two lines,\nlike 000.png"\n'),
        ("file,label,notes\n", '{n}.png,{y},5" wide\n'),
        ("", '{{"file_name": "img/{n}.png", "label": {y}, "box": [1, 2]}}\n'),
        ("", '{{"labels": ["{y}"], "image": "{n}.png"}}\n\n'),
    ],
)
def test_sheets_as_people_save_them(root, expected, head, row):
    splits = load(root, labels=sheet(root, head, row, rows=[*ROWS[::-1], ROWS[0]]))
    assert digests(splits) == expected
    assert not splits.left_out


def test_excel(root, expected):
    book = openpyxl.Workbook()
    book.active.append(["Read me", 1])
    page = book.create_sheet("labels")
    for row in [
        ["Title"],
        [],
        [None, "Photo", "Class"],
        *([None, f"{n}.png", int(y)] for n, y in ROWS),
    ]:
        page.append(row)
    book.save(root / "labels.xlsx")
    assert digests(load(root, labels="labels.xlsx")) == expected
    assert describe_folder(list_images(root, root / "labels.xlsx")) == FolderInfo(16, 16, False)
    book.copy_worksheet(page)
    book.save(root / "labels.xlsx")
    with pytest.raises(HatchrunError, match="several worksheets"):
        load(root, labels=root / "labels.xlsx")


def test_a_sheet_follows_the_folders_splits_and_groups(tmp_path):
    names = [
        f"{'test' if n > 47 else 'train'}/{'ab'[n // 3 % 2]}/p{n // 3}/{n}.png" for n in range(60)
    ]
    root = write_scenes(tmp_path / "photos", names)
    labels = sheet(root, tail="".join(f"{name},{name.split('/')[1]}\n" for name in names), rows=[])
    assert digests(load(root, labels=labels)) == digests(load(root))


def test_numbered_patients_are_not_mistaken_for_numbered_classes(tmp_path):
    rows = [(f"{n // 3}/{n}", n // 3 % 2) for n in range(36)]
    root = write_scenes(tmp_path / "photos", [f"{name}.png" for name, _ in rows])
    labels = sheet(root, tail="".join(f"{name}.png,{y}\n" for name, y in rows), rows=[])
    assert "36 images are in 12 groups" in load(root, labels=labels).notes[1]


def test_columns_are_named_or_found_by_their_headers(root):
    labels = sheet(root, "file,verdict,by,Patient ID\n", "{n}.png,{y},me,{p}\n")
    splits = load(root, labels=labels)
    assert kept_apart(splits, lambda path: int(path[4:7]) // 3)
    assert splits.notes[0] == (
        'Read labels.csv: file from "file"; label from "verdict"; group from "Patient ID"; '
        'unused: "by".'
    )
    assert len(load(root, labels=labels, columns={"label": "verdict", "group": "none"}).notes) == 1
    with pytest.raises(HatchrunError, match="Did you mean verdict"):
        load(root, labels=labels, columns={"label": "verdikt"})


def test_a_split_column(root):
    rows = [(n, f"{y},{(['train'] * 3 + ['Valid', 'TEST'])[int(n) // 6]}") for n, y in ROWS]
    splits = load(root, labels=sheet(root, "file,label,split\n", rows=rows), presplit_only=True)
    assert [len(split) for split in each_split(splits)] == [18, 3, 3, 6]
    assert sorted(splits.test.paths) == [f"img/{n:03}.png" for n in range(24, 30)]


def test_missing_unlabelled_and_contradictory_rows_are_named(root):
    tail = "/home/me/gone.png,1\nimg/000.png,2\nimg/029.png,#REF!\n,2\n"
    splits = load(root, labels=sheet(root, tail=tail, rows=ROWS[:28]))
    assert splits.left_out == [
        ("gone.png", "named in the sheet but not found (row 30)"),
        ("img/028.png", "with no label in the sheet"),
        ("img/029.png", "with no label in the sheet"),
        ("img/000.png", "whose rows contradict each other (rows 2, 31)"),
    ]
    assert sum(map(len, each_split(splits))) == 27


def test_labels_stay_text(root):
    names = ["NA", "None", "01", "A", "a", "Cat", "cat", "cat"]
    rows = [(n, names[int(n) % 8]) for n, _ in ROWS]
    assert load(root, labels=sheet(root, rows=rows)).classes == [
        "01",
        "A",
        "NA",
        "None",
        "a",
        "cat",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row": "other/{n}.jpg,{y}\n"}, "No column .* names an image"),
        ({"row": "x{n}.png,{y}\n", "tail": "000.png,1"}, "30 of the images .* are not under"),
        ({"row": "{n}.png,{y}\n", "tail": "000.png,1,5"}, "Row 32 .* more cells"),
        ({"row": "{n}.png,1\n"}, "only one class"),
        ({"head": "file,taken\n", "row": "{n}.png,May {i}\n"}, "which column .* is the label"),
        (
            {"head": "file,part\n", "row": "{n}.png,train\n", "tail": "0,test"},
            "which column .* is the label",
        ),
        ({"head": "file\n", "row": "{n}.png\n"}, "which column .* is the label"),
        ({"head": "file,label,split\n", "row": "{n}.png,{y},{p}\n"}, "Row 2 .* split .0."),
    ],
)
def test_a_sheet_that_cannot_be_used_says_why(root, options, message):
    with pytest.raises(HatchrunError, match=message):
        load(root, labels=sheet(root, **options))


def test_a_name_that_fits_two_files_is_refused(root):
    write_scenes(root, ["more/000.png"])
    with pytest.raises(HatchrunError, match=r"could be img/000\.png or more/000\.png"):
        load(root, labels=sheet(root, row="{n}.png,{y}\n"))


@pytest.mark.parametrize(
    ("name", "message"), [("a.csv", "not UTF-8"), ("a.xlsx", "Cannot read"), ("a.xls", "as .xlsx")]
)
def test_a_file_that_cannot_be_read_says_why(root, name, message):
    (root / name).write_bytes("file,label\n000.png,café".encode("cp1252"))
    with pytest.raises(HatchrunError, match=message):
        load(root, labels=root / name)


@pytest.mark.parametrize("later", ["", '5"', '"fine"', "x" * 140_000], ids=len)
def test_an_unclosed_quote_is_refused_with_its_line(root, later):
    remarks = {19: '"blurred', 25: later}
    rows = [(n, f"{y},{remarks.get(int(n), '')}") for n, y in ROWS]
    with pytest.raises(HatchrunError, match=r"Line 21 of .* opens a quote"):
        load(root, labels=sheet(root, "file,label,notes\n", rows=rows))


@pytest.mark.parametrize("row", ["{n}.png,{y}\n", "{n},{y}\n"])
def test_a_long_sheet_says_that_most_files_are_missing(root, row):
    others = [(f"{n}", n % 2) for n in range(1000, 21_000)]
    rows = [*others[:10_001], *ROWS, *others[10_001:]]
    with pytest.raises(HatchrunError, match=r"Most files are missing: 20,000 .* and 30 are"):
        load(root, labels=sheet(root, row=row, rows=rows))


def test_json_as_one_list_and_with_a_broken_line(root, expected):
    records = [{"file_name": f"{n}.png", "label": y} for n, y in ROWS]
    (root / "all.json").write_text(json.dumps(records, indent=1))
    assert digests(load(root, labels="all.json")) == expected
    (root / "cut.jsonl").write_text("\n".join(map(json.dumps, records))[:-5])
    with pytest.raises(HatchrunError, match=r"Line 30 of .* JSON"):
        load(root, labels="cut.jsonl")


def test_a_sheet_in_each_split_names_the_files_beside_it(tmp_path):
    names = [f"{split}/{n}.png" for split in ("train", "test") for n in range(30)]
    root = write_scenes(tmp_path / "photos", names)
    (root / "train/7.png").unlink()
    with pytest.raises(HatchrunError, match=r"task\.labels=train/metadata\.csv"):
        (root / "train/metadata.csv").write_text(
            "file_name,label\n" + "".join(f"{n}.png,{'ab'[n % 2]}\n" for n in range(30))
        )
        load(root)
    alone = load(root, labels="train/metadata.csv")
    assert all(path.startswith("train/") for split in each_split(alone) for path in split.paths)
    (root / "test/metadata.csv").write_text(
        "label,file_name\n" + "".join(f"{'ba'[n % 2]},{n}.png\n" for n in range(30))
    )
    splits = load(root, labels="train/metadata.csv")
    tested = dict(zip(splits.test.paths, splits.test.labels.tolist(), strict=True))
    assert tested == {f"test/{n}.png": 1 - n % 2 for n in range(30)}
    assert [path for path, _ in splits.left_out] == ["7.png"]


def test_other_cells_tell_images_of_one_name_apart(tmp_path):
    root = write_scenes(tmp_path / "photos", [f"{y}/{n}.png" for y in "ab" for n in range(15)])
    labels = sheet(root, row="{n}.png,{y}\n", rows=[(n, y) for y in "ab" for n in range(15)])
    assert digests(load(root, labels=labels)) == digests(load(root))


def test_two_columns_of_different_images_are_refused(root):
    rows = [(n, f"{y},{int(n) + 15:03}.png") for n, y in ROWS[:15]]
    labels = sheet(root, "left,label,right\n", rows=rows)
    with pytest.raises(HatchrunError, match=r"left and right .* task\.columns\.file"):
        load(root, labels=labels)
    assert min(load(root, labels=labels, columns={"file": "right"}).train.paths) >= "img/015"
