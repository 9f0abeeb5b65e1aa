"""What kind of target a sheet's label columns hold, and each row's label."""

from typing import NamedTuple

from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.sheet import label_sets, numbers
from hatchrun.data.folder.sheet.flags import Flags, mark_one_class, marked_classes
from hatchrun.data.folder.sheet.roles import Wanted
from hatchrun.data.folder.sheet.spellings import read_classes
from hatchrun.data.folder.sheet.table import Table
from hatchrun.utils.errors import HatchrunError


class Labels(NamedTuple):
    kind: str  # classes, multilabel or regression
    # For each row: its class, a JSON list of its labels, or its number. Nothing if it has none.
    cells: list[str]
    names: list[str]  # of multi-label targets: all the labels


def read_labels(
    table: Table, headers: list[str], flags: Flags, wanted: Wanted, notes: Notes
) -> Labels:
    kind = _kind(table, headers, flags, wanted)
    if kind == "regression":
        return Labels(kind, numbers.read_numbers(table, headers[0]), [])
    if kind == "classes" and headers[1:]:
        return Labels(kind, marked_classes(table, headers), [])
    if kind == "classes":
        return Labels(kind, read_classes(table, headers[0], notes), [])
    if headers[1:] or (headers[0] in flags and not wanted.separator):
        return Labels(kind, *label_sets.from_columns(table, headers))
    return Labels(kind, *label_sets.from_cells(table, headers[0], wanted.separator, notes))


def _kind(table: Table, headers: list[str], flags: Flags, wanted: Wanted) -> str:
    if wanted.separator and (headers[1:] or wanted.target not in ("auto", "multilabel")):
        raise HatchrunError(
            "task.label_separator splits the cells of one column into several labels. Leave it "
            "out, or choose one column and task.target=multilabel."
        )
    if wanted.target == "regression" and headers[1:]:
        raise HatchrunError(
            f"A regression learns one column. Choose it, as in task.columns.label={headers[0]}."
        )
    if wanted.target != "auto":
        return wanted.target
    if headers[1:]:
        # Unless the user chose the columns, a few rows with two marks may be slips.
        is_one_hot = mark_one_class(table, headers, flags, not wanted.columns.get("label"))
        return "classes" if is_one_hot else "multilabel"
    cells, column = table.labelled_cells(headers[0]), f"{headers[0]} in {table.sheets[0]}"
    lists = [found for cell in set(cells) if (found := label_sets.as_list(cell)) is not None]
    if wanted.separator or any(len(each) != 1 for each in lists):
        return "multilabel"
    if numbers.has_fractions(values := numbers.numbers_in(cells)):
        return "regression"
    if numbers.are_many_and_rare(values):
        raise HatchrunError(
            f"{column} has {len(values):,} different whole numbers, many with only a few images. "
            "If they measure something, such as an age, add task.target=regression. If they "
            "number classes, add task.target=classes."
        )
    if joined := label_sets.combination(cells):
        raise HatchrunError(
            f'{column} has cells such as "{joined[0]}". If those are several labels, add '
            f"'task.label_separator={joined[1]}'. If each combination is a class of its own, add "
            "task.target=classes."
        )
    return "classes"
