"""Scores on corrupted test images."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

from hatchrun import metrics
from hatchrun.data import Images, Shift
from hatchrun.experiment.evaluate import Evaluator, pooled
from hatchrun.experiment.runs import Run
from hatchrun.metrics import METRICS
from hatchrun.train.store import MemoryStore
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

type Row = dict[str, object]


def shift_rows(
    runs: Mapping[Run, Sequence[Evaluator]],
) -> tuple[dict[Run, list[Row]], dict[str, str]]:
    """Each corrupted set is loaded once for all runs, and each network sees it once.

    `runs` has the evaluators of each run's parts. Also returns why any run failed, by name.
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
                except HatchrunError as error:
                    failures[run.name] = str(error)
    return rows, failures


def _row(
    evaluators: Sequence[Evaluator],
    run: Run,
    shift: Shift,
    load: Callable[[], Images],
    outputs: MemoryStore,
) -> Row:
    # Only the scores are stored: the logits on 95 sets would outweigh the networks. A network
    # that was trained anew has the same key, but not the same seconds.
    members, bins, store = run.plan.members, run.settings.report.ece_bins, evaluators[0].store
    trained = [(member.key, evaluators[0].record(member).seconds) for member in members]
    name = digest([trained, run.plan.samples, bins, shift.digest])
    if (kept := store.cached(members[-1], name)) is None:
        parts = zip(run.architectures, evaluators, strict=True)
        found = pooled([each.outputs(part, each.source(load()), outputs) for part, each in parts])
        scores = metrics.summary(found.log_probs, load().labels, bins)
        tensors = {key: torch.tensor(scores[key], dtype=torch.float64) for key in METRICS}
        kept = store.cache(members[-1], name, tensors)
    row = {"corruption": shift.corruption, "severity": shift.severity, "source": shift.source}
    return row | {key: kept[key].item() for key in METRICS}
