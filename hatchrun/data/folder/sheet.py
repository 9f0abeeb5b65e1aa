"""Labels from a CSV or Excel sheet with a row for each image."""

import csv
import io
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hatchrun.data.folder.layout import SPLIT_NAMES
from hatchrun.data.folder.notes import Notes
from hatchrun.data.images import scan
from hatchrun.data.images.decode import PICTURE_NAME
from hatchrun.utils.errors import HatchrunError, suggest
from hatchrun.utils.text import abbreviate, counted

type Table = list[tuple[int, list[str]]]  # the rows that are not empty, each with its number

# The headers that need no `task.columns`, as `_plain` spells them.
HEADERS = {
    "file": r"(file|image|img|photo|picture)s?(file)?(name|path|id)?|path|name|id",
    "label": r"(class|label|category|target|diagnosis|species)(e?s|name|label|id)?",
    "group": r"(group|patient|subject|participant|person|case|lesion|video)(id|name|no|number)?",
    "split": r"(data)?(split|set|subset|partition)|usage",
}
# Placeholders and spreadsheet errors. "NA" and "None" are not among them: they can be real classes.
NO_VALUE = re.compile(r"-|\?|#?n/a|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)
SAMPLE_ROWS = 200  # looked at to find the delimiter and the file column


class Row(NamedTuple):
    file: str
    label: str
    group: str  # empty if the sheet gives none
    split: str  # train, val, test or empty


class FileIndex:
    """Finds the images that a cell may mean, however its path is written."""

    def __init__(self, notes: Notes) -> None:
        self.files = list(scan.walk(notes.root))
        self.exact = {scan.normalise(notes.relative(file)): file for file in self.files}
        self.whole: dict[str, list[str]] = defaultdict(list)
        self.endings: dict[str, list[str]] = defaultdict(list)
        for path, file in self.exact.items():
            steps = path.casefold().split("/")
            self.whole["/".join(steps)].append(file)
            for ending in ("/".join(steps[start:]) for start in range(len(steps))):
                stem = PICTURE_NAME.sub("", ending)
                # A spreadsheet turns the id 007 into 7.
                for key in {ending, stem, (stem.lstrip("0") or "0") if stem.isdigit() else stem}:
                    self.endings[key].append(file)

    def find(self, cell: str) -> list[str]:
        steps = [step for step in re.split(r"[\\/]", cell) if step not in ("", ".")]
        path = "/".join(steps)
        if path in self.exact:
            return [self.exact[path]]
        # The cell's path may start in a folder above `task.path`, perhaps on another computer.
        tails = ("/".join(steps[start:]).casefold() for start in range(len(steps)))
        found = self.endings.get(_whole_number(path).casefold())
        return found or next((self.whole[tail] for tail in tails if tail in self.whole), [])


def read_labels(
    sheet: Path, root: Path, columns: Mapping[str, str | None], notes: Notes
) -> list[Row]:
    """A row for each labelled image under `root`, in the order of their paths."""
    if unknown := sorted(columns.keys() - HEADERS.keys()):
        raise HatchrunError(f"task.columns has no {unknown[0]}. {suggest(unknown[0], HEADERS)}")
    index = FileIndex(notes)
    header, body, file_column = _locate(sheet, index, root, columns.get("file"))
    places = _choose_columns(sheet, header, body, file_column, columns)
    used = ", ".join(f'{role} from "{header[place]}"' for role, place in places.items())
    notes.add(f"Read {sheet.name}: {used}")

    # The different things that the sheet says about each file, with the row that says each.
    claims: dict[str, dict[Row, int]] = defaultdict(dict)
    missing, nameless = {}, []
    spelling = _spellings((_value(cells, places["label"]) for _, cells in body), notes)
    for number, cells in body:
        name, label, group, split = (_value(cells, places.get(role)) for role in HEADERS)
        if not name:
            nameless.append(f"row {number}")
        elif len(files := index.find(name)) > 1:
            raise HatchrunError(
                f"Row {number} of {sheet} names {name}, which could be "
                f"{abbreviate([notes.relative(file) for file in files], 3, ' or ')}. "
                f"Give each image's path from {root}."
            )
        elif not files:
            missing[number] = name
        elif label:
            if split and split.lower() not in SPLIT_NAMES:
                raise HatchrunError(
                    f"Row {number} of {sheet} has the split {split!r}. Use train, val or test, "
                    "or ignore that column with task.columns.split=none."
                )
            split = SPLIT_NAMES.get(split.lower(), "")
            row = Row(files[0], spelling[label], _whole_number(group).casefold(), split)
            claims[row.file].setdefault(row, number)
    if len(missing) > len(claims):
        raise HatchrunError(
            f"{len(missing):,} of the images in {sheet} are not under task.path={root}: "
            f"{abbreviate(list(missing.values()), 3)}. Correct task.path, or remove their rows."
        )
    # Of an absolute path only the name is shown, because the notes go into the report.
    names = [re.sub(r"^([A-Za-z]:)?[\\/].*[\\/]", "", name) for name in missing.values()]
    notes.leave_out(names, "named in the sheet but not found", [f"row {n}" for n in missing])
    if nameless:
        notes.add(f"Ignored {counted(len(nameless), 'row')} with no file name", nameless)
    notes.leave_out([f for f in index.files if f not in claims], "with no label in the sheet")
    disputed = {file: list(rows.values()) for file, rows in claims.items() if len(rows) > 1}
    numbers = [f"rows {', '.join(map(str, rows))}" for rows in disputed.values()]
    notes.leave_out(list(disputed), "whose rows contradict each other", numbers)
    return [row for file in index.files if len(claims[file]) == 1 for row in claims[file]]


def _read_tables(sheet: Path) -> dict[str, Table]:
    """Each worksheet by its name, or a text file as each delimiter would divide it."""
    tables: dict[str, Iterable[Iterable[object]]] = {}
    try:
        if _is_excel(sheet):
            import openpyxl  # slow to import

            with warnings.catch_warnings(action="ignore"):  # it warns of unsupported styles
                book = openpyxl.load_workbook(sheet, data_only=True)
            tables = {page.title: page.values for page in book.worksheets}
        else:
            text = sheet.read_text("utf-8-sig")
            for sign in ",;\t|":
                tables[sign] = csv.reader(io.StringIO(text), delimiter=sign, skipinitialspace=True)
        rows = {name: [list(map(_text, row)) for row in table] for name, table in tables.items()}
    except UnicodeDecodeError as error:
        raise HatchrunError(
            f'task.labels={sheet} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.'
        ) from error
    except Exception as error:  # a damaged workbook raises many kinds
        cause = getattr(error, "strerror", None) or error
        raise HatchrunError(
            f"Cannot read task.labels={sheet}: {cause}. It must be a CSV or .xlsx file."
        ) from error
    return {name: [r for r in enumerate(table, 1) if any(r[1])] for name, table in rows.items()}


def _is_excel(sheet: Path) -> bool:
    return sheet.suffix.lower() in (".xlsx", ".xlsm")


def _text(cell: object) -> str:
    text = "" if cell is None else str(cell).replace("\u200b", "").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text).strip()


def _value(cells: list[str], place: int | None) -> str:
    text = cells[place] if place is not None and place < len(cells) else ""
    return "" if NO_VALUE.fullmatch(text) else text


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())


def _whole_number(text: str) -> str:
    """A column of whole numbers with a gap in it is often saved as 1.0, 2.0, ..."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def _locate(
    sheet: Path, index: FileIndex, root: Path, file_header: str | None
) -> tuple[list[str], Table, int]:
    """The header, the rows below it, and the column that names the most images."""
    found = []
    for name, table in _read_tables(sheet).items():
        # Sample rows from all over the table, so that a run of missing files cannot hide the rest.
        sample = [cells for _, cells in table[:: len(table) // SAMPLE_ROWS + 1]]
        for place in range(max(map(len, sample), default=0)):
            values = [value for row in sample if (value := _value(row, place))]
            cells = {value for value in values if index.find(value)}
            # Labels and row numbers can match images called 1.png, 2.png, ... by chance.
            certain = any(PICTURE_NAME.search(cell) for cell in cells)
            if not cells or (not certain and 3 * len(set(values)) < len(values)):
                continue
            header, body = _split_header(table, place, index, file_header)
            title = _plain(_value(header, place))
            given = file_header is not None and title == _plain(file_header)
            named = bool(re.fullmatch(HEADERS["file"], title))
            score = given, certain, named, len(header), len(cells)
            found.append((score, name, header, body, place))
    if not found:
        raise HatchrunError(
            f"No column of {sheet} names an image under task.path={root}. It needs a row for "
            "each image, with the image's path from that folder and its label."
        )
    pages = sorted({name for score, name, *_ in found if score[:3] == max(found)[0][:3]})
    if _is_excel(sheet) and len(pages) > 1:
        raise HatchrunError(
            f"{sheet} names images in several worksheets: {abbreviate(pages)}. Merge them into "
            "one, with a split column if they are the training and test images."
        )
    return max(found)[2:]


def _split_header(
    table: Table, place: int, index: FileIndex, file_header: str | None
) -> tuple[list[str], Table]:
    """The header and the rows below it, without any title. A missing header is "1", "2", ..."""
    names = (_value(cells, place) for _, cells in table)
    first = next(i for i, name in enumerate(names) if PICTURE_NAME.search(name) or index.find(name))
    known = "|".join([*HEADERS.values(), re.escape(_plain(file_header or "file"))])
    candidates = [
        (sum(bool(re.fullmatch(known, _plain(c))) for c in cells), sum(map(bool, cells)), i)
        for i, (_, cells) in enumerate(table[:first])
        if sum(map(bool, cells)) > 1 and _value(cells, place)
    ]
    if not candidates:
        return [str(i + 1) for i in range(len(table[first][1]))], table[first:]
    row = max(candidates)[2]
    header = table[row][1]
    return header, [each for each in islice(table, row + 1, None) if each[1] != header]


def _choose_columns(
    sheet: Path, header: list[str], body: Table, file: int, given: Mapping[str, str | None]
) -> dict[str, int]:
    """The index of each role's column: as given, or by its header, or as the only one left."""
    for number, cells in body:
        if any(cells[len(header) :]):
            raise HatchrunError(
                f"Row {number} of {sheet} has more cells than the header. Put quotes around a "
                "name or label that contains the delimiter."
            )
    places, plain = {"file": file}, list(map(_plain, header))
    titles = [title for title in header if title]
    for role, title in given.items():
        if title and _plain(str(title)) in plain:
            places[role] = (
                header.index(title) if title in header else plain.index(_plain(str(title)))
            )
        elif title and not (title == "none" and role in ("group", "split")):
            raise HatchrunError(
                f"task.columns.{role}={title} is not a column of {sheet}. "
                + suggest(str(title), titles)
            )
    for role in ("split", "label", "group"):
        if given.get(role):
            continue
        free = [i for i, title in enumerate(header) if title and i not in places.values()]
        matches = [i for i in free if re.fullmatch(HEADERS[role], plain[i])]
        if role == "label" and not matches:
            matches = [i for i in free if not re.fullmatch(HEADERS["group"], plain[i])] or free
            # Values that hardly repeat are dates or remarks, and not labels.
            if len(matches) == 1 and 2 * len({_value(c, matches[0]) for _, c in body}) > len(body):
                matches = []
        if len(matches) == 1:
            places[role] = matches[0]
        elif matches or role == "label":
            raise HatchrunError(
                f"Cannot tell which column of {sheet} is the {role}. Its columns are "
                f"{abbreviate(titles, 20)}. Name it with task.columns.{role}."
            )
    return {role: places[role] for role in HEADERS if role in places}


def _spellings(labels: Iterable[str], notes: Notes) -> dict[str, str]:
    """The class that each label stands for: Cat and cat are one class, and so are 1 and 1.0."""
    counts = Counter(label for label in labels if label)
    whole = all(re.fullmatch(r"-?\d+", _whole_number(label)) for label in counts)
    if whole:
        return {label: _whole_number(label) for label in counts}
    usual: dict[str, str] = {}
    classes = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        # Single letters are left alone: in a set of characters, A and a are two classes.
        classes[label] = usual.setdefault(label.casefold() if len(label) > 1 else label, label)
    if merged := [f'"{label}" as "{name}"' for label, name in classes.items() if label != name]:
        notes.add("Read labels that differ only in case as one", merged)
    return classes
