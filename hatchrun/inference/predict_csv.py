"""Predictions for image files as CSV on standard output, a batch at a time."""

import csv
import itertools
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from hatchrun import metrics
from hatchrun.data import Geometry, find_images, labelled_images, read_images
from hatchrun.data.scan import ErrorHandler
from hatchrun.inference.ensembles import Ensemble, Prediction
from hatchrun.inference.inputs import stacked
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import escape_formula

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Columns:
    probs: bool
    coverage: float | None
    truth: bool  # from class folders, on which the ensemble is then scored
    raw: bool


def write_predictions(ensemble: Ensemble, paths: list[Path], columns: Columns) -> bool:
    """Return whether every image could be read."""
    geometry, classes = ensemble.manifest.geometry, ensemble.classes
    if geometry is None or classes is None:
        raise HatchrunError(
            "This ensemble was trained on tensors, so how to turn an image into one is unknown. "
            "Use hatchrun.load(path).predict(x) in Python."
        )
    truth: dict[Path, int] = {}
    if columns.truth:
        truth = dict(pair for path in paths for pair in labelled_images(path, classes))
    faults: list[HatchrunError] = []

    def on_error(fault: HatchrunError) -> None:
        log.error(str(fault))
        faults.append(fault)

    images = _readable(truth or find_images(paths, on_error), geometry, on_error)
    writer, scored, count = csv.writer(sys.stdout, lineterminator="\n"), [], 0
    while batch := list(itertools.islice(images, ensemble.batch_size)):
        files, pixels = zip(*batch, strict=True)
        found = ensemble.predict(
            stacked(pixels), coverage=columns.coverage, calibrated=not columns.raw
        )
        assert isinstance(found, Prediction)
        table = _table(files, found, classes, columns)
        if columns.truth:
            table["true_label"] = [escape_formula(classes[truth[file]]) for file in files]
            scored.append((found.probs, torch.tensor([truth[file] for file in files])))
        if not count:
            writer.writerow(table)
        writer.writerows(zip(*table.values(), strict=True))
        sys.stdout.flush()
        count += len(batch)
    if scored:
        probs, labels = (torch.cat(part) for part in zip(*scored, strict=True))
        scores = metrics.summary(probs.double().clamp(min=1e-45).log().numpy(), labels.numpy())
        log.info(f"{count} images: " + ", ".join(f"{k} {v:.4f}" for k, v in scores.items()))
    if faults:
        log.error(f"{len(faults)} of {count + len(faults)} images or folders could not be read.")
    elif not count:
        raise HatchrunError(f"There are no images in {', '.join(map(str, paths))}.")
    return not faults


def _readable(
    files: Iterable[Path], geometry: Geometry, on_error: ErrorHandler
) -> Iterator[tuple[Path, np.ndarray]]:
    for file, pixels in read_images(files, geometry):
        if isinstance(pixels, HatchrunError):
            on_error(pixels)
        else:
            yield file, pixels


def _table(
    files: tuple[Path, ...], found: Prediction, classes: list[str], columns: Columns
) -> dict[str, list[str]]:
    table = {
        "path": [escape_formula(str(file)) for file in files],
        "label": [escape_formula(classes[k]) for k in found.label],
    }
    for name in ("confidence", "entropy", "mutual_information"):
        table[name] = _numbers(getattr(found, name))
    if found.sets is not None:
        ranked = found.probs.argsort(descending=True)
        sets = (order[chosen[order]] for order, chosen in zip(ranked, found.sets, strict=True))
        table["set"] = [json.dumps([classes[k] for k in s], ensure_ascii=False) for s in sets]
    if columns.probs:
        table |= {f"p_{name}": _numbers(p) for name, p in zip(classes, found.probs.T, strict=True)}
    return table


def _numbers(values: torch.Tensor) -> list[str]:
    return [f"{value:.6g}" for value in values.tolist()]
