"""A column of numbers, as people and spreadsheets write them."""

import re
import statistics
from collections import Counter

from hatchrun.data.folder.sheet.cells import value
from hatchrun.data.folder.sheet.flags import MOST_SLIPS
from hatchrun.data.folder.sheet.table import Table
from hatchrun.utils.errors import HatchrunError

_SIGN, _EXPONENT = "[-+−]?", r"(?:[eE][-+]?\d+)?"
# By the decimal mark. The other mark may group thousands.
FORMS = {
    mark: re.compile(
        rf"{_SIGN}(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        rf"{_EXPONENT} ?%?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
LARGEST = 1e15  # its square must fit into float32
# With more different whole numbers than this, of which a quarter have fewer images than that, they
# could be a measurement such as an age.
MANY_NUMBERS, FEW_IMAGES = 15, 10


def _filled(cells: list[str]) -> Counter[str]:
    return Counter(cell for cell in cells if value(cell) and cell != "NA")  # as R writes a gap


def _decimal_mark(cells: Counter[str]) -> str:
    """The one under which more cells are numbers, and a point if both fit."""
    return max(FORMS, key=lambda mark: sum(n for x, n in cells.items() if FORMS[mark].fullmatch(x)))


def _parsed(cell: str, usual_mark: str) -> float | None:
    """None if it is no number. The usual decimal mark counts only where both would fit."""
    marks = [mark for mark in (usual_mark, *FORMS) if FORMS[mark].fullmatch(cell)]
    if not marks:
        return None
    digits = re.sub(rf"[^-+\deE{marks[0]}]", "", cell.replace("−", "-"))
    return float(digits.replace(marks[0], "."))


def numbers_in(cells: list[str]) -> Counter[float]:
    """How often each number occurs. Empty unless nearly all the filled cells are numbers."""
    filled, found = _filled(cells), Counter[float]()
    mark = _decimal_mark(filled)
    for cell, count in filled.items():
        if (number := _parsed(cell, mark)) is not None:
            found[number] += count
    return found if found.total() >= (1 - MOST_SLIPS) * filled.total() else Counter()


def has_fractions(numbers: Counter[float]) -> bool:
    return not all(number.is_integer() for number in numbers)


def are_many_and_rare(numbers: Counter[float]) -> bool:
    if len(numbers) > MANY_NUMBERS:
        return statistics.quantiles(numbers.values())[0] < FEW_IMAGES
    return len(numbers) > max(numbers.total() / 2, MANY_NUMBERS / 2)


def read_numbers(table: Table, header: str) -> list[str]:
    """Each row's number as Python writes it, or nothing if it has none."""
    cells, found = table.columns[header], [""] * len(table.files)
    for sheet in table.sheets:  # each may come from a program with its own decimal mark
        rows = [row for row, (source, _) in enumerate(table.sources) if source == sheet]
        filled = _filled([cells[row] for row in rows])
        mark = _decimal_mark(filled)
        is_unclear = all(form.fullmatch(cell) for cell in filled for form in FORMS.values())
        for row in (row for row in rows if table.files[row] and cells[row] in filled):
            start, number = f"{table.where(row)} has {cells[row]!r}", _parsed(cells[row], mark)
            if is_unclear and "," in cells[row]:
                raise HatchrunError(
                    f"{start} under {header}, whose comma could mark decimals or thousands. Write "
                    "the numbers with a point, and without commas."
                )
            if number is None or abs(number) > LARGEST:
                raise HatchrunError(
                    f"{start} under {header}, which must hold plain numbers below {LARGEST:g}. "
                    "Correct it, or empty it if that image has no label."
                )
            found[row] = repr(number)
    return found
