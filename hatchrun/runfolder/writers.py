"""Writing a run's arrays and CSV files, without ever holding a whole one in memory."""

import csv
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hatchrun.clusters import numbered
from hatchrun.runfolder.chunks import chunks
from hatchrun.runfolder.findings import image_scores
from hatchrun.runfolder.result import Result, Suspect
from hatchrun.utils.arrays import write_array
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import DRAFT_SUFFIX, atomic, escape_formula, remove

_HISTORY_COLUMNS = ["network", "epoch", "loss", "seconds", "val_acc", "val_nll"]
_SPLIT_COLUMNS = ["file", "label", "group", "split"]
_CLASS_COLUMNS = ["class", "images", "precision", "recall", "coverage"]


def remove_drafts(folder: Path, names: str = "*") -> None:
    """Delete what a killed `atomic` write left of the files that match the pattern `names`."""
    for draft in folder.glob(f".{names}.{'[0-9a-f]' * 8}{DRAFT_SUFFIX}"):
        remove(draft)


def write_probabilities(path: Path, result: Result) -> None:
    """The file that `np.savez` would write."""
    target, pooled, members = result.target, result.test.pooled, result.test.members
    name, shape = "probs" if target.has_probabilities else "values", target.plain(pooled[:1]).shape
    whole = {"labels": result.labels, "clusters": numbered(result.test.clusters, len(pooled))}
    if not target.classifies:  # a classifier's follow from its temperature and biases
        scores = image_scores(result, result.test, calibrated=result.own_images)._asdict()
        whole |= {key: scores[key] for key in ("nll", "right") if key in scores}
    arrays: list[tuple[str, str, tuple[int, ...], Iterable[np.ndarray]]] = [
        (name, "<f8", (len(pooled), *shape[1:]), [pooled]),
        (f"member_{name}", "<f4", (len(members), len(pooled), *shape[1:]), members),
    ]
    with atomic(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, values in whole.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, values)
        for name, dtype, shape, pieces in arrays:
            rows = (target.plain(piece[each]) for piece in pieces for each in chunks(piece))
            write_array(archive, name, dtype, shape, rows)


def write_tables(folder: Path, result: Result, per_class: list[dict[str, Any]]) -> None:
    epochs = [{"network": n.name, **epoch} for n in result.networks for epoch in n.history]
    columns = list(dict.fromkeys(_HISTORY_COLUMNS + [key for row in epochs for key in row]))
    write_csv(folder / "history.csv", _table(columns, epochs))
    if per_class:
        write_csv(folder / "classes.csv", _table(_CLASS_COLUMNS, per_class))
    if result.split:
        split: list[Sequence[Any]] = [_SPLIT_COLUMNS, *result.split]
        if result.checked:  # so that the ticks last when this file is the next run's sheet
            ticks = ["x" * (row[0].removeprefix("./") in result.checked) for row in result.split]
            split = [[*row, tick] for row, tick in zip(split, ["checked", *ticks], strict=True)]
        write_csv(folder / "split.csv", split)

    suspects = [(*suspect[:-1], f"{suspect.score:.6g}") for suspect in result.suspects]
    optional = [
        ("predictions.csv", result.test_paths is not None, _predictions(result)),
        ("suspects.csv", result.own_images or suspects, [Suspect._fields, *suspects]),
        ("left_out.csv", result.left_out, [("path", "reason"), *result.left_out]),
    ]
    for name, is_wanted, rows in optional:
        if is_wanted:
            write_csv(folder / name, rows)
        elif _is_from_a_run(folder / name):
            remove(folder / name)


def _is_from_a_run(path: Path) -> bool:
    """False for a user's file of the same name, as after `hatchrun predict > predictions.csv`."""
    with suppress(OSError), path.open("rb") as file:
        headers = b"path,true_label,", b"path,label,suggested_label,", b"path,reason\n"
        return file.readline().startswith(headers)
    return False


def _predictions(result: Result) -> Iterator[Sequence[str]]:
    """The heading, then a row for each test image."""
    target, paths, names = result.target, result.test_paths or [], result.classes
    coverage: float | None = result.coverage
    try:
        target.check(coverage, None)
    except HatchrunError:  # there are too few held-out images, or this kind has no coverage
        coverage = None
    for rows in chunks(result.test.pooled):
        found = target.predicted(result.test.take(rows), coverage)
        table = {"path": paths[rows], "true_label": target.text(result.labels[rows], names)}
        table |= target.columns(found, names)
        if rows.start == 0:
            yield list(table)
        yield from zip(*table.values(), strict=True)


def _table(columns: list[str], records: list[dict[str, Any]]) -> list[list[Any]]:
    return [columns, *([record.get(column) for column in columns] for record in records)]


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    # surrogateescape keeps the bytes of a file name that is not valid UTF-8.
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
