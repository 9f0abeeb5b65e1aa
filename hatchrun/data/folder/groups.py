"""Which patient, site or video each image belongs to. A group stays on one side of every split."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from hatchrun.data.folder.evidence import Evidence, merge, sizes_of
from hatchrun.data.folder.group_columns import (
    Names,
    as_numbers,
    declared_columns,
    revealed_columns,
)
from hatchrun.data.folder.group_folders import by_recorded_subfolder, by_subfolder
from hatchrun.data.folder.listing import Listing
from hatchrun.data.images import scan
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate, counted


def find_groups(
    listing: Listing, pattern: str | None, prints: np.ndarray, recorded: dict[str, str]
) -> dict[str, str]:
    """The name of each grouped file's group, from `pattern`, or else the sheet and the subfolders.

    `prints` has the fingerprint of each of `listing.paths`. If the sheet is an earlier run's
    `split.csv` with new rows, `recorded` has the groups of the old rows, which always hold.
    """
    files, notes, sheet = listing.paths, listing.notes, listing.contents
    labels = np.array([label for labelled in listing.files.values() for _, label in labelled])
    evidence = Evidence(labels, prints)
    sources: dict[str, Names] = {}
    columns: dict[str, Names] = {}
    too_few: list[str] = []
    if sheet and recorded:
        columns[sheet.named_groups[0]] = [recorded.get(file, "") for file in files]
    if pattern:
        sources["task.group_pattern"] = _by_pattern(listing, pattern)
    elif sheet and recorded:
        sources["the subfolders"] = by_recorded_subfolder(listing, *columns.values())
        others = replace(sheet, named_groups=sheet.named_groups[1:])
        columns |= declared_columns(others, files, evidence)
    else:
        columns = declared_columns(sheet, files, evidence) if sheet else {}
        if not columns:
            sources["the subfolders"], too_few = by_subfolder(listing, evidence)
    if sheet and not pattern:
        known = _merged([*sources.values(), *columns.values()])
        columns |= revealed_columns(sheet, files, evidence, known, list(columns))
    if sheet:  # only now is every column's role known
        notes.sentences[0] = sheet.describe(list(columns))
    if too_few and not columns:
        notes.add(
            f"The {len(too_few):,} subfolders are too few to be split as groups, so their images "
            "were mixed. If they are patients, sites or videos, the scores are too good for new "
            "ones"
        )
        notes.add_private("The subfolders are", too_few)

    candidates = [*sources.values(), *columns.values()]
    ids = _merged(candidates)
    if (sizes := sizes_of(ids)).max(initial=0) < 2:
        return {}
    # A group that several columns join is called by the lowest name in it, from the first column.
    names: dict[int, str] = {}
    for each in candidates:
        for name, number in sorted(set(zip(each, ids.tolist(), strict=True))):
            if name:
                names.setdefault(number, name)
    origins = [source for source, each in sources.items() if any(each)]
    origins += ["the sheet"] * bool(columns)
    notes.add(
        f"Kept each group on one side of every split. From {' and '.join(origins)}, "
        f"{counted(sizes.sum())} are in {counted(len(sizes), 'group')}"
    )
    notes.add_private("The groups are", sorted(names.values()))
    if len(set(names.values())) < len(names):  # two columns use one name for different groups
        names = {number: f"{name} ({number})" for number, name in names.items()}
    return {file: names[number] for file, number in zip(files, ids, strict=True) if number >= 0}


def masked_paths(paths: Iterable[str], names: Iterable[str | None]) -> dict[str, str]:
    """Each path that holds its group's name, and that path without the name."""
    masked = {}
    for path, name in zip(paths, names, strict=True):
        if name and name.casefold() in path.casefold():
            masked[path] = re.sub(rf"(?i)(?<!\d){re.escape(name)}(?!\d)", "…", path)
    return masked


def _merged(candidates: list[Names]) -> np.ndarray:
    return reduce(merge, map(as_numbers, candidates))


def _by_pattern(listing: Listing, pattern: str) -> Names:
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise HatchrunError(
            f"task.group_pattern={pattern} is not a regular expression: {error}."
        ) from error
    paths = list(map(listing.notes.relative, listing.paths))
    matches = [regex.search(scan.normalise(path)) for path in paths]
    if unmatched := [path for path, match in zip(paths, matches, strict=True) if not match]:
        raise HatchrunError(
            f"task.group_pattern={pattern} is not found in {counted(len(unmatched), 'path')}: "
            f"{abbreviate(unmatched, 3)}. Correct it, or end it with |$ if those images are in "
            "no group."
        )
    return [match[min(regex.groups, 1)] or "" for match in matches if match]
