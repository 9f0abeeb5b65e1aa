"""Several labels on an image: in a yes-or-no column for each, or listed in one cell."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable

from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.sheet.cells import value
from hatchrun.data.folder.sheet.flags import YES, require_answers
from hatchrun.data.folder.sheet.headers import SUGGESTED
from hatchrun.data.folder.sheet.table import Table
from hatchrun.utils.text import counted

SEPARATORS = ";|,"
NONE = "none"  # says that an image has none of the labels

type LabelSets = tuple[list[str], list[str]]  # each row's JSON list or nothing, and all the labels


def from_columns(table: Table, headers: list[str]) -> LabelSets:
    """A row that leaves a label open has no labels that could be learnt."""
    require_answers(table, headers)
    rows = list(zip(*(table.columns[header] for header in headers), strict=True))
    # Where no is written as 0, an empty cell is a gap. Where yes is a tick, it means no.
    answers = Counter(bool(cell) for row in rows if any(row) for cell in row if not _is_yes(cell))
    empty_is_no = answers[False] > answers[True]

    def listed(row: tuple[str, ...]) -> str:
        if not all(value(cell) or (empty_is_no and not cell) for cell in row):
            return ""
        return as_cell(header for header, cell in zip(headers, row, strict=True) if _is_yes(cell))

    return list(map(listed, rows)), headers


def from_cells(table: Table, header: str, separator: str | None, notes: Notes) -> LabelSets:
    cells = table.labelled_cells(header)
    plain = [cell for cell in set(cells) if as_list(cell) is None]
    separator = separator or next((x for x in SEPARATORS if any(x in y for y in plain)), ";")
    parts = {cell: as_list(cell) or [] for cell in set(cells)}
    parts |= {cell: cell.split(separator) for cell in plain}
    lists = {k: [*filter(None, map(str.strip, x))] for k, x in parts.items() if value(k)}
    # Another separator may have been typed here and there. The labels that it joins show that.
    known = {label for labels in lists.values() for label in labels}
    lists = {k: [x for each in labels for x in _parts(each, known)] for k, labels in lists.items()}
    counts = Counter(label for cell in cells for label in lists.get(cell, []))
    usual: dict[str, str] = {}  # the commonest spelling of each label
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual.setdefault(_folded(label), label)
    usual.pop(NONE, None)
    spelt = {
        cell: as_cell(sorted({usual[key] for key in map(_folded, labels) if key in usual}))
        for cell, labels in lists.items()
    }
    rows = [spelt.get(cell, "") for cell in cells]
    # An empty cell is how most sheets say none. But not one that has another way to say it, and
    # not on a row that is waiting for its label.
    if not any(cell.casefold() in (NONE, as_cell([])) for cell in table.columns[header]):
        waiting = table.columns.get(SUGGESTED, [""] * len(cells))
        empty = [i for i, file in enumerate(table.files) if file and not cells[i] + waiting[i]]
        for row in empty:
            rows[row] = as_cell([])
        if empty:
            notes.add(f"Read {counted(len(empty), 'empty cell')} as having none of the labels")
    return rows, sorted(usual.values())


def as_cell(labels: Iterable[str]) -> str:
    return json.dumps(list(labels), ensure_ascii=False)


def as_list(cell: str) -> list[str] | None:
    """The labels in a list as JSON or Python writes it, or None if the cell is no such list."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            found = ast.literal_eval(cell)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None
    return [*map(str, found)] if isinstance(found, list) else None


def combination(cells: Iterable[str]) -> tuple[str, str] | None:
    """A cell that only joins labels which also stand alone, with its separator."""
    labels = set(cells) - {""}
    cell = min((x for x in labels if _parts(x, labels)[1:]), default=None)
    return (cell, next(x for x in SEPARATORS if x in cell)) if cell else None


def _parts(text: str, labels: set[str]) -> list[str]:
    """The labels that the text joins, or else the text itself."""
    parts = [part.strip() for part in re.split(f"[{SEPARATORS}]", text)]
    return parts if labels.issuperset(parts) else [text]


def _is_yes(cell: str) -> bool:
    return bool(YES.fullmatch(cell))


def _folded(label: str) -> str:
    """Rust and rust are one label, but A and a are two."""
    return label.casefold() if len(label) > 1 and label[0].isalnum() else label
