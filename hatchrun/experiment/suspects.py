"""The images whose labels are likely wrong."""

from typing import Any

import numpy as np
import torch

from hatchrun.data import Images, Splits
from hatchrun.experiment.runs import Run
from hatchrun.runfolder.result import Result, Suspect
from hatchrun.train.margins import MARGINS, margins
from hatchrun.train.store import MemoryStore
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.lazy import Lazy


def find_suspects(
    run: Run, store: MemoryStore, splits: Splits, result: Result
) -> tuple[list[Suspect], Any]:
    """The images on which another class is likelier than the label, worst first, and their pixels.

    Held-out and test images are judged by the ensemble. It has learnt the training images' labels,
    so each of those is judged by a member that left it out. Without one, it is judged by the
    cross-validated probe, or by its margins during training.
    """
    folds, left_out, _ = result.out_of_fold or (None, np.zeros(0, int), 0)
    judged: list[tuple[Images, np.ndarray, Tensors]] = []
    for images, rows, outputs in [
        (splits.train, left_out, folds),
        (splits.tuning, np.arange(len(splits.tuning)), result.tuning),
        (splits.conformal, np.arange(len(splits.conformal)), result.conformal),
        (splits.test, np.arange(len(splits.test)), result.test),
    ]:
        if outputs is not None:
            probs = torch.from_numpy(result.calibration.apply(outputs.pooled)).exp_()
            judged.append((images, rows, margins(probs, torch.tensor(images.labels[rows]))))
    if found := _training_margins(run, store):
        rows = np.setdiff1d(np.arange(len(splits.train)), left_out)
        judged.append((splits.train, rows, {key: x[rows.tolist()] for key, x in found.items()}))
    ranked = []
    for images, rows, found in judged:
        # Training records only the margin. That gives the probability, if two classes have it all.
        scores = (1 - found.get("probability", (1 + found["margin"]) / 2)).tolist()
        assert images.paths is not None
        for index in (found["margin"] < 0).nonzero()[:, 0].tolist():
            row = int(rows[index])
            label, other = int(images.labels[row]), int(found["other"][index])
            ranked.append((Suspect(images.paths[row], label, other, scores[index]), images, row))
    ranked.sort(key=lambda each: (-each[0].score, each[0].path))
    return [each[0] for each in ranked], Lazy(lambda each: each[1][each[2]], ranked)


def _training_margins(run: Run, store: MemoryStore) -> Tensors | None:
    """The mean over the probes if there are any, or else over all the networks that were trained.

    A probe's margins are cross-validated, so they are better evidence than those from training.
    """
    found = [x for spec in run.plan.networks.values() if (x := store.cached(spec, MARGINS))]
    found = [each for each in found if "probability" in each] or found
    if not found:
        return None
    stacked = {key: torch.stack([each[key] for each in found]) for key in found[0]}
    other = stacked.pop("other").mode(0).values
    return {key: values.nanmean(0) for key, values in stacked.items()} | {"other": other}
