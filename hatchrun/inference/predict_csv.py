"""Predictions for image files as CSV on standard output, a batch at a time."""

import csv
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from hatchrun import metrics
from hatchrun.data import Geometry, find_images, labelled_images, read_images
from hatchrun.data.images.scan import ErrorHandler
from hatchrun.inference.inputs import stacked
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.saving import member_file
from hatchrun.targets import Classes, Prediction
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import escape_formula

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Columns:
    probs: bool
    coverage: float | None
    truth: bool  # from class folders, on which the ensemble is then scored
    raw: bool
    max_error: float | None


def write_predictions(ensemble: Predictor, paths: list[Path], columns: Columns) -> bool:
    """Return whether every image could be read."""
    geometry, classes = ensemble.manifest.geometry, [*map(str, ensemble.classes or [])]
    if geometry is None:
        raise HatchrunError(
            "This ensemble was trained on tensors, so how to turn an image into one is unknown. "
            "Use hatchrun.load(path).predict(x) in Python."
        )
    ensemble.check(columns.coverage, columns.max_error, not columns.raw)
    if others := [path for path in paths if (path / member_file(0)).exists()]:
        raise HatchrunError(f"{others[0]} is a second ensemble, not images. Name only one.")
    truth: dict[Path, int] = {}
    if columns.truth:
        truth = dict(pair for path in paths for pair in labelled_images(path, classes))
    faults: list[HatchrunError] = []

    def on_error(fault: HatchrunError) -> None:
        log.error(str(fault))
        faults.append(fault)

    images = _readable(truth or find_images(paths, on_error), geometry, on_error)
    writer, scored, count = csv.writer(sys.stdout, lineterminator="\n"), [], 0
    for batch in itertools.batched(images, ensemble.batch_size, strict=False):
        files, pixels = zip(*batch, strict=True)
        found = ensemble.predict(
            stacked(pixels),
            coverage=columns.coverage,
            max_error=columns.max_error,
            calibrated=not columns.raw,
        )
        assert isinstance(found, Prediction)
        sets, unfamiliar = (x if x is None else x.numpy() for x in (found.sets, found.unfamiliar))
        table = Classes.columns(
            *(files, classes, found.probs.numpy(), found.mutual_information.numpy()),
            sets=sets,
            unfamiliar=unfamiliar,
            decision=found.decision,
            with_probs=columns.probs,
        )
        if columns.truth:
            table["true_label"] = [escape_formula(classes[truth[file]]) for file in files]
            scored.append((found.probs, torch.tensor([truth[file] for file in files])))
        if not count:
            writer.writerow(table)
        writer.writerows(zip(*table.values(), strict=True))
        sys.stdout.flush()
        count += len(batch)
    if scored:
        probs, labels = (torch.cat(each) for each in zip(*scored, strict=True))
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
