"""A CSV, Excel or JSON lines file as rows of text."""

import csv
import io
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from hatchrun.utils.errors import HatchrunError, setting
from hatchrun.utils.files import escape_formula

type Page = list[tuple[int, list[str]]]  # the rows that are not empty, each with its number
type NamesImage = Callable[[str], bool]

SUFFIXES = ".csv", ".tsv", ".xlsx", ".xlsm", ".jsonl", ".ndjson"
DELIMITERS = ",;\t|"
FIRST_LINES = 200  # how many lines are looked at to find the delimiter
# Ways to write "no value", and a spreadsheet's errors. "NA" and "None" are often real classes.
PLACEHOLDER = re.compile(r"-|\?|n/a|nan|null", re.IGNORECASE)
ERROR = re.compile(r"#n/a|#[a-z/0]+[!?]", re.IGNORECASE)


def read_pages(sheet: Path, names_image: NamesImage) -> dict[str, Page]:
    """Each worksheet by its name. A text file has one page."""
    try:
        if sheet.suffix.lower() in (".xlsx", ".xlsm"):
            return _worksheets(sheet)
        text = _normalise(sheet.read_text("utf-8-sig"))
        if re.match(r'\s*(\[\s*)?\{\s*"', text):
            return {"": _json_rows(sheet, text)}
        return {"": _csv_rows(sheet, text, names_image)}
    except HatchrunError:
        raise
    except UnicodeDecodeError as error:
        raise HatchrunError(
            f'{setting("task.labels")}={sheet} is not UTF-8 text. Save it as "CSV UTF-8" or as '
            ".xlsx."
        ) from error
    except Exception as error:  # a damaged workbook raises many kinds
        cause = getattr(error, "strerror", None) or error
        raise HatchrunError(
            f"Cannot read {setting('task.labels')}={sheet}: {cause}. It must be a CSV, .xlsx or "
            "JSON lines file."
        ) from error


def value(cell: str) -> str:
    """The cell, or nothing if it only says that it has no value."""
    return "" if PLACEHOLDER.fullmatch(cell) or ERROR.fullmatch(cell) else cell


def whole_number(text: str) -> str:
    """A column of whole numbers with a gap in it is often saved as 1.0, 2.0, ..."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) if text.endswith("0") else text


def _worksheets(sheet: Path) -> dict[str, Page]:
    import openpyxl  # slow to import

    with warnings.catch_warnings(action="ignore"):  # it warns of unsupported styles
        book = openpyxl.load_workbook(sheet, data_only=True)
    pages = {}
    for page in book.worksheets:
        rows = [list(map(_text, row)) for row in page.values]
        # A merged cell's value is stored only in its first row, but holds for all of them.
        for area in page.merged_cells.ranges:
            for row in rows[area.min_row : area.max_row]:
                row[area.min_col - 1] = rows[area.min_row - 1][area.min_col - 1]
        pages[page.title] = [(number, row) for number, row in enumerate(rows, 1) if any(row)]
    return pages


def _json_rows(sheet: Path, text: str) -> Page:
    """The keys as a header, and a row for each object. One list of objects is read too."""
    records: dict[int, dict[str, Any]] = {}
    if text.lstrip().startswith("["):
        records = dict(enumerate(json.loads(text), 1))
    elif _is_one_object(text):
        raise HatchrunError(
            f"{sheet} is a single JSON object, as a COCO file is, and not a row for each image. "
            "Convert it to a CSV file with the columns file and label."
        )
    for number, line in enumerate([] if records else text.split("\n"), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError) as error:
            raise HatchrunError(
                f"Line {number} of {sheet} is not a whole JSON object. Each line must be one, "
                'such as {"file": "1.png", "label": "cat"}.'
            ) from error
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [(number, [_text(each.get(key)) for key in keys]) for number, each in records.items()]
    return [(0, list(map(_text, keys))), *rows]


def _is_one_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _csv_rows(sheet: Path, text: str, names_image: NamesImage) -> Page:
    first_lines = list(islice(filter(str.strip, io.StringIO(text)), FIRST_LINES))
    delimiter = max(DELIMITERS, key=lambda sign: _fit(first_lines, sign, names_image))
    reader = _reader(io.StringIO(text), delimiter)
    page: Page = []
    line = 1  # on which the next row starts
    try:
        for number, cells in enumerate(reader, 1):
            # A remark may have several lines, but they do not look like rows of the sheet.
            inner = (x for cell in cells for x in cell.split("\n")[1:] if delimiter in x)
            if reader.line_num > line and any(
                any(map(names_image, _cells(x, delimiter))) for x in inner
            ):
                raise csv.Error
            if any(row := list(map(_trim, cells))):
                page.append((number, row))
            line = reader.line_num + 1
    except csv.Error as error:  # also raised when the quoted text grows too long for a cell
        raise HatchrunError(
            f'Line {line} of {sheet} opens a quote (") and does not close it, so the rows below '
            "it are read as part of that cell. Close the quote or remove it."
        ) from error
    return page


def _fit(lines: list[str], delimiter: str, names_image: NamesImage) -> tuple[bool, int]:
    """Whether the delimiter sets images' names apart, and how many lines it divides equally."""
    rows = [row for line in lines if len(row := _cells(line, delimiter)) > 1]
    named = sum(any(map(names_image, row)) for row in rows)
    return 2 * named > len(lines), max(Counter(map(len, rows)).values(), default=0)


def _reader(lines: Iterator[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(line: str, delimiter: str) -> list[str]:
    start = line[: csv.field_size_limit()]
    return list(map(_trim, next(_reader(iter([start]), delimiter), [])))


def _text(cell: object) -> str:
    if isinstance(cell, list) and len(cell) < 2:  # JSON often has a list of one label
        cell = cell[0] if cell else None
    return "" if cell is None else _trim(_normalise(str(cell)))


def _normalise(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\u200b", "").replace("\xa0", " "))


def _trim(cell: str) -> str:
    """Without the spaces around it, or the apostrophe that kept it from being run as a formula."""
    if cell.startswith("'") and escape_formula(cell[1:]) == cell:
        cell = cell[1:]
    return cell.strip()
