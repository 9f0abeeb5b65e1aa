"""Columns that say yes or no, and the sets of them that mark one class in each row."""

import re
from collections import Counter

import numpy as np

from hatchrun.data.folder.sheet.cells import value
from hatchrun.data.folder.sheet.table import Table
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

YES = re.compile(r"1([.,]0+)?(e\+0+)?|true|yes|y|x", re.IGNORECASE)
NO = re.compile(r"0([.,]0+)?(e\+0+)?|false|no|n|", re.IGNORECASE)
# Up to this fraction of the rows may be mistakes. They are named, but do not hide a column's role.
MOST_SLIPS = 0.05

type Flags = dict[str, np.ndarray]  # by header; true in each row that says yes


def find_flags(table: Table) -> Flags:
    flags = {}
    for header, cells in table.columns.items():
        counts = Counter(filter(None, cells))
        slips = sum(count for cell, count in counts.items() if not _is_answer(cell))
        if header != table.file_header and slips <= MOST_SLIPS * counts.total():
            yes = set(filter(YES.fullmatch, counts))
            flags[header] = np.array([cell in yes for cell in cells], bool) & _present(table)
    return flags


def require_answers(table: Table, headers: list[str]) -> None:
    for header in headers:
        cells = table.columns[header]
        others = {cell for cell in set(cells) if not _is_answer(cell)}
        for row, cell in enumerate(cells):
            if cell in others and table.files[row]:
                raise HatchrunError(
                    f"{table.where(row)} has {cell!r} under {header}, which must hold 0 or 1. "
                    "Correct it, or choose other columns with task.columns."
                )


def exclusive_runs(table: Table, flags: Flags) -> list[list[str]]:
    """The runs of adjacent columns in which nearly every row has exactly one mark."""
    headers = list(table.columns)
    runs: list[list[str]] = []
    start = 0
    while start < len(headers):
        marks, run = np.zeros(len(table.files), bool), []
        for header in headers[start:]:
            if header not in flags:
                break
            twice = (marks & flags[header]).sum()
            if twice > min(MOST_SLIPS * len(marks), flags[header].sum() / 2):
                break
            marks |= flags[header]
            run.append(header)
        used = [header for header in run if flags[header].any()]
        if len(used) > 1 and _unmarked(table, run, marks).mean() <= MOST_SLIPS:
            runs.append(run)
            start += len(run)
        else:
            start += 1
    return runs


def mark_one_class(table: Table, headers: list[str], flags: Flags, with_slips: bool) -> bool:
    """Whether nearly every row has one mark. Only `with_slips` may a few rows have several."""
    counts = sum((flags[x] for x in headers if x in flags), np.zeros(len(table.files), int))
    few_have_several = np.mean(counts > 1) <= MOST_SLIPS * with_slips
    return bool(few_have_several and _unmarked(table, headers, counts > 0).mean() <= MOST_SLIPS)


def marked_classes(table: Table, headers: list[str]) -> list[str]:
    """The header of the column that each row marks, or nothing if it marks none."""
    require_answers(table, headers)
    columns = ([bool(YES.fullmatch(cell)) for cell in table.columns[x]] for x in headers)
    marks = np.stack(list(columns), axis=1) & _present(table)[:, None]
    if (several := np.flatnonzero(marks.sum(axis=1) > 1)).size:
        row = int(several[0])
        both = [headers[place] for place in np.flatnonzero(marks[row])]
        raise HatchrunError(
            f"{table.where(row)} marks {' and '.join(both)}. An image can have only one "
            f"class, and {len(several):,} of the rows have several. Correct them or, if an image "
            "can have several labels, use task.target=multilabel."
        )
    if (unmarked := _unmarked(table, headers, marks.any(axis=1))).mean() > MOST_SLIPS:
        raise HatchrunError(
            f"{table.where(int(unmarked.argmax()))} marks none of {abbreviate(headers)}, and "
            f"{unmarked.sum():,} rows are like it. If they are a class, add a column for it. If "
            "they have no label, remove them. Or use task.target=multilabel."
        )
    return [headers[each.argmax()] if each.any() else "" for each in marks]


def _is_answer(cell: str) -> bool:
    return bool(YES.fullmatch(cell) or NO.fullmatch(value(cell)))


def _present(table: Table) -> np.ndarray:
    """The rows whose image exists. The others, such as a row of totals, say nothing."""
    return np.array(table.files, object) != ""


def _unmarked(table: Table, headers: list[str], marked: np.ndarray) -> np.ndarray:
    """The rows that say no to every class. A row that was left empty only has no label."""
    answered = np.zeros_like(marked)
    for row in np.flatnonzero(~marked & _present(table)):
        answered[row] = any(table.columns[header][row] for header in headers)
    # Two columns of rare remarks are no classes, however empty the other rows are.
    return answered if marked.mean() > 0.25 else ~marked
