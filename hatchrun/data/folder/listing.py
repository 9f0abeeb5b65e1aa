"""The labelled image files of a user's folder, before any of them is decoded."""

import logging
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from hatchrun.data.folder.layout import SPLIT_NAMES, split_folders
from hatchrun.data.folder.masks import find_masks
from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.sheet.cells import SUFFIXES
from hatchrun.data.folder.sheet.roles import Columns, Wanted
from hatchrun.data.folder.sheet.rows import Row, Sheet, group_name, read_sheet
from hatchrun.data.folder.values import Values, with_strata
from hatchrun.data.images import scan
from hatchrun.data.images.decode import opened
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

log = logging.getLogger(__name__)

SMALL_SIDE = 32  # only images up to this size are decoded to look for colour

type Found = dict[str, dict[str, list[str]]]  # the files of each class, in each split


@dataclass(frozen=True)
class Listing:
    classes: list[str]  # or with `values`, their strata
    # The files and labels of train, val and test, each sorted by class and then by name.
    files: dict[str, list[tuple[str, int]]]
    folders: dict[str, Path]  # where each split's files are
    notes: Notes
    sheet: Path | None = None
    contents: Sheet | None = None  # what the sheet holds
    values: Values | None = None  # the targets, unless they are classes

    @property
    def kind(self) -> str:
        """Of target, as `task.target` names it."""
        return self.contents.labels.kind if self.contents else "classes"

    @property
    def names(self) -> list[str]:
        """Of the classes or labels."""
        return self.values.names if self.values else self.classes

    @property
    def paths(self) -> list[str]:
        """The files of all the splits, in turn."""
        return [file for labelled in self.files.values() for file, _ in labelled]

    @property
    def sheet_groups(self) -> dict[str, str]:
        """Each file's group as the sheet gives it, before the pictures are consulted."""
        if not (sheet := self.contents) or not sheet.named_groups:
            return {}
        cells = sheet.table.columns[sheet.named_groups[0]]
        return {row.file: name for row in sheet.rows if (name := group_name(cells[row.place]))}


@dataclass(frozen=True)
class FolderInfo:
    """What the training images look like, which decides the default model and input size."""

    shorter_side: int | None  # medians in pixels; None if no image can be read
    longer_side: int | None
    small_and_grey: bool  # no sampled image has colour, or is larger than SMALL_SIDE


def describe_folder(listing: Listing) -> FolderInfo:
    """How large the training images are, judged from the headers of a sample of them."""
    files, sizes, small_and_grey = listing.files["train"], [], True
    for file, _ in files[:: max(1, len(files) // 500)]:
        # Loading the folder reports any file that cannot be read.
        with suppress(Exception), opened(Path(file)) as image:
            sizes.append(image.size)
            small_and_grey = small_and_grey and max(image.size) <= SMALL_SIDE and _is_grey(image)
    shorter, longer = (statistics.median_low(map(f, sizes)) if sizes else None for f in (min, max))
    return FolderInfo(shorter, longer, small_and_grey)


def _is_grey(image: Image.Image) -> bool:
    """Whether it looks grey, even if it was saved as RGB with a JPEG's slight colour noise."""
    return bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).mean() < 2)


def list_images(
    path: Path,
    labels: Path | Sequence[Path] | None = None,
    columns: Columns | None = None,
    target: str = "auto",
    separator: str | None = None,
) -> Listing:
    """The images under `path`, labelled by the sheets `labels` or else by their folders."""
    if not path.is_dir():
        raise HatchrunError(f"task.path={path} is not a folder. It must hold the images.")
    path = path.absolute()
    notes = Notes(path)
    if not labels:
        if separator or target not in ("auto", "classes"):
            raise HatchrunError(
                "Folders can only give one class for each image. For several labels or a number, "
                "give a sheet with task.labels."
            )
        if any((columns or {}).values()):
            raise HatchrunError("task.columns names the columns of a sheet. Give task.labels too.")
        folders = split_folders(path)
        found = _from_folders(path, folders, notes)
        return Listing(*_number_classes(found, folders, notes), folders, notes)

    sheets = [Path(labels)] if isinstance(labels, str | Path) else [*map(Path, labels)]
    sheets = [path / x if not x.exists() and (path / x).exists() else x for x in sheets]
    sheet = read_sheet(sheets, Wanted(columns or {}, target, separator), notes)
    found, values = _from_sheet(sheet, sheets[0], notes)
    folders = dict.fromkeys(found, path)
    numbered = _number_classes(found, folders, notes)
    return Listing(*numbered, folders, notes, sheets[0], sheet, values)


def labelled_images(folder: Path, classes: Sequence[str]) -> list[tuple[Path, int]]:
    """The images in the class folders of `folder`, each with its index in `classes`.

    Masks are left out, as they are in training.
    """
    files, notes = scan.labelled(folder, classes), Notes(folder)
    by_class: dict[str, list[str]] = {}
    for file, label in files:
        by_class.setdefault(classes[label], []).append(file)
    masks = find_masks(by_class, notes)
    _note_masks(masks, notes)
    for sentence in notes.sentences:
        log.warning(sentence)
    return [(Path(file), label) for file, label in files if file not in masks]


def _from_folders(path: Path, folders: dict[str, Path], notes: Notes) -> Found:
    for other in [] if folders["train"] == path else scan.subfolders(path):
        if not any(folder.is_relative_to(other) for folder in folders.values()):
            notes.leave_out(list(scan.walk(other)), f"beside {folders['train'].name}/")
    found = {split: scan.files_by_class(folder) for split, folder in folders.items()}
    for by_class in found.values():
        notes.leave_out(by_class.pop(scan.NO_CLASS, []), "in no class folder")
    _leave_out_masks(found, notes)
    classes = found["train"].keys()
    sheets = (x for x in sorted(folders["train"].glob("[!.]*")) if x.suffix.lower() in SUFFIXES)
    example = next((f"={notes.relative(sheet)}" for sheet in sheets), "")
    inner = [x for x in scan.subfolders(folders["train"]) if scan.normalise(x.name) in classes]
    deeper = ""
    if len(inner) == 1 and folders["train"] == path and len(scan.subfolders(inner[0])) > 1:
        deeper = f"If {inner[0].name}/ holds the classes, use task.path={inner[0]}. "
    _require_two(
        sorted(classes),
        folders["train"],
        f"{deeper}task.path must hold two or more folders of images, each named after its class. "
        f"Or give the labels in a sheet, with task.labels{example}.",
    )
    if garbled := [name for name in classes if name.encode(errors="replace").decode() != name]:
        raise HatchrunError(
            f"The name of the class {garbled[0]!a} in {folders['train']} is not UTF-8. Rename it."
        )
    if empty := [f for f in scan.subfolders(folders["train"]) if not scan.has_images(f)]:
        notes.add("Left out folders with no images", [notes.relative(f) for f in empty])
    # Competitions ship test/*.jpg or test/images/*.jpg, and withhold the labels.
    if "test" in found and len(found["test"]) < 2 and classes.isdisjoint(found["test"]):
        notes.leave_out(next(iter(found.pop("test").values()), []), "in no class folder")
    return found


def _leave_out_masks(found: Found, notes: Notes) -> None:
    masks: dict[str, str] = {}
    for split, by_class in found.items():
        masks |= find_masks(by_class, notes)
        kept = {name: [x for x in files if x not in masks] for name, files in by_class.items()}
        found[split] = {name: files for name, files in kept.items() if files}
    _note_masks(masks, notes)


def _note_masks(masks: dict[str, str], notes: Notes) -> None:
    details = [f"of {notes.relative(image)}" for image in masks.values()]
    notes.leave_out(list(masks), "which are segmentation masks", details)


def _from_sheet(sheet: Sheet, path: Path, notes: Notes) -> tuple[Found, Values | None]:
    rows, values, splits = sheet.rows, None, _splits_of(sheet.rows, notes)
    if "train" not in splits:
        raise HatchrunError(f"{path} labels no training image. Check task.columns.")
    if sheet.labels.kind != "classes":
        rows, values = with_strata(sheet.labels, rows, np.array(splits) == "train", path)
    found: Found = {split: {} for split in ("train", "val", "test") if split in splits}
    for row, split in zip(rows, splits, strict=True):
        found[split].setdefault(row.label, []).append(row.file)
    if values is None:
        remedy = "The training images need two or more labels. Check task.columns.label and .split."
        _require_two(sorted(found["train"]), path, remedy)
    return found, values


def _splits_of(rows: list[Row], notes: Notes) -> list[str]:
    """Each row's split, from the split column or else from train/, val/ and test/."""
    splits = [row.split or "train" for row in rows]
    if not any(row.split for row in rows):
        named = [_split_in_path(notes.relative(row.file)) for row in rows]
        # Beside other folders, a train/ or test/ that holds only one class may be that class.
        mixed = Counter(name for name, _ in set(zip(named, (x.label for x in rows), strict=True)))
        if "train" in named and (all(named) or all(mixed[x] > 1 for x in mixed if x)):
            splits = [name or "train" for name in named]
    return splits


def _split_in_path(path: str) -> str:
    """The split that the outermost such folder names, as in images/val/1.png, or nothing."""
    steps = path.lower().split("/")[:-1]
    return next((SPLIT_NAMES[step] for step in steps if step in SPLIT_NAMES), "")


def _require_two(classes: list[str], where: Path, remedy: str) -> None:
    if len(classes) < 2:
        held = f"only one class, {classes[0]}" if classes else "no class folder with images"
        raise HatchrunError(f"{where} has {held}. {remedy}")


def _number_classes(
    found: Found, folders: dict[str, Path], notes: Notes
) -> tuple[list[str], dict[str, list[tuple[str, int]]]]:
    """The training images' classes, and each split's files with their class numbers."""
    classes = sorted(found["train"])
    files = {split: scan.match_classes(by_class, classes) for split, by_class in found.items()}
    for split, by_class in found.items():
        if not files[split]:
            raise HatchrunError(
                f"None of the {split} images in {folders[split]} is in a class that is trained on. "
                f"The classes are {abbreviate(classes)}."
            )
        unknown = [file for name in sorted(by_class.keys() - classes) for file in by_class[name]]
        notes.leave_out(unknown, "in a class that has no training images")
    return classes, files
