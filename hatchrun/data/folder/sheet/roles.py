"""What each column is for. Its contents decide, and its header only breaks a tie."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hatchrun.data.folder.sheet.cells import value, whole_number
from hatchrun.data.folder.sheet.flags import MOST_SLIPS, Flags, exclusive_runs, marked_classes
from hatchrun.data.folder.sheet.headers import SUGGESTED, find_header, suggests
from hatchrun.data.folder.sheet.numbers import are_many_and_rare, has_fractions, numbers_in
from hatchrun.data.folder.sheet.splits import find_split_columns
from hatchrun.data.folder.sheet.table import Table
from hatchrun.utils.errors import HatchrunError, setting, suggest
from hatchrun.utils.text import abbreviate

type Columns = Mapping[str, str | Sequence[str] | None]  # `task.columns`
type Reading = tuple[str, ...]  # a column of labels, or a yes-or-no column for each class


@dataclass(frozen=True)
class Wanted:
    """What the user has said about a sheet."""

    columns: Columns = field(default_factory=dict)
    target: str = "auto"  # `task.target`
    separator: str | None = None  # `task.label_separator`


@dataclass(frozen=True)
class Roles:
    """The headers that have each role. Unless a group is given, the pictures decide it later."""

    label: list[str]
    split: list[str]
    group: list[str] | None
    checked: list[str]


def choose_roles(table: Table, flags: Flags, wanted: Wanted) -> Roles:
    roles = "label", "split", "group", "checked"
    label, split, group, checked = (_given(table, x, wanted.columns.get(x)) for x in roles)
    taken = {table.file_header, SUGGESTED}.union(*(x or () for x in (label, split, group, checked)))
    free = [header for header in table.columns if header not in taken]
    runs = [run for run in exclusive_runs(table, flags) if taken.isdisjoint(run)]
    if checked is None:
        # It may also be the only label, or one of several classes.
        could_be_label = {*free[: not (label or free[1:])], *(x for run in runs for x in run)}
        checked = [x for x in free if suggests(x, "checked") and x not in could_be_label]
        free = [header for header in free if header not in checked]
    if split is None:
        # A class may be called train, and then its column is one of a run with other classes.
        in_runs = [run for run in runs if not _are_splits(table, run, flags)]
        outside = [header for header in free if not any(header in run for run in in_runs)]
        # If a yes-or-no column such as valid is the only one, it is the label.
        split = find_split_columns(table, outside, flags if label or len(free) > 1 else {})
    if label is None:
        free = [header for header in free if header not in split]
        runs = [run for run in runs if set(run) <= set(free)]
        label = _wanted_label(table, free, flags, wanted) or _find_label(table, free, runs, flags)
    return Roles(label, split, group, checked)


def same_division(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether two columns divide the rows in the same way, as a class's name and its number do."""
    return len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True)))


def _given(table: Table, role: str, names: str | Sequence[str] | None) -> list[str] | None:
    if not names:
        return None
    headers = []
    for name in [names] if isinstance(names, str) else names:
        if header := find_header(name, list(table.columns)):
            headers.append(header)
        elif role == "label" or name != "none":
            raise HatchrunError(
                f"{setting(f'task.columns.{role}')}={name} is not a column of {table.sheets[0]}. "
                + suggest(name, table.columns)
            )
    return list(dict.fromkeys(headers))


def _are_splits(table: Table, run: list[str], flags: Flags) -> bool:
    try:
        return find_split_columns(table, run, flags) == [x for x in run if flags[x].any()]
    except HatchrunError:
        return False


def _wanted_label(table: Table, free: list[str], flags: Flags, wanted: Wanted) -> list[str]:
    """The columns that hold the kind of target which the user asked for, if any clearly do."""
    free = [header for header in free if any(table.columns[header])]
    named = [header for header in free if suggests(header, "label")]
    if wanted.separator:
        found = [x for x in free if any(wanted.separator in cell for cell in table.columns[x])]
    elif wanted.target == "regression":
        found = [x for x in free if numbers_in(table.columns[x]) and not suggests(x, "group")]
        found = [header for header in found if header not in flags] or found
    elif wanted.target == "multilabel":
        answers = [header for header in free if header in flags]
        return answers if answers[1:] else named[:1] or answers or free[: len(free) == 1]
    else:
        return []
    if (found := [header for header in found if header in named] or found)[1:]:
        raise _unclear(table, found)
    return found


def _unclear(table: Table, names: list[str]) -> HatchrunError:
    return HatchrunError(
        f"Cannot tell which column of {table.sheets[0]} is the label. It could be "
        f"{abbreviate(names, 20, ' or ')}. Choose one, as in "
        f"'{setting('task.columns.label')}={names[0]}'."
    )


def _find_label(table: Table, free: list[str], runs: list[list[str]], flags: Flags) -> list[str]:
    named = [header for header in free if suggests(header, "label")]
    # In a pair such as target and benign, each column is also a label by itself.
    runs = [run for run in runs if len(run) > 2 or not set(run) & set(named)]
    single = [header for header in free if not any(header in run for run in runs)]
    named = [header for header in named if header in single]
    readings: dict[Reading, list[str]] = {
        (header,): table.columns[header] for header in single if _repeats(table.columns[header])
    }

    # Rows that a run of columns leaves empty may be ticked in another column of labels.
    ticked = [
        header for header in single if header in flags and not _repeats(table.columns[header])
    ]
    for run in [] if readings else runs:
        unmarked = ~np.any([flags[header] for header in run], axis=0)
        if any((flags[header] & unmarked).sum() > MOST_SLIPS * len(unmarked) for header in ticked):
            return [header for header in free if header in flags]

    if fitting := [(header,) for header in named if (header,) in readings]:
        choices: list[Reading] = [*fitting]
    else:
        readings |= {tuple(run): marked_classes(table, run) for run in runs}
        # A label column that is empty or has one value is not silently replaced by another.
        choices = [x for x in readings if len(x) > 1 or not suggests(x[0], "group")]
        choices = [*((header,) for header in named), *choices]
        choices = choices or [(x,) for x in single if _could_be_measured(x, table.columns[x])]
        if len(free) == 1 and (readings or len(set(table.columns[free[0]])) == 1):
            choices = [(free[0],)]  # even under a header such as group, or with one class
    cells = [readings.get(choice) or table.columns[choice[0]] for choice in choices]
    # Any two measurements divide the rows alike, since each row is alone.
    if choices and all(same_division(cells[0], x) and _repeats(x) for x in cells[1:]):
        # Of a class's number and its name, the name is of more use.
        worded = (x for x, each in zip(choices, cells, strict=True) if not _are_numbers(each))
        return list(next(worded, choices[0]))

    if not choices:
        raise HatchrunError(
            f"Cannot tell which column of {table.sheets[0]} is the label. Its columns are "
            f"{abbreviate(list(table.columns), 20)}, and none looks like classes. Name it with "
            f"{setting('task.columns.label')}."
        )
    if all(len(x) == 1 and x[0] in flags for x in choices):
        return [choice[0] for choice in choices]
    raise _unclear(table, [x[0] if len(x) == 1 else f"[{','.join(x)}]" for x in choices])


def _could_be_measured(header: str, cells: list[str]) -> bool:
    """Whether a column whose values hardly repeat holds measurements, and not ids."""
    numbers = numbers_in(cells)
    is_id = suggests(header, "file") or suggests(header, "group") or header.isdigit()
    return has_fractions(numbers) or (are_many_and_rare(numbers) and not is_id)


def _repeats(cells: list[str]) -> bool:
    """Whether it could hold classes. Values that hardly repeat are ids, dates or remarks."""
    counts = Counter(cell for cell in cells if cell)
    return 1 < len(counts) <= counts.total() / 2


def _are_numbers(cells: list[str]) -> bool:
    return all(whole_number(cell).lstrip("-").isdigit() for cell in set(cells) if value(cell))
