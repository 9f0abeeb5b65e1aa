"""Scores on corrupted test images."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

from hatchrun import metrics
from hatchrun.data import Images, Shift
from hatchrun.experiment.evaluate import TrainedPart, pooled_outputs
from hatchrun.experiment.runs import Run
from hatchrun.metrics import METRICS
from hatchrun.train.failure import explain
from hatchrun.train.store import MemoryStore
from hatchrun.utils.bars import Bar
from hatchrun.utils.files import digest

type Row = dict[str, object]


def shift_rows(
    runs: Mapping[Run, Sequence[TrainedPart]],
) -> tuple[dict[Run, list[Row]], dict[str, str]]:
    """Each corrupted set is loaded once for all runs, and each network sees it once.

    Besides each run's rows, it returns why any run failed, by name.
    """
    rows: dict[Run, list[Row]] = {run: [] for run in runs}
    failures: dict[str, str] = {}
    shifts = {shift.digest: shift for run in runs for shift in run.shifts}
    for shift in Bar(shifts.values(), "Shift", disable=None if shifts else True):
        load, outputs = cache(shift.load), MemoryStore()
        for run in runs:
            if run.name not in failures and any(x.digest == shift.digest for x in run.shifts):
                try:
                    rows[run].append(_row(runs[run], run, shift, load, outputs))
                except Exception as error:  # it fails this run alone
                    failures[run.name] = explain(error)
    return rows, failures


def _row(
    parts: Sequence[TrainedPart],
    run: Run,
    shift: Shift,
    load: Callable[[], Images],
    outputs: MemoryStore,
) -> Row:
    # Only the scores are stored: the logits on 95 sets would outweigh the networks. The training
    # time is in their name, since a network that was trained again has the same key.
    members, bins, store = run.plan.members, run.settings.report.ece_bins, parts[0].store
    trained = [(x.key, record.seconds) for x in members if (record := store.record(x))]
    name = digest([trained, run.plan.samples, bins, shift.digest])
    if (kept := store.cached(members[-1], name)) is None:
        found = pooled_outputs(parts, lambda task: task.source(load()), outputs)
        scores = metrics.summary(found.pooled, found.targets, bins)
        tensors = {key: torch.tensor(scores[key], dtype=torch.float64) for key in METRICS}
        kept = store.cache(members[-1], name, tensors)
    row = {"corruption": shift.corruption, "severity": shift.severity, "source": shift.source}
    return row | {key: kept[key].item() for key in METRICS}
