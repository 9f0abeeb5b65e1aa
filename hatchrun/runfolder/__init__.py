"""A run's folder: written from a `Result`, and read back by the report."""

import csv
import json
import time
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_origin

import numpy as np

from hatchrun.metrics import METRICS
from hatchrun.runfolder import scores
from hatchrun.runfolder.pictures import pictures_of
from hatchrun.runfolder.result import Result
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, remove, write_json

RUN_FILE = "run.json"
FORMAT_VERSION = 1
_PICTURES_FILE = "pictures.npz"
_HISTORY_COLUMNS = ["network", "epoch", "loss", "seconds", "val_acc", "val_nll"]


@dataclass(frozen=True)
class FinishedRun:
    """The contents of `run.json`. Fields that share a name with `Result`'s are copies of them."""

    folder: Path  # where it was read from; not stored
    finished: float  # Unix time
    task: str
    method: str
    recipe: str
    ensemble_size: int
    seed: int
    settings: dict[str, Any]
    changed: list[str]
    shortened: bool
    classes: list[str]
    train_images: int
    held_out_images: int
    unit_epochs: float
    ece_bins: int
    coverage: float
    networks: list[dict[str, Any]]  # each a `NetworkSummary`
    scores: dict[str, float]  # Table 1's columns, without those that could not be measured
    conformal_note: str  # why there are no conformal scores, if there are none
    cost: dict[str, float]  # Table 2's columns
    by_size: list[dict[str, float]]  # scores of the first 1, 2, ... members
    jsd: list[list[float]]
    reliability: dict[str, dict[str, list[float]]]  # "raw", "calibrated": `metrics.Reliability`
    risk_coverage: dict[str, list[float]]
    shift: list[dict[str, Any]]
    ood: dict[str, dict[str, Any]]  # by foreign set


def write_run(folder: Path, result: Result) -> None:
    """Score a result and write its files. `run.json` comes last, and marks the run as finished."""
    known = vars(result) | scores.evaluate(result)
    known |= {"finished": time.time(), "networks": [vars(n) for n in result.networks]}
    record = {
        field.name: known[field.name] for field in fields(FinishedRun) if field.name != "folder"
    }

    remove(folder / RUN_FILE)  # an earlier run's scores must not vouch for these arrays
    probs = scores.probabilities(result.test.log_probs)
    _write_arrays(
        folder / "predictions.npz",
        labels=result.labels.astype(np.int64),
        probs=probs,
        member_probs=np.exp(result.test.member_log_probs, dtype=np.float32),
    )
    _write_history(folder / "history.csv", result)
    if pictures := pictures_of(result, probs):
        _write_arrays(folder / _PICTURES_FILE, **pictures)
    else:
        remove(folder / _PICTURES_FILE)
    plain = json.loads(json.dumps(record, default=lambda number: number.item()))  # NumPy scalars
    write_json(folder / RUN_FILE, {"format_version": FORMAT_VERSION, **plain})


def read_run(folder: Path) -> FinishedRun:
    path = folder / RUN_FILE
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        is_newer = record["format_version"] > FORMAT_VERSION
    except OSError as error:
        raise HatchrunError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise HatchrunError(f"{path} is damaged: it is not the record of a run.") from error
    if is_newer:
        raise HatchrunError(
            f"{path} has format {record['format_version']}, and this hatchrun reads up to "
            f"{FORMAT_VERSION}. Upgrade hatchrun."
        )
    record["folder"] = folder
    for field in fields(FinishedRun):
        kind: Any = int | float if field.type is float else get_origin(field.type) or field.type
        if not isinstance(record.get(field.name), kind):
            raise HatchrunError(f"{path} is damaged: `{field.name}` is missing or malformed.")
    for row in [record["scores"], *record["by_size"]]:
        if not isinstance(row, dict) or not all(isinstance(row.get(m), float) for m in METRICS):
            raise HatchrunError(f"{path} is damaged: it lacks some of its scores.")
    return FinishedRun(**{field.name: record[field.name] for field in fields(FinishedRun)})


def read_pictures(run: FinishedRun) -> dict[str, np.ndarray]:
    """The run's most uncertain images and t-SNE maps, or as much as its folder has of them."""
    try:
        with (run.folder / _PICTURES_FILE).open("rb") as file:
            return dict(np.load(file))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}


def _write_arrays(path: Path, **arrays: Any) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def _write_history(path: Path, result: Result) -> None:
    rows = [{"network": n.name, **epoch} for n in result.networks for epoch in n.history]
    columns = dict.fromkeys(_HISTORY_COLUMNS + [key for row in rows for key in row])
    with atomic(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
