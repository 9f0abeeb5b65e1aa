"""What a sheet says about each image."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.sheet.cells import value, whole_number
from hatchrun.data.folder.sheet.files import FileIndex
from hatchrun.data.folder.sheet.flags import NO, find_flags
from hatchrun.data.folder.sheet.headers import USUAL, suggests
from hatchrun.data.folder.sheet.labels import Labels, read_labels
from hatchrun.data.folder.sheet.roles import Roles, Wanted, choose_roles
from hatchrun.data.folder.sheet.splits import read_splits
from hatchrun.data.folder.sheet.table import Table, read_table
from hatchrun.utils.errors import HatchrunError, suggest
from hatchrun.utils.text import abbreviate, counted


class Row(NamedTuple):
    file: str
    label: str  # as in `Labels.cells`
    split: str  # train, val, test or empty
    place: int  # its index in the table


@dataclass(frozen=True)
class Sheet:
    table: Table
    roles: Roles
    labels: Labels
    named_groups: list[str]  # the columns that the user or a header gives as groups
    rows: list[Row]  # one for each labelled image, in the order of their paths

    @property
    def spare_columns(self) -> list[str]:
        """The headers of the columns that are not the file, the label, the split or a tick."""
        roles = self.roles
        taken = {self.table.file_header, *roles.label, *roles.split, *roles.checked}
        return [header for header in self.table.columns if header not in taken]

    @property
    def checked(self) -> list[str]:
        """The files whose labels the user has checked. Any tick, name or date says so."""
        columns = [self.table.columns[header] for header in self.roles.checked]
        ticked = (zip(self.table.files, cells, strict=True) for cells in columns)
        return [file for pairs in ticked for file, cell in pairs if not NO.fullmatch(value(cell))]

    def describe(self, groups: list[str]) -> str:
        """Every column with its role, given the headers of those that turned out to be groups."""
        table, roles = self.table, self.roles
        used = {"file": [table.file_header], "label": roles.label}
        used |= {"group": groups, "split": roles.split, "checked": roles.checked}
        parts = [f"{role} from {_quoted(headers)}" for role, headers in used.items() if headers]
        if unused := [header for header in self.spare_columns if header not in groups]:
            parts.append(f"unused: {_quoted(unused)}")
        return f"Read {', '.join(map(table.name, table.sheets))}: {'; '.join(parts)}."


def read_sheet(sheets: Sequence[Path], wanted: Wanted, notes: Notes) -> Sheet:
    if unknown := sorted(wanted.columns.keys() - USUAL.keys()):
        raise HatchrunError(f"task.columns has no {unknown[0]}. {suggest(unknown[0], USUAL)}")
    index = FileIndex(notes)
    table = read_table(sheets, index, str(wanted.columns.get("file") or "") or None)
    flags = find_flags(table)
    roles = choose_roles(table, flags, wanted)
    if sheets[1:]:
        _require_labels_in_each(table, roles.label)
    found = read_labels(table, roles.label, flags, wanted, notes)
    labels = found.cells
    splits = read_splits(table, roles.split, flags)
    groups = roles.group
    if groups is None:
        groups = [x for x in table.columns if suggests(x, "group")]
        groups = [x for x in groups if x not in (table.file_header, *roles.label, *roles.split)]
    for header in groups:
        for other in [*roles.label, *roles.split]:
            _refuse_if_given_once(table, header, other)

    # The different things that the sheet says about each file, with the row that says each.
    claims: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for row, file in enumerate(table.files):
        if file and labels[row]:
            names = (group_name(table.columns[header][row]) for header in groups)
            claims[file].setdefault((labels[row], splits[row], *names), row)
    _note_left_out(table, index, claims, notes)
    kept = [row for file in index.files if len(claims[file]) == 1 for row in claims[file].values()]
    rows = [Row(table.files[row], labels[row], splits[row], row) for row in kept]
    contents = Sheet(table, roles, found, groups, rows)
    notes.sentences.insert(0, contents.describe(groups))
    return contents


def group_name(cell: str) -> str:
    return whole_number(value(cell)).casefold()


def _quoted(headers: list[str]) -> str:
    return abbreviate([f'"{header}"' for header in headers], 50)


def _require_labels_in_each(table: Table, headers: list[str]) -> None:
    """A sheet that adds images must label some of them."""
    adding = dict.fromkeys(sheet for sheet, _ in table.sources)
    if others := [sheet for sheet in adding if table.filled[sheet].isdisjoint(headers)]:
        raise HatchrunError(
            f"{others[0]} has no labels under {_quoted(headers)}. Fill them in, and give the label "
            "column one header in all the sheets. A run's split.csv always calls it label."
        )


def _refuse_if_given_once(table: Table, group: str, header: str) -> None:
    """Refuse a label that is written only on each patient's first row."""
    cells, names = table.columns[header], table.columns[group]
    if 4 * cells.count("") < len(cells) or not cells[0] or len(set(cells) - {""}) < 2:
        return
    previous, starts = "", []
    for name in names:
        starts.append(name not in ("", previous))
        previous = name or previous
    # A block of rows without either, such as the new rows of split.csv, belongs to no row above.
    gaps = sum(bool(above) and not cell for above, cell in pairwise(cells))
    if starts == list(map(bool, cells)) and 4 * gaps > sum(starts):
        raise HatchrunError(
            f"In {table.sheets[0]}, {header} is filled in only on the first row of each {group}. "
            "If it holds for the rows below, fill it in there too. If not, remove those rows."
        )


def _note_left_out(
    table: Table, index: FileIndex, claims: dict[str, dict[tuple[str, ...], int]], notes: Notes
) -> None:
    missing = [row for row, file in enumerate(table.files) if not file]
    cells = table.columns[table.file_header]
    # Of an absolute path only the name is shown, because the notes go into the report.
    names = [re.sub(r"^([A-Za-z]:)?[\\/].*[\\/]", "", cells[row]) for row in missing]
    rows = [f"row {table.short(table.sources[row])}" for row in missing]
    notes.leave_out(names, "named in the sheet but not found", rows)
    if nameless := [f"row {table.short(source)}" for source in table.nameless]:
        notes.add(f"Ignored {counted(len(nameless), 'row')} with no file name", nameless)
    notes.leave_out([f for f in index.files if f not in claims], "with no label in the sheet")
    disputed = {
        file: "rows " + ", ".join(table.short(table.sources[row]) for row in each.values())
        for file, each in claims.items()
        if len(each) > 1
    }
    notes.leave_out(list(disputed), "whose rows contradict each other", list(disputed.values()))
