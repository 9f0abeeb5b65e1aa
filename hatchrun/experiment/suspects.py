"""The images whose labels are likely wrong."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from hatchrun.calibration.outputs import Outputs
from hatchrun.data import Images, Splits
from hatchrun.experiment.evaluate import TrainedPart, pooled_outputs
from hatchrun.experiment.runs import Run
from hatchrun.runfolder.result import Result, Suspect
from hatchrun.targets import Target
from hatchrun.train.margins import MARGINS
from hatchrun.train.probe_jobs import CROSS_VALIDATED
from hatchrun.utils.lazy import Lazy


class _Doubted(NamedTuple):
    """The suspects among some images."""

    rows: np.ndarray
    scores: np.ndarray
    suggested: np.ndarray


def find_suspects(
    run: Run, parts: Sequence[TrainedPart], splits: Splits, result: Result
) -> tuple[list[Suspect], Any]:
    """The images whose labels the ensemble doubts, worst first, and their pixels.

    Labels that the user has checked are left out.
    """
    ranked = []
    for images, found in _doubted(run, parts, splits, result):
        assert images.paths is not None
        values = images.targets[found.rows], found.suggested
        texts = (result.target.text(each, result.classes) for each in values)
        for row, *fields in zip(found.rows.tolist(), *texts, found.scores.tolist(), strict=True):
            if images.paths[row] not in splits.checked:
                ranked.append((Suspect(images.paths[row], *fields), images, row))
    ranked.sort(key=lambda each: (-each[0].score, each[0].path))
    return [each[0] for each in ranked], Lazy(lambda each: each[1][each[2]], ranked)


def _doubted(
    run: Run, parts: Sequence[TrainedPart], splits: Splits, result: Result
) -> Iterator[tuple[Images, _Doubted]]:
    """Held-out and test images are judged by the ensemble.

    It has learnt the training images' labels, so each of those is judged by a member that left it
    out, where there is one.
    """
    target = result.target
    for name in ("tuning", "conformal", "test"):
        if (outputs := getattr(result, name)) is not None:
            yield getattr(splits, name), _judged(target, outputs, np.arange(len(outputs.targets)))
    left_out = np.zeros(0, int)
    if result.out_of_fold:
        outputs, left_out, _ = result.out_of_fold
        yield splits.train, _judged(target, outputs, left_out)
    if len(left_out) < len(splits.train):
        found = _in_training(run, parts, target, splits.train)
        yield splits.train, _Doubted(*(x[~np.isin(found.rows, left_out)] for x in found))


def _judged(
    target: Target, outputs: Outputs, rows: np.ndarray, calibrated: bool = True
) -> _Doubted:
    scores, is_suspect = target.doubts(outputs, calibrated)
    suggested = target.image_scores(outputs, calibrated).predicted
    return _Doubted(rows[is_suspect], scores[is_suspect], suggested[is_suspect])


def _in_training(run: Run, parts: Sequence[TrainedPart], target: Target, train: Images) -> _Doubted:
    """By the best evidence there is: probes, margins during training, or else the ensemble itself.

    A probe's outputs are cross-validated, and it has a temperature of its own.
    """
    store, networks, rows = parts[0].store, run.plan.networks.values(), np.arange(len(train))
    if probes := [x["outputs"] for spec in networks if (x := store.cached(spec, CROSS_VALIDATED))]:
        pooled = target.pool(torch.stack(probes).double())[0].numpy()
        return _judged(target, Outputs(pooled, train.targets), rows, calibrated=False)
    if found := [x for spec in networks if (x := store.cached(spec, MARGINS))]:
        margins = torch.stack([each["margin"] for each in found]).nanmean(0).numpy()
        others = torch.stack([each["other"] for each in found]).mode(0).values.numpy()
        # The margin gives the label's probability, if two classes have it all.
        return _Doubted(*(x[margins < 0] for x in (rows, (1 - margins) / 2, others)))
    return _judged(target, pooled_outputs(parts, attrgetter("train")), rows)
