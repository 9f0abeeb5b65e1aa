"""The table within a sheet: its header, its columns, and the image that each row names."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from hatchrun.data.folder.layout import SPLIT_NAMES
from hatchrun.data.folder.sheet.cells import Page, read_pages, value
from hatchrun.data.folder.sheet.files import FileIndex
from hatchrun.data.folder.sheet.headers import USUAL, find_header, suggests
from hatchrun.data.images import scan
from hatchrun.data.images.decode import PICTURE_NAME
from hatchrun.utils.errors import HatchrunError, setting, suggest
from hatchrun.utils.text import abbreviate

TOP_ROWS = 30  # how far down a title may push the header


@dataclass(frozen=True)
class Table:
    """Each list but `sheets` has an entry for each row that has a file name."""

    sheets: list[Path]  # the user's sheets, and any that go with them
    file_header: str
    columns: dict[str, list[str]]  # by header
    files: list[str]  # empty where the image is missing
    sources: list[tuple[Path, int]]  # the sheet and the row number
    nameless: list[tuple[Path, int]]  # the rows that have no file name
    filled: dict[Path, set[str]] = field(default_factory=dict)  # each sheet's columns that are used

    def labelled_cells(self, header: str) -> list[str]:
        """A column, without the cells of rows whose image is missing, such as a row of totals."""
        return [x if file else "" for x, file in zip(self.columns[header], self.files, strict=True)]

    def where(self, row: int) -> str:
        sheet, number = self.sources[row]
        return f"Row {number} of {sheet}"

    def short(self, source: tuple[Path, int]) -> str:
        """A row's number for the report, which shows no absolute path."""
        sheet, number = source
        return f"{number}" + f" of {self.name(sheet)}" * (len(self.sheets) > 1)

    def name(self, sheet: Path) -> str:
        """With its folder's, if another of the sheets is called the same."""
        is_unique = sum(each.name == sheet.name for each in self.sheets) == 1
        return sheet.name if is_unique else f"{sheet.absolute().parent.name}/{sheet.name}"


class FileColumn(NamedTuple):
    """A column that names some of the images."""

    evidence: tuple[bool, bool]  # whether the user chose it, and whether it has file extensions
    images: int
    page: str
    header: list[str]
    body: Page
    place: int


def read_table(paths: Sequence[Path], index: FileIndex, file_header: str | None) -> Table:
    """The rows of all these sheets, with their columns matched by header.

    If a later sheet has a row for the same image, its cells fill in or correct the earlier row's.
    """
    related = (x for sheet in paths for x in _with_other_splits(sheet, index.root))
    sheets = list({sheet.resolve(): sheet for sheet in related}.values())
    tables = [_read_one(each, index, file_header) for each in sheets]
    file_header, files, sources = tables[0].file_header, list[str](), list[tuple[Path, int]]()
    columns: dict[str, list[str]] = {header: [] for table in tables for header in table.columns}
    for table in tables:
        earlier = {file: row for row, file in enumerate(files) if file}
        own = table.columns | {file_header: table.columns[table.file_header]}
        repeats = {row: earlier.pop(x) for row, x in enumerate(table.files) if x in earlier}
        new = [row for row in range(len(table.files)) if row not in repeats]
        for header, cells in columns.items():
            given = own.get(header, [""] * len(table.files))
            for row, place in repeats.items():
                cells[place] = given[row] or cells[place]
            cells += [given[row] for row in new]
        files += [table.files[row] for row in new]
        sources += [table.sources[row] for row in new]
    filled = {x.sheets[0]: {k for k, cells in x.columns.items() if any(cells)} for x in tables}
    nameless = [source for table in tables for source in table.nameless]
    return Table(sheets, file_header, columns, files, sources, nameless, filled)


def _with_other_splits(sheet: Path, root: Path) -> list[Path]:
    """A sheet in train/, val/ or test/ is read with those of the same name in the other two."""
    home = sheet.absolute().parent
    if not (
        home.name.lower() in SPLIT_NAMES and home.resolve().parent.is_relative_to(root.resolve())
    ):
        return [sheet]
    splits = [x for x in scan.subfolders(home.parent) if x.name.lower() in SPLIT_NAMES]
    return [sheet, *(x / sheet.name for x in splits if x != home and (x / sheet.name).is_file())]


def _read_one(sheet: Path, index: FileIndex, file_header: str | None) -> Table:
    *_, header, body, place = _file_column(sheet, index, file_header)
    for number, cells in body:
        if any(cells[len(header) :]):
            raise HatchrunError(
                f"Row {number} of {sheet} has more cells than the header. Put quotes around a "
                "name or label that contains the delimiter."
            )
    nameless = [(sheet, number) for number, cells in body if not value(_cell(cells, place))]
    body = [row for row in body if value(_cell(row[1], place))]
    files = _resolve(sheet, body, place, index)
    missing = [cells[place] for (_, cells), file in zip(body, files, strict=True) if not file]
    if 2 * len(missing) > len(files) and index.is_complete:
        raise HatchrunError(
            f"Most files are missing: {len(missing):,} of the images in {sheet} are not under "
            f"task.path={index.root}, and {len(files) - len(missing):,} are. The missing ones are "
            f"{abbreviate(missing, 3)}. Correct task.path, or remove their rows."
        )
    titles = _distinct(header)
    columns = {title: [_cell(cells, i) for _, cells in body] for i, title in enumerate(titles)}
    columns = {t: cells for t, cells in columns.items() if t in header or any(cells)}
    return Table([sheet], titles[place], columns, files, [(sheet, n) for n, _ in body], nameless)


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _distinct(header: list[str]) -> list[str]:
    """A column with no header is called by its number, and a repeated header is numbered."""
    seen: Counter[str] = Counter()
    titles = []
    for place, cell in enumerate(header, 1):
        seen[title := cell or str(place)] += 1
        titles.append(title if seen[title] == 1 else f"{title} ({seen[title]})")
    return titles


def _file_column(sheet: Path, index: FileIndex, file_header: str | None) -> FileColumn:
    """The column that names the images, on whichever worksheet it is."""
    found = [
        column
        for name, page in read_pages(sheet, index.names_image).items()
        for place in range(max((len(cells) for _, cells in page), default=0))
        if (column := _as_file_column(name, page, place, index, file_header))
    ]
    if not found:
        raise HatchrunError(
            f"No column of {sheet} names an image under {setting('task.path')}={index.root}. It "
            "needs a row for each image, with the image's path from that folder and its label."
        )
    evidence = max(column.evidence for column in found)
    best = [column for column in found if column.evidence == evidence]
    if file_header and not evidence[0]:
        raise HatchrunError(
            f"task.columns.file={file_header} is not a column of {sheet} that names images. "
            + suggest(file_header, [_distinct(x.header)[x.place] for x in found])
        )
    pages = sorted({column.page for column in best})
    most = max(column.images for column in best)
    best = [column for column in best if 2 * column.images > most]
    best = [x for x in best if suggests(x.header[x.place], "file")] or best
    if len(pages) > 1:
        raise HatchrunError(
            f"{sheet} names images in several worksheets: {abbreviate(pages)}. Merge them into "
            "one, with a split column if they are the training and test images."
        )
    first = max(best, key=lambda column: column.images)
    rivals = [x for x in best if x.images == first.images and _disagree(x, first, index)]
    if rivals:
        titles = [_distinct(x.header)[x.place] for x in (first, *rivals)]
        raise HatchrunError(
            f"The columns {' and '.join(titles)} of {sheet} name different images. Choose one "
            f"with task.columns.file, as in task.columns.file={titles[0]}."
        )
    return first


def _disagree(a: FileColumn, b: FileColumn, index: FileIndex) -> bool:
    pairs = ([index.find(_cell(cells, x.place)) for x in (a, b)] for _, cells in a.body)
    return a is not b and any(x and y and set(x).isdisjoint(y) for x, y in pairs)


def _as_file_column(
    name: str, page: Page, place: int, index: FileIndex, file_header: str | None
) -> FileColumn | None:
    values = [cell for _, cells in page if (cell := _cell(cells, place))]
    distinct = dict.fromkeys(values)
    hits = [cell for cell in distinct if index.find(cell)]
    if not hits:
        return None
    header, body = _split_header(page, place, hits[0], index, file_header)
    chosen = bool(file_header) and find_header(str(file_header), header) == header[place]
    # Labels and row numbers can match images called 1.png, 2.png, ... by chance.
    has_extensions = 4 * sum(bool(PICTURE_NAME.search(x)) for x in values) > len(values)
    if not (chosen or has_extensions) and 3 * len(distinct) < len(values):
        return None
    return FileColumn((chosen, has_extensions), len(hits), name, header, body, place)


def _split_header(
    page: Page, place: int, example: str, index: FileIndex, file_header: str | None
) -> tuple[list[str], Page]:
    """The header and the rows below it, without any title. A missing header is "1", "2", ..."""

    def is_data(cell: str) -> bool:
        return index.names_image(cell) or re.sub(r"\d+", "0", cell) == re.sub(r"\d+", "0", example)

    def is_known(cell: str) -> bool:
        return cell == file_header or any(suggests(cell, role) for role in USUAL)

    first = next(i for i, (_, cells) in enumerate(page) if is_data(_cell(cells, place)))
    candidates = [
        (sum(map(is_known, cells)), sum(map(bool, cells)), row)
        for row, (_, cells) in enumerate(page[: min(first, TOP_ROWS)])
        # pandas gives no header to an index, which may hold the file names.
        if sum(map(bool, cells)) > 1 or (row == first - 1 and any(cells[place + 1 :]))
    ]
    if not candidates:
        width = Counter(len(cells) for _, cells in page[first:]).most_common(1)[0][0]
        return [str(i + 1) for i in range(max(width, place + 1))], page[first:]
    header = page[row := max(candidates)[2]][1]
    body = [each for each in page[row + 1 :] if each[1] != header]
    return header + [""] * (place + 1 - len(header)), body


def _resolve(sheet: Path, body: Page, place: int, index: FileIndex) -> list[str]:
    """The image that each row names, or nothing if it is missing."""
    found = [index.find(cells[place]) for _, cells in body]
    home, root = sheet.absolute().parent.resolve(), index.root.resolve()
    if not index.is_complete:
        pairs = zip(found, (cells[place] for _, cells in body), strict=True)
        found = [[x for x in files if _may_mean(cell, x, home)] for files, cell in pairs]
    if home != root and home.is_relative_to(root):
        inside = f"{index.root / home.relative_to(root)}{os.sep}"
        beside = [[file for file in files if file.startswith(inside)] for files in found]
        # If other folders reuse the names, a sheet means the images beside it. That holds for a
        # missing image too, whose label must not go to its namesake.
        if any(0 < len(near) < len(files) for near, files in zip(beside, found, strict=True)):
            found = beside
    for row, (number, cells) in enumerate(body):
        if len(found[row]) > 1:
            found[row] = _in_named_folders(found[row], cells, index)
        if len(found[row]) > 1:
            raise HatchrunError(
                f"Row {number} of {sheet} names {cells[place]}, which could be "
                f"{abbreviate([index.relative(file) for file in found[row]], 3, ' or ')}. "
                f"Give each image's path from {index.root}."
            )
    return [files[0] if files else "" for files in found]


def _may_mean(cell: str, file: str, home: Path) -> bool:
    """False if the cell names a file of that name in another folder, which was not given.

    `home` is the sheet's folder.
    """
    if os.path.isfile(meant := home / cell):  # noqa: PTH113 (it takes any text, however long)
        return meant.samefile(file)
    path = PureWindowsPath(cell.casefold())  # which understands both kinds of slash
    folders = [step for step in path.parent.parts[bool(path.anchor) :] if step != ".."]
    if path.anchor:  # it may be from another computer, so only its last folder must fit
        folders = folders[-1:]
    actual = list(Path(scan.normalise(file).casefold()).parent.parts)
    return not folders or actual[-len(folders) :] == folders


def _in_named_folders(files: list[str], cells: list[str], index: FileIndex) -> list[str]:
    """Of several images with one name, the one whose folders the row's other cells all name."""
    # A number could be a label as well as a folder's name.
    words = {cell.casefold() for cell in cells if not cell.isdigit()}
    folders = [set(scan.normalise(index.relative(x)).casefold().split("/")[:-1]) for x in files]
    shared = set.intersection(*folders)
    named = [x for x, own in zip(files, folders, strict=True) if shared < own <= words | shared]
    return named or files
