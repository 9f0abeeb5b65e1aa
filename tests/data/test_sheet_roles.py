"""A column's role and a label's meaning follow from the contents."""

import csv

import pytest
from pictures import each_split, load, write_scenes

from hatchrun.cli.compose import compose
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import escape_formula

COUNT = 60


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles") / "photos"
    return write_scenes(folder, [f"im{n}.png" for n in range(COUNT)])


@pytest.fixture
def read(root, tmp_path):
    """Each column is a list that is repeated, or a function of the row's number."""

    def read(contents, **columns):
        with (tmp_path / "labels.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["file", *contents])
            for n in range(COUNT):
                cells = (x(n) if callable(x) else x[n % len(x)] for x in contents.values())
                writer.writerow([f"im{n}.png", *cells])
        return load(root, labels=tmp_path / "labels.csv", columns=columns)

    return read


def labels_of(splits):
    return {
        int(path[2:-4]): splits.classes[label]
        for split in each_split(splits)
        for path, label in zip(split.paths, split.labels, strict=True)
    }


def numbers(*sets):
    return sorted(int(path[2:-4]) for split in sets for path in split.paths)


def one_hot(names, yes=1, no=0):
    return {name: [yes if name == other else no for other in names] for name in names}


@pytest.mark.parametrize("marks", [(1, 0), (1.0, 0.0), (True, False), ("x", "")])
@pytest.mark.parametrize("names", [["MEL", "NV", "BCC"], ["person", "train", "target"], ["a", "b"]])
def test_a_column_for_each_class(read, names, marks):
    contents = one_hot(names, *marks) | {"UNK": [marks[1]], "is_test": lambda n: n >= 48}
    splits = read(contents)
    assert labels_of(splits) == {n: names[n % len(names)] for n in range(COUNT)}
    assert numbers(splits.test) == list(range(48, COUNT))


def test_two_readings_of_the_label_are_both_named(read):
    contents = one_hot(["early stage", "late", "none"]) | {"site": "NNSS"}
    with pytest.raises(HatchrunError, match=r"site or \[early stage,late,none\]"):
        read(contents)
    arguments = ["task=folder", "task.columns.label=[early stage, late,none]"]
    columns = compose(arguments, False, None, "config").settings[0].task.columns
    assert read(contents, **columns.model_dump()).classes == ["early stage", "late", "none"]
    assert read(contents, label="site").classes == ["N", "S"]


@pytest.mark.parametrize(("slip", "message"), [("1*", r"has '1\*' under a"), (1, "marks a and b")])
def test_a_slip_does_not_hide_a_column_for_each_class(read, slip, message):
    contents = one_hot("abc") | {"a": lambda n: slip if n == 1 else int(n % 3 == 0), "sex": "mf"}
    with pytest.raises(HatchrunError, match=f"Row 3 .* {message}"):
        read(contents)


def test_a_stray_row_with_no_mark_is_left_out(read):
    splits = read({"a": lambda n: int(n % 2 == 0 and n > 0), "b": [0, 1]})
    assert splits.left_out == [("im0.png", "with no label in the sheet")]


@pytest.mark.parametrize(
    "contents",
    [
        {"verdict": "abc", "taken": lambda n: f"May {n}", "by": ["me"]},
        {"number": [7, 8, 9], "verdict": "abc"},
        {"class_id": [7, 8, 9], "class_name": "abc"},
        {"group": "abc"},
        {"set": "abc"},
        {"site": "NNSS", "label": "abc"},
        {"verdict": "abc", **one_hot("abc")},
        {"category": ["train"] * 3 + ["test"], "verdict": "abc"},
    ],
    ids=" ".join,
)
def test_the_label_is_found_by_its_contents(read, contents):
    assert labels_of(read(contents)) == {n: "abc"[n % 3] for n in range(COUNT)}


def test_an_empty_label_column_is_not_replaced_by_another(read):
    with pytest.raises(HatchrunError, match="label or suggested"):
        read({"label": [""], "suggested": "abc"})


@pytest.mark.parametrize(
    ("header", "rest", "held_out"),
    [
        ("is_valid", False, True),
        ("is_test", 0, 1),
        ("is_training_image", 1, 0),
        ("phase", "Training", "PublicTest"),
        ("dataset", "train", "val"),
        ("part", "", "test"),
    ],
)
@pytest.mark.parametrize("given", [False, True])
def test_a_split_is_found_by_its_contents(read, header, rest, held_out, given):
    contents = {"verdict": "abc", header: lambda n: held_out if n >= 42 else rest}
    splits = read(contents, split=header if given else None)
    assert min(numbers(splits.test)) >= 42 > max(numbers(splits.train))
    assert f'split from "{header}"' in splits.notes[0]


@pytest.mark.parametrize(
    "column",
    [
        {"dataset": ["north", "south"]},
        {"set": [1, 2]},
        {"vehicle": ["train", "bus"]},
        {"covid_test": [0, 0, 0, 1]},
        {"is_valid": [True]},
        {"group": ["treated", "control"]},
        {"lesion": ["mole", "mole", "wart"]},
    ],
    ids=" ".join,
)
def test_a_header_alone_gives_no_role(read, column):
    splits = read({"label": "abc", **column})
    assert splits.notes[0].endswith(f'unused: "{next(iter(column))}".')
    assert numbers(splits.test) == numbers(read({"label": "abc"}).test)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"is_valid": lambda n: n > 3}, "is_valid is true in most rows"),
        ({"phase": lambda n: "tset" if n == 9 else ["train", "test"][n % 2]}, "Row 11 .* 'tset'"),
        ({"one": ["train", "test"], "two": ["test", "train"]}, "the split: one, two"),
    ],
)
def test_a_doubtful_split_is_refused(read, column, message):
    with pytest.raises(HatchrunError, match=message):
        read({"label": "abc", **column})
    assert len(read({"label": "abc", **column}, split="none").test) == 12


@pytest.mark.parametrize(
    "contents",
    [
        {"label": ["+", "-", r"\Delta", r"\delta", r"\pi"]},
        {"label": ["+", "-"]},
        {"label": ["CO", "Co", "Fe"], "number": [1, 2, 3]},
        {"label": ["nan", "roti", "rice"], "number": [1, 2, 3]},
    ],
    ids=lambda contents: " ".join(contents["label"]),
)
def test_a_spelling_that_a_whole_class_has_is_a_class(read, contents):
    assert read(contents).classes == sorted(contents["label"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["CO", "Co", "Fe"], '"CO" in 20 rows and "Co" in 20'), (["a", "b", "?"], r'20 rows .* "\?"')],
)
def test_a_common_spelling_with_two_meanings_is_refused_by_name(read, labels, message):
    with pytest.raises(HatchrunError, match=message):
        read({"label": labels})


def test_slips_are_not_classes(read):
    slips = {0: "Cat", 1: "-", 2: "?", 3: "N/A"}
    splits = read({"label": lambda n: slips.get(n, ["cat", "dog"][n % 2])})
    assert (splits.classes, len(splits.left_out)) == (["cat", "dog"], 3)
    assert read({"label": ["Cat", "dog", "cat", "Dog"], "number": [0, 1]}).classes == ["Cat", "Dog"]


def test_a_written_split_reads_back(tmp_path):
    classes = ["-", "=a", "@B", "@b", "1.0", "Cat", "cat"]
    root = write_scenes(tmp_path / "photos", [f"{y}/{n}.png" for y in classes for n in range(10)])
    first = load(root)
    rows = [
        [path, first.classes[label], group, name]
        for name, split in zip(["train", "val", "val", "test"], each_split(first), strict=True)
        for path, label, group in zip(split.paths, split.labels, split.groups, strict=True)
    ]
    with (tmp_path / "split.csv").open("w", newline="") as file:
        header = ["file", "label", "group", "split"]
        csv.writer(file).writerows(map(escape_formula, row) for row in [header, *rows])
    again = load(root, labels=tmp_path / "split.csv")
    assert (again.classes, again.left_out) == (first.classes, [])
    assert (again.test.digest, again.train.digest) == (first.test.digest, first.train.digest)
    assert again.notes[0].endswith('label from "label"; group from "group"; split from "split".')
