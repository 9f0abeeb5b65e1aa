"""Predictions for image files as CSV on standard output, a batch at a time."""

import csv
import itertools
import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hatchrun import metrics
from hatchrun.data import find_images, labelled_images
from hatchrun.data.images.scan import ErrorHandler
from hatchrun.inference.inputs import readable, stacked
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import SEEN
from hatchrun.inference.traits import Traits
from hatchrun.targets import Prediction
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import escape_formula
from hatchrun.utils.text import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Columns:
    probs: bool
    coverage: float | None
    truth: bool  # from class folders, on which the ensemble is then scored
    raw: bool
    max_error: float | None


def write_predictions(
    ensemble: Predictor, paths: list[Path], columns: Columns, on_error: ErrorHandler
) -> int:
    """Return how many images could be read."""
    ensemble.check(columns.coverage, columns.max_error, not columns.raw)
    target, names, truth = ensemble.target, ensemble.names, dict[Path, int]()
    if columns.truth and not target.classifies:
        raise HatchrunError("--score reads class folders. Use hatchrun evaluate with --labels.")
    if columns.truth:
        truth = dict(pair for path in paths for pair in labelled_images(path, names))
    images = readable(truth or find_images(paths, on_error), ensemble.manifest.geometry, on_error)
    scored, count = [], 0
    for batch in itertools.batched(images, ensemble.batch_size, strict=False):
        files, pixels = zip(*batch, strict=True)
        found = ensemble.predict(
            x := stacked(pixels),
            coverage=columns.coverage,
            max_error=columns.max_error,
            calibrated=not columns.raw,
        )
        table = {"path": [*map(str, files)]} | target.columns(found, names, columns.probs)
        if columns.truth and isinstance(found, Prediction):
            labels = torch.tensor([truth[file] for file in files])
            table["true_label"] = target.text(labels.numpy(), names)
            scored.append((found.probs, labels, _are_seen(ensemble, x)))
        write_rows([*[list(table)] * (not count), *zip(*table.values(), strict=True)])
        count += len(batch)
    if scored:
        _log_scores(ensemble, *(torch.cat(each) for each in zip(*scored, strict=True)))
    return count


def write_rows(rows: Iterable[Sequence[str]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(escape_formula, row) for row in rows)
    sys.stdout.flush()


def _are_seen(ensemble: Predictor, x: Tensor) -> Tensor:
    if not (seen := ensemble.seen):
        return torch.zeros(len(x), dtype=torch.bool)
    return torch.from_numpy(seen.uses(Traits.of(x, bool(seen.origin.sketch_limit))) == SEEN)


def _log_scores(ensemble: Predictor, probs: Tensor, labels: Tensor, is_seen: Tensor) -> None:
    if not ensemble.seen:
        log.warning("This ensemble has no record of its images, so any that it saw are scored too.")
    elif is_seen.any():
        left_out = counted(int(is_seen.sum()))
        log.warning(f"The scores leave out {left_out} that it was trained or calibrated on.")
    if not is_seen.all():
        log_probs, labels = probs[~is_seen].double().clamp(min=1e-45).log(), labels[~is_seen]
        scores = metrics.summary(log_probs, labels).items()
        log.info(f"{len(labels)} images: " + ", ".join(f"{k} {v:.4f}" for k, v in scores))
