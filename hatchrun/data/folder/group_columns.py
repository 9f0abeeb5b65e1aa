"""Which columns of a sheet name groups."""

import re

import numpy as np

from hatchrun.data.folder.evidence import FEWEST_GROUPS, Evidence, merge, sizes_of
from hatchrun.data.folder.sheet.headers import TWO_MEANINGS, plain
from hatchrun.data.folder.sheet.rows import Sheet, group_name
from hatchrun.data.splitting.separation import numbered
from hatchrun.utils.errors import HatchrunError

type Names = list[str]  # each image's group, or nothing if it is in none


def declared_columns(sheet: Sheet, files: list[str], evidence: Evidence) -> dict[str, Names]:
    """The columns that the user or a header such as `patient` gives as groups.

    These need no likeness between their images, since thumbnails miss much that a network sees.
    """
    columns = {}
    for header in sheet.named_groups:
        names = _names(sheet, header, files, evidence)
        if sheet.roles.group or (any(names) and not _are_kinds(header, names, evidence)):
            columns[header] = names
    ungrouped = sum(not any(names) for names in zip(*columns.values(), strict=True))
    if 2 * ungrouped > len(files):
        raise HatchrunError(
            f"The group column {' or '.join(columns)} of {sheet.table.sheets[0]} is empty for "
            f"{ungrouped:,} of {len(files):,} images, so a group could end up on both sides of a "
            "split. Fill it in on every row, with a name of its own for an image that is in no "
            "group. Or ignore it with task.columns.group=none."
        )
    return columns


def revealed_columns(
    sheet: Sheet, files: list[str], evidence: Evidence, known: np.ndarray, declared: list[str]
) -> dict[str, Names]:
    """The other columns with many small groups of alike images, beyond the `known` groups."""
    if sheet.roles.group is not None:
        return {}
    headers = [header for header in sheet.spare_columns if header not in declared]
    headers = [x for x in headers if len(set(sheet.table.columns[x])) >= FEWEST_GROUPS]
    candidates = {header: _names(sheet, header, files, evidence) for header in headers}
    columns = {}
    # The finest go first, so that a camera is not taken for a group just because its bursts are.
    for header, names in sorted(candidates.items(), key=lambda each: -len(set(each[1]))):
        ranks = _ranks(names)
        ids = as_numbers(names) if ranks is None else ranks
        merged = merge(known, ids)
        # An id whose images share their class is a group even if the thumbnails do not show it.
        is_id = re.search(r"(?i:(\b|_)id)$|[a-z]I[dD]$", header) and (known < 0).all()
        if not (evidence.are_many_and_small(ids) and evidence.are_many_and_small(merged)):
            # A few long clips in each class look like kinds of it, so the header must decide.
            few_large = is_id and evidence.per_class(ids) >= FEWEST_GROUPS
            if not (few_large and evidence.share_a_class(ids) and evidence.look_alike(ids)):
                continue
        if (is_id and evidence.share_a_class(ids)) or evidence.look_alike(
            ids, known, ordered=ranks is not None and not is_id
        ):
            columns[header], known = names, merged
    return columns


def as_numbers(names: Names) -> np.ndarray:
    return numbered(name or None for name in names)


def _names(sheet: Sheet, header: str, files: list[str], evidence: Evidence) -> Names:
    """A column's values, filled down if it names each group only on the group's first row."""
    cells = sheet.table.columns[header]
    places = {row.file: row.place for row in sheet.rows}
    spelling = {cell: group_name(cell) for cell in set(cells)}
    names = [spelling[cells[places[file]]] for file in files]
    written = [cell for cell in cells if cell]
    # Empty cells that only come after all the names are new rows, which are in no group yet.
    if not cells[0] or all(cells[: len(written)]) or 2 * len(set(written)) <= len(written):
        return names
    above = ""
    filled = [above := cell or above for cell in cells]
    guess = [spelling[filled[places[file]]] for file in files]
    ids = as_numbers(guess)
    plausible = 4 * sizes_of(ids).max(initial=0) <= len(files)
    # In a sheet that is sorted by class most runs of rows have one class, so all of them must.
    shown = plausible and (evidence.share_a_class(ids, always=True) or evidence.look_alike(ids))
    return guess if shown else names


def _are_kinds(header: str, names: Names, evidence: Evidence) -> bool:
    """Whether a header with two meanings is over kinds, as group is over treated and control."""
    distinct, ids = set(names) - {""}, as_numbers(names)
    if plain(header) not in TWO_MEANINGS or re.search(r"\d", "".join(distinct)):
        return False
    follows_class = evidence.per_class(ids) == 1
    return follows_class or (len(distinct) < FEWEST_GROUPS and not evidence.look_alike(ids))


def _ranks(names: Names) -> np.ndarray | None:
    """Each value's rank if all of them are numbers, and -1 for an empty one."""
    try:
        numbers = {name: float(name.replace(",", ".")) for name in set(names) if name}
    except ValueError:
        return None
    ranks = {name: rank for rank, name in enumerate(sorted(numbers, key=lambda x: (numbers[x], x)))}
    return np.array([ranks.get(name, -1) for name in names], np.int64)
