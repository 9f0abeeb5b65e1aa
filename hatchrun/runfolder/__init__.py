"""A run's folder: written from a `Result`, and read back by the report."""

import json
import time
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_origin

import numpy as np

from hatchrun import migrations
from hatchrun.metrics import METRICS, VALUE_METRICS
from hatchrun.runfolder import scores, writers
from hatchrun.runfolder.findings import Findings
from hatchrun.runfolder.pictures import pictures_of
from hatchrun.runfolder.result import Result, RunInfo
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, remove, write_json

RUN_FILE = "run.json"
PROBABILITIES_FILE = "predictions.npz"
FORMAT_VERSION = 3
_PICTURES_FILE = "pictures.npz"


@dataclass(frozen=True, kw_only=True)
class FinishedRun(RunInfo, Findings):
    """The contents of `run.json`: the fields of `RunInfo` and of `Findings`, and these."""

    folder: Path  # where it was read from; not stored
    finished: float  # Unix time
    held_out_images: int
    networks: list[dict[str, Any]]  # each a `NetworkSummary`
    bias: list[float]  # the calibration's, for each class; empty if it has none
    cost: dict[str, float]  # Table 2's columns
    by_size: list[dict[str, float]]  # scores of the first 1, 2, ... members
    jsd: list[list[float]]
    reliability: dict[str, dict[str, list[float]]]  # "raw", "calibrated": `metrics.Reliability`
    risk_coverage: dict[str, list[float]]
    ood: dict[str, dict[str, Any]]  # by out-of-distribution set
    left_out_images: int
    suspects: list[dict[str, Any]]  # the first rows of suspects.csv

    @property
    def shows_calibrated(self) -> bool:
        """For a user's own images, summaries give the scores of what `predict` will give."""
        return self.own_images and "calibrated_nll" in self.scores

    def relative_multiply_adds(self, networks: Iterable[dict[str, Any]]) -> float:
        """The portion of the run's cost that went into training these."""
        portion, whole = (
            sum(x["epochs"] * x["multiply_adds"] for x in each)
            for each in (networks, self.networks)
        )
        return self.cost["relative_multiply_adds"] * portion / (whole or 1)


def write_run(folder: Path, result: Result, measured: dict[str, Any]) -> None:
    """`measured` is from `scores.evaluate`. `run.json` is written last, to show that all is."""
    known = vars(result) | measured | scores.of_members(result)
    known |= {"finished": time.time(), "networks": [vars(n) for n in result.networks]}
    record = {
        field.name: known[field.name] for field in fields(FinishedRun) if field.name != "folder"
    }

    remove(folder / RUN_FILE)  # if writing stops half way, the folder must not look finished
    writers.remove_drafts(folder)
    writers.write_probabilities(folder / PROBABILITIES_FILE, result)
    writers.write_tables(folder, result, record["per_class"])
    if pictures := pictures_of(result, record):
        with atomic(folder / _PICTURES_FILE) as draft, draft.open("wb") as file:
            np.savez(file, **pictures)
    else:
        remove(folder / _PICTURES_FILE)
    for row in (*record["mistakes"], *record["suspects"]):
        row["path"] = result.masked_paths.get(row["path"], row["path"])
    for path, masked in result.masked_paths.items():
        record["notes"] = [note.replace(path, masked) for note in record["notes"]]
    text = json.dumps(record, ensure_ascii=False, default=lambda numpy_scalar: numpy_scalar.item())
    plain = json.loads(text.encode(errors="replace"))  # a file's name need not be valid Unicode
    write_json(folder / RUN_FILE, {"format_version": FORMAT_VERSION, **plain})


def read_run(folder: Path) -> FinishedRun:
    path = folder / RUN_FILE
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        is_newer = record["format_version"] > FORMAT_VERSION
        record = (record if is_newer else migrations.run(record)) | {"folder": folder}
    except OSError as error:
        raise HatchrunError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise HatchrunError(f"{path} is damaged: it is not the record of a run.") from error
    if is_newer:
        raise HatchrunError(
            f"{path} has format {record['format_version']}, and this hatchrun reads up to "
            f"{FORMAT_VERSION}. Upgrade hatchrun."
        )
    for field in fields(FinishedRun):
        kind: Any = int | float if field.type is float else get_origin(field.type) or field.type
        if not isinstance(record.get(field.name), kind):
            raise HatchrunError(f"{path} is damaged: `{field.name}` is missing or malformed.")
    for row in [record["scores"], *record["by_size"]]:
        needed = VALUE_METRICS if record["scatter"] else METRICS
        if not isinstance(row, dict) or not all(isinstance(row.get(m), float) for m in needed):
            raise HatchrunError(f"{path} is damaged: it lacks some of its scores.")
    return FinishedRun(**{field.name: record[field.name] for field in fields(FinishedRun)})


def read_pictures(run: FinishedRun) -> dict[str, np.ndarray]:
    """The images and t-SNE maps that the run kept. Empty if it has none, or they are damaged."""
    try:
        with (run.folder / _PICTURES_FILE).open("rb") as file:
            return dict(np.load(file))
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        return {}
