"""Columns that say yes or no, and the sets of them that mark one class in each row."""

import numpy as np

from hatchrun.data.folder.sheet.cells import value, whole_number
from hatchrun.data.folder.sheet.table import Table
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

YES = {"1", "true", "yes", "y", "x"}
NO = {"0", "false", "no", "n", ""}
MOST_UNMARKED = 0.05  # more rows than this that say no to every class are a class of their own

type Flags = dict[str, np.ndarray]  # by header; true in each row that says yes


def find_flags(table: Table) -> Flags:
    flags = {}
    for header, cells in table.columns.items():
        said = {cell: whole_number(value(cell)).lower() for cell in set(cells)}
        if header != table.file_header and set(said.values()) <= YES | NO:
            flags[header] = np.array([said[cell] in YES for cell in cells], bool)
    return flags


def exclusive_runs(table: Table, flags: Flags) -> list[list[str]]:
    """The runs of adjacent columns in which no row has two marks, and most rows have one."""
    headers = list(table.columns)
    runs: list[list[str]] = []
    start = 0
    while start < len(headers):
        marks, run = np.zeros(len(table.files), bool), []
        for header in headers[start:]:
            if header not in flags or (marks & flags[header]).any():
                break
            marks |= flags[header]
            run.append(header)
        used = [header for header in run if flags[header].any()]
        if len(used) > 1 and _unmarked(table, run, marks).mean() <= MOST_UNMARKED:
            runs.append(run)
            start += len(run)
        else:
            start += 1
    return runs


def marked_classes(table: Table, headers: list[str], flags: Flags) -> list[str]:
    """The header of the column that each row marks, or nothing if it marks none."""
    if others := [header for header in headers if header not in flags]:
        raise HatchrunError(
            f"Several label columns must each hold 0 or 1, but {others[0]} in {table.sheets[0]} "
            "has other values. Correct them, or give task.columns.label one column."
        )
    marks = np.stack([flags[header] for header in headers], axis=1)
    if (several := np.flatnonzero(marks.sum(axis=1) > 1)).size:
        both = [header for header in headers if flags[header][several[0]]]
        raise HatchrunError(
            f"{table.where(several[0])} marks {' and '.join(both)}. An image can have only one "
            f"class, and {len(several):,} of the rows have several. Correct them, or learn one "
            f"column at a time, as in task.columns.label={both[0]}."
        )
    if (unmarked := _unmarked(table, headers, marks.any(axis=1))).mean() > MOST_UNMARKED:
        raise HatchrunError(
            f"{table.where(int(unmarked.argmax()))} marks none of {abbreviate(headers)}, and "
            f"{unmarked.sum():,} rows are like it. If they are a class, add a column for it. If "
            "they have no label, remove them."
        )
    return [headers[row.argmax()] if row.any() else "" for row in marks]


def _unmarked(table: Table, headers: list[str], marked: np.ndarray) -> np.ndarray:
    """The rows that say no to every class. A row that was left empty only has no label."""
    answered = np.zeros_like(marked)
    for row in np.flatnonzero(~marked):
        answered[row] = any(table.columns[header][row] for header in headers)
    # Two columns of rare remarks are no classes, however empty the other rows are.
    return answered if marked.mean() > 0.25 else ~marked
