"""Which column says whether an image is for training, validation or testing."""

import re
from collections import Counter

from hatchrun.data.folder.layout import SPLIT_NAMES
from hatchrun.data.folder.sheet.cells import value
from hatchrun.data.folder.sheet.flags import Flags, require_answers
from hatchrun.data.folder.sheet.headers import plain, suggests
from hatchrun.data.folder.sheet.table import Table
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

_NAMES = f"({'|'.join(SPLIT_NAMES)})(?:set|data|split|images?)?"
SPLIT_CELL = re.compile(f"(?:public|private)?{_NAMES}")
FLAG_HEADER = re.compile(f"(?:is|in|for)?{_NAMES}")  # such as is_valid
IGNORE = "ignore that column with task.columns.split=none"


def find_split_columns(table: Table, free: list[str], flags: Flags) -> list[str]:
    """The one column that names splits, or else the yes-or-no columns such as is_valid."""
    found = [header for header in free if _names_splits(header, table.columns[header])]
    found = [header for header in found if suggests(header, "split")] or found
    if len({tuple(map(_split_of, table.columns[header])) for header in found}) > 1:
        raise HatchrunError(
            f"{table.sheets[0]} has several columns that could be the split: {abbreviate(found)}. "
            f"Choose one, as in task.columns.split={found[0]}, or use task.columns.split=none."
        )
    if found:
        return found[:1]
    found = [x for x in free if x in flags and _flagged_split(x) and flags[x].any()]
    found = [header for header in found if not flags[header].all()]
    for header in found:
        if _flagged_split(header) != "train" and flags[header].mean() > 0.5:
            raise HatchrunError(
                f"{header} is true in most rows of {table.sheets[0]}. If those images are not to "
                f"be trained on, use task.columns.split={header}. If it means something else, "
                f"{IGNORE}."
            )
    return found


def read_splits(table: Table, headers: list[str], flags: Flags) -> list[str]:
    """Train, val, test or nothing, for each row."""
    if not headers:
        return [""] * len(table.files)
    if headers[0] in flags:
        require_answers(table, headers)
        return _from_flags(table, {header: flags[header] for header in headers})
    cells = table.columns[headers[0]]
    splits = {cell: _split_of(cell) for cell in set(cells)}
    for row, cell in enumerate(cells):
        if value(cell) and not splits[cell] and table.files[row]:
            raise HatchrunError(
                f"{table.where(row)} has the split {cell!r} under {headers[0]}. Use train, val or "
                f"test, or {IGNORE}."
            )
    return [splits[cell] for cell in cells]


def _split_of(cell: str) -> str:
    return SPLIT_NAMES[match[1]] if (match := SPLIT_CELL.fullmatch(plain(cell))) else ""


def _flagged_split(header: str) -> str:
    return SPLIT_NAMES[match[1]] if (match := FLAG_HEADER.fullmatch(plain(header))) else ""


def _names_splits(header: str, cells: list[str]) -> bool:
    counts = Counter(cells)
    splits: Counter[str] = Counter()
    for cell in filter(value, counts):
        splits[_split_of(cell)] += counts[cell]
    others = splits.pop("", 0)
    # Under such a header, unknown values such as 0, 1 and 2 are a split that cannot be read.
    if suggests(header, "split"):
        return bool(splits or others)
    if len(splits) > 1:
        return splits.total() > others
    # One name alone may be a vehicle, or a remark such as "valid". But "test" beside empty cells
    # is a split, and so is "train" beside one other name for the rest, which is then refused.
    if "train" in splits:
        return splits["train"] > others > 0 and plain(header).endswith(("set", "usage"))
    return "test" in splits and not others and 0.02 < splits["test"] / len(cells) < 1


def _from_flags(table: Table, flags: Flags) -> list[str]:
    marks = {_flagged_split(header): marked for header, marked in flags.items()}
    if "" in marks:  # the user's own name for the held-out images
        if marks[""].mean() >= 0.5:
            raise HatchrunError(
                f"Cannot tell which value of {next(iter(flags))} in {table.sheets[0]} means the "
                f"training images. Write train, val or test in it, or {IGNORE}."
            )
        marks = {"val": marks[""]}
    rest = "train" if "train" not in marks else "val" if "test" in marks else "test"
    latest_first = [split for split in ("test", "val", "train") if split in marks]
    rows = range(len(table.files))
    return [next((split for split in latest_first if marks[split][row]), rest) for row in rows]
