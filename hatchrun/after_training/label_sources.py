"""Finding the labels of new inputs: in a sheet, in their folders' names, or in a Dataset."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hatchrun.after_training.examine import NewInputs
from hatchrun.after_training.truth import Truth, encoded
from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.sheet.files import FileIndex
from hatchrun.data.folder.sheet.flags import find_flags
from hatchrun.data.folder.sheet.headers import SUGGESTED, suggests
from hatchrun.data.folder.sheet.labels import read_labels
from hatchrun.data.folder.sheet.roles import Wanted, choose_roles
from hatchrun.data.folder.sheet.rows import group_name
from hatchrun.data.folder.sheet.table import Table, read_table
from hatchrun.data.images.scan import normalise
from hatchrun.data.splitting.separation import join, numbered
from hatchrun.data.tensors.arguments import TARGET_KEYS
from hatchrun.data.tensors.conversion import in_columns
from hatchrun.data.tensors.datasets import class_names, unwrap_loader
from hatchrun.inference.predictor import Predictor
from hatchrun.utils.errors import ARGUMENTS, HatchrunError
from hatchrun.utils.files import common_folder
from hatchrun.utils.text import abbreviate

# What the messages about a sheet call the settings of training, here.
_OPTIONS = {
    "task.labels": "--labels",
    "task.columns.label": "--label-column",
    "task.path": "IMAGES",
}


def read_truth(
    ensemble: Predictor, given: NewInputs, labels: Any, column: str | None = None
) -> Truth | None:
    """`labels` is a sheet's path, a label for each input, or None. None if there are no labels."""
    paths = [x.absolute() for x in given.files or [] if isinstance(x, Path)]
    if isinstance(labels, str | os.PathLike):
        if not paths or len(paths) < len(given.files or []):
            raise HatchrunError(
                "A sheet labels files by their names. Give a list of labels instead."
            )
        sheet = Path(labels).expanduser()
        return copy_context().run(_from_sheet, ensemble, paths, sheet, column)
    if column:
        raise HatchrunError("--label-column names a column of a sheet. Give --labels too.")
    if labels is None and isinstance(given.x, Dataset | DataLoader):
        labels = _from_samples(given.x, ensemble.names)
    if labels is None and paths and ensemble.target.classifies:
        labels = _from_folders(paths, ensemble.names)
    if labels is None:
        return None
    if len(getattr(labels, "columns", ())) > 1:
        labels = in_columns(labels, ensemble.classes, "labels")
    labels = labels.to_numpy() if hasattr(labels, "to_numpy") else labels
    return encoded(ensemble, labels.tolist() if hasattr(labels, "tolist") else list(labels))


def _from_samples(x: Dataset[Any] | DataLoader[Any], classes: list[str]) -> list[Any] | None:
    """Each sample's label, in the order in which `predict` takes them."""
    dataset, labels = unwrap_loader(x, "x")[0], []
    is_stream = isinstance(dataset, IterableDataset)
    for sample in dataset if is_stream else map(dataset.__getitem__, range(len(dataset))):
        if isinstance(sample, Mapping) and (keys := [k for k in TARGET_KEYS if k in sample]):
            label = sample[keys[0]]
        elif isinstance(sample, tuple) and len(sample) > 1:
            label = sample[-1]
        else:
            return None
        labels.append(label.tolist() if hasattr(label, "tolist") else label)
    # An ImageFolder numbers only the classes that it has, so its names are what counts.
    names = class_names(dataset, "x") or []
    are_numbers = all(isinstance(label, int) and 0 <= label < len(names) for label in labels)
    is_named = are_numbers and not set(classes).isdisjoint(map(str, names))
    return [names[label] for label in labels] if is_named else labels


def _from_folders(paths: list[Path], classes: list[str]) -> list[str | None] | None:
    """Each image's outermost folder that is named after a class, if most images have one."""
    root = common_folder(paths)
    names = {normalise(name).casefold() for name in classes}
    # One folder of images may have a number for its name by chance.
    start = () if root.name.isdigit() else (root.name,)
    steps = [(*path.parent.relative_to(root).parts, *start) for path in paths]
    found = [[x for x in each if normalise(x).casefold() in names] for each in steps]
    if 2 * sum(map(bool, found)) <= len(paths):
        return None
    # A folder beside the classes is a class too, which the ensemble does not have.
    pairs = list(zip(found, steps, strict=True))
    depth = Counter(each.index(known[0]) for known, each in pairs if known).most_common(1)[0][0]
    others = [each[depth] if depth < len(each) - len(start) else None for each in steps]
    return [known[0] if known else other for known, other in zip(found, others, strict=True)]


def _from_sheet(ensemble: Predictor, paths: list[Path], sheet: Path, column: str | None) -> Truth:
    ARGUMENTS.set(_OPTIONS)
    notes = Notes(common_folder(paths))
    table = read_table([sheet], FileIndex(notes, [*map(str, paths)]), None)
    if not any(table.files):
        raise HatchrunError(
            f"The rows of {sheet} name images in other folders, such as "
            f"{table.columns[table.file_header][0]}, and not those in {notes.root}. Correct the "
            "paths, or give only the files' names."
        )
    flags, kind = find_flags(table), ensemble.target.name
    columns = {"label": column or _label_headers(ensemble, table), "split": "none"}
    headers = choose_roles(table, flags, wanted := Wanted(columns, kind)).label
    if ensemble.seen and not headers[1:]:
        wanted = replace(wanted, separator=ensemble.seen.origin.label_separator)
    labels = read_labels(table, headers, flags, wanted, notes)
    # A label that has no column could be on any of the images.
    missing = [name for name in ensemble.names if name not in labels.names]
    if kind == "multilabel" and labels.names == headers and missing:
        raise HatchrunError(f"{sheet} has no column for {abbreviate(missing)}.")
    claims: dict[str, dict[str, int]] = {}
    for row, (file, cell) in enumerate(zip(table.files, labels.cells, strict=True)):
        if file and cell:
            claims.setdefault(file, {})[cell] = row
    notes.leave_out([x for x in claims if len(claims[x]) > 1], "whose rows contradict each other")
    chosen = {file: row for file, each in claims.items() if len(each) == 1 for row in each.values()}
    rows = [chosen.get(str(path)) for path in paths]
    read = str if ensemble.target.classifies else json.loads  # a list of labels, or a number
    truth = encoded(ensemble, [None if x is None else read(labels.cells[x]) for x in rows])
    groups, shown = np.arange(len(paths)), list[str | None]([None] * len(paths))
    trained_by = ensemble.seen.origin.grouping.headers if ensemble.seen else ()
    for header in (x for x in table.columns if x not in (*headers, table.file_header)):
        if header in trained_by or suggests(header, "group"):
            cells = dict(zip(table.files, table.columns[header], strict=True))
            names = [group_name(cells.get(str(path), "")) or None for path in paths]
            groups = join(groups, numbered(names))
            shown = [own or other for own, other in zip(shown, names, strict=True)]
    groups = np.where(np.bincount(groups)[groups] > 1, groups, -1)
    return replace(truth, groups=groups, notes=notes.sentences + truth.notes, group_names=shown)


def _label_headers(ensemble: Predictor, table: Table) -> Sequence[str] | None:
    """The columns that it was trained on, or else those with its classes' names, if any."""
    trained_on = ensemble.seen.origin.label_headers if ensemble.seen else ()
    for headers in (trained_on, ensemble.names):
        if headers and all(header in table.columns for header in headers):
            return headers
    names = set(ensemble.names)
    fitting = [
        header
        for header, cells in table.columns.items()
        if header != SUGGESTED and 2 * sum(cell in names for cell in cells) > len(cells)
    ]
    return fitting if len(fitting) == 1 and ensemble.target.classifies else None
