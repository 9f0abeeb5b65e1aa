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
from hatchrun.runfolder.result import Result, Suspect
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
    pooled, members = result.test.pooled, result.test.members
    arrays: list[tuple[str, str, tuple[int, ...], Iterable[np.ndarray]]] = [
        ("probs", "<f8", pooled.shape, [pooled]),
        ("member_probs", "<f4", (len(members), *pooled.shape), members),
    ]
    with atomic(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        with archive.open("labels.npy", "w") as file:
            np.save(file, result.labels.astype(np.int64))
        with archive.open("clusters.npy", "w") as file:
            np.save(file, numbered(result.test.clusters, len(pooled)).astype(np.int64))
        for name, dtype, shape, pieces in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                for piece in pieces:
                    for rows in chunks(piece):
                        file.write(np.exp(piece[rows], dtype=dtype).tobytes())


def write_tables(folder: Path, result: Result, per_class: list[dict[str, Any]]) -> None:
    epochs = [{"network": n.name, **epoch} for n in result.networks for epoch in n.history]
    columns = list(dict.fromkeys(_HISTORY_COLUMNS + [key for row in epochs for key in row]))
    _write_csv(folder / "history.csv", _table(columns, epochs))
    _write_csv(folder / "classes.csv", _table(_CLASS_COLUMNS, per_class))
    if result.split:
        _write_csv(folder / "split.csv", [_SPLIT_COLUMNS, *result.split])

    names = result.classes
    suspects = [
        (s.path, names[s.true_label], names[s.suggested_label], f"{s.score:.6g}")
        for s in result.suspects
    ]
    optional = [
        ("predictions.csv", result.test_paths is not None, _predictions(result)),
        ("suspects.csv", result.own_images or suspects, [Suspect._fields, *suspects]),
        ("left_out.csv", result.left_out, [("path", "reason"), *result.left_out]),
    ]
    for name, is_wanted, rows in optional:
        if is_wanted:
            _write_csv(folder / name, rows)
        elif _is_from_a_run(folder / name):
            remove(folder / name)


def _is_from_a_run(path: Path) -> bool:
    """False for a user's file of the same name, as after `hatchrun predict > predictions.csv`."""
    with suppress(OSError), path.open("rb") as file:
        return file.readline().startswith((b"path,true_label,", b"path,reason\n"))
    return False


def _predictions(result: Result) -> Iterator[Sequence[str]]:
    """The heading, then a row for each test image."""
    from hatchrun.targets import Classes  # it loads PyTorch, which `hatchrun report` does without

    test, paths, calibration = result.test, result.test_paths or [], result.calibration
    unfamiliar = calibration.unfamiliar(test.distances)
    for rows in chunks(test.pooled):
        probs, sets = np.exp(calibration.apply(test.pooled[rows])), None
        with suppress(HatchrunError):  # too few held-out images
            sets = calibration.sets(probs, result.coverage)
        columns = Classes.columns(
            paths[rows],
            result.classes,
            probs,
            test.disagreement[rows],
            sets=sets,
            unfamiliar=None if unfamiliar is None else unfamiliar[rows],
        )
        truth = [result.classes[k] for k in result.labels[rows]]
        table = {"path": columns["path"], "true_label": truth} | columns
        if rows.start == 0:
            yield list(table)
        yield from zip(*table.values(), strict=True)


def _table(columns: list[str], records: list[dict[str, Any]]) -> list[list[Any]]:
    return [columns, *([record.get(column) for column in columns] for record in records)]


def _write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    # surrogateescape keeps the bytes of a file name that is not valid UTF-8.
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
