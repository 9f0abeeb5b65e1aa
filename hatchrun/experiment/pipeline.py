"""From planned runs to ensembles: train what is missing, calibrate, evaluate and write."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hatchrun import runfolder
from hatchrun.experiment import output_dir
from hatchrun.experiment.evaluate import Evaluator, Row
from hatchrun.experiment.run_log import logging_to
from hatchrun.experiment.runs import Run
from hatchrun.inference import saving
from hatchrun.inference.ensembles import Ensemble
from hatchrun.runfolder import scores
from hatchrun.train.job import Job
from hatchrun.train.parallel.scheduler import train
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import MemoryStore
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    failures: dict[str, str]  # why each failed run did, by name
    ensembles: list[Ensemble] = field(default_factory=list)  # only if they were asked for
    summary: str = ""  # the report's main tables, as text


def execute(
    runs: Sequence[Run],
    store: MemoryStore,
    folder: Path | None,
    *,
    optional: Sequence[Run] = (),
    keep: bool = False,
    quiet: bool = False,
) -> Outcome:
    """Finish every run that can be finished, in this process and its workers.

    Args:
        folder: Gets a subfolder for each run.
        optional: Runs whose networks train while other processes hold the locks on those of `runs`.
        keep: Return the ensembles too.
    """
    settings = runs[0].settings
    devices = machine.devices(settings.device)
    with logging_to(folder, runs, store, devices):
        failed = train(
            _jobs(runs, store),
            store,
            devices,
            optional=_jobs(optional, store),
            workers=settings.workers,
            compiled=settings.train.compile,
            quiet=quiet,
        )
        needed = ((run, x.key) for run in runs for x in reversed(run.plan.networks.values()))
        outcome = Outcome({run.name: failed[key] for run, key in needed if key in failed})
        for task in dict.fromkeys(run.task for run in runs):
            group = [run for run in runs if run.task is task and run.name not in outcome.failures]
            evaluator = Evaluator(task, store, devices[0])
            shift, failures = evaluator.shift_rows(group)
            for run in [run for run in group if run.name not in failures]:
                try:
                    outcome.ensembles += _finish(run, evaluator, shift[run], folder, keep)
                except HatchrunError as error:
                    failures[run.name] = str(error)
                evaluator.models.clear()  # a long sweep would pile them up
            outcome.failures |= failures
        for run in runs:
            log.debug(outcome.failures.get(run.name, "Finished."), extra={"run": run.name})
    return outcome


def run_all(
    runs: Sequence[Run],
    store: MemoryStore,
    folder: Path | None,
    executor: Callable[[Sequence[Run], MemoryStore, Path | None], Outcome] = execute,
) -> Outcome:
    """The whole pipeline, for the command line and the library. With no `folder`, no report."""
    if folder is None:
        return executor(runs, store, None)
    with output_dir.claimed(folder, {run.name for run in runs}):
        outcome = executor(runs, store, folder)
        finished = [folder / run.name for run in runs if run.name not in outcome.failures]
        if scored := [path for path in finished if (path / runfolder.RUN_FILE).exists()]:
            from hatchrun import report  # late, so that no worker carries pandas and matplotlib

            outcome.summary = report.build(folder, scored)
    return outcome


def _jobs(runs: Sequence[Run], store: MemoryStore) -> list[Job]:
    names = {run: f"{run.settings.task.name} {run.settings.method.name} " for run in runs}
    return [job for run in runs for job in jobs_of(run.plan, run.task.problem, store, names[run])]


def _finish(
    run: Run, evaluator: Evaluator, shift: list[Row], folder: Path | None, keep: bool
) -> list[Ensemble]:
    """Calibrate, score and write one run. Returns its ensemble if that is to be kept."""
    members, test = run.plan.members, run.task.test
    manifest, draws = evaluator.manifest(run), evaluator.draws(run)
    result = evaluator.result(run, shift) if test and run.task.problem.classifies else None
    if folder:
        weights = map(evaluator.weights, members)
        saving.write_ensemble(folder / run.name / "ensemble", manifest, weights, draws)
        if result:
            runfolder.write_run(folder / run.name, result)
    if not keep:
        return []
    ensemble = Ensemble(map(evaluator.model, members), manifest, draws).to(evaluator.device)
    if test:
        ensemble.scores = (
            scores.evaluate(result)["scores"] if result else evaluator.regression_scores(run)
        )
    return [ensemble]
