"""The class that each label stands for.

A stray `Cat` among many `cat` is a slip, and a stray `?` means no label. A spelling with as many
images as a class has is neither of these unless the sheet shows that it is.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterable

from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.sheet.cells import ERROR, PLACEHOLDER, whole_number
from hatchrun.data.folder.sheet.roles import same_division
from hatchrun.data.folder.sheet.table import Table
from hatchrun.data.images import scan
from hatchrun.utils.errors import HatchrunError

FEWEST_IN_CLASS = 5  # a spelling with fewer images than this is always taken for a slip


def read_classes(table: Table, header: str, notes: Notes) -> list[str]:
    """Each row's class, or nothing if it has no label."""
    labels = ["" if ERROR.fullmatch(cell) else cell for cell in table.columns[header]]
    rows = [row for row, label in enumerate(labels) if label and table.files[row]]
    folders = (scan.normalise(notes.relative(table.files[row])).split("/")[:-1] for row in rows)
    if all(labels[row] in steps for row, steps in zip(rows, folders, strict=True)):
        return labels  # the class folders spell them in the same way

    def is_confirmed(classes: dict[str, str]) -> bool:
        """Whether another column, such as the classes' numbers, divides the rows likewise."""
        chosen = [row for row in rows if classes[labels[row]]]
        others = (cells for name, cells in table.columns.items() if name != header)
        return any(
            same_division([classes[labels[row]] for row in chosen], [cells[row] for row in chosen])
            for cells in others
        )

    counts = Counter(labels[row] for row in rows)
    classes = {label: label for label in counts}
    if all(re.fullmatch(r"-?\d+", whole_number(x)) for x in counts if not PLACEHOLDER.fullmatch(x)):
        classes = {label: whole_number(label) for label in counts}
    typical = statistics.median(
        [n for x, n in counts.items() if not PLACEHOLDER.fullmatch(x)] or [0]
    )
    full_sized = {x for x, count in counts.items() if count >= max(typical / 2, FEWEST_IN_CLASS)}

    placeholders = list(filter(PLACEHOLDER.fullmatch, counts))
    for label in placeholders:
        others = [x for x in counts if x not in placeholders]
        frequent = counts[label] >= FEWEST_IN_CLASS
        if frequent and len(label) == 1 and _has_symbols(others):
            continue
        if label not in full_sized:
            classes[label] = ""
        elif not _has_own_value(table, header, label):
            raise HatchrunError(
                f'{counts[label]:,} rows of {table.sheets[0]} have "{label}" under {header}. If '
                "that is a class, give it another name. If it means no label, empty those cells."
            )

    usual: dict[str, str] = {}
    merged = dict(classes)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        # In a set of characters or symbols, A and a are two classes, as are \Delta and \delta.
        if classes[label] and len(label) > 1 and label[0].isalnum():
            merged[label] = usual.setdefault(classes[label].casefold(), classes[label])
    changed = [label for label in counts if merged[label] != classes[label]]
    if changed and not is_confirmed(classes):
        if (doubtful := [x for x in changed if x in full_sized]) and not is_confirmed(merged):
            first, second = merged[doubtful[0]], doubtful[0]
            raise HatchrunError(
                f'{table.sheets[0]} has "{first}" in {counts[first]:,} rows and "{second}" in '
                f"{counts[second]:,}. If they are one class, spell them alike. If they are two, "
                "give them names that differ in more than case."
            )
        pairs = [f'"{label}" as "{merged[label]}"' for label in changed]
        notes.add("Read labels that differ only in case as one", pairs)
        classes = merged
    return [classes.get(label, "") for label in labels]


def _has_symbols(labels: Iterable[str]) -> bool:
    """Whether some class is a sign such as +, which makes - and ? likely to be signs too."""
    return any(not any(map(str.isalnum, label)) for label in labels)


def _has_own_value(table: Table, header: str, label: str) -> bool:
    """Whether a column that mirrors the labels gives this one a number or a name, as any class."""
    labels = table.columns[header]
    row = labels.index(label)
    return any(
        re.match(r"\w", cells[row])
        and not PLACEHOLDER.fullmatch(cells[row])
        and same_division(labels, cells)
        for name, cells in table.columns.items()
        if name != header
    )
