"""From planned runs to ensembles: train what is missing, calibrate, evaluate and write."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hatchrun import runfolder
from hatchrun.experiment.evaluate import TrainedPart
from hatchrun.experiment.finish import finish_run
from hatchrun.experiment.output import output_dir
from hatchrun.experiment.output.run_log import describe_run, logging_to
from hatchrun.experiment.output.tensorboard import TensorBoard
from hatchrun.experiment.runs import PlannedPart, Run
from hatchrun.experiment.shift_scores import shift_rows
from hatchrun.inference.predictor import Predictor
from hatchrun.tasks.task import Task
from hatchrun.train.failure import explain
from hatchrun.train.job import Job
from hatchrun.train.parallel.device_worker import restoring_process_state
from hatchrun.train.parallel.scheduler import train
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import MemoryStore
from hatchrun.utils import machine

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    failures: dict[str, str]  # why each failed run did, by name
    # Only if they were asked for: each run's ensemble and its scores. For a run that failed, it is
    # an ensemble of the members that did finish, if there are any.
    ensembles: list[tuple[Predictor, dict[str, float]]] = field(default_factory=list)
    summary: str = ""  # the report's main tables, as text
    report_failure: str = ""  # why there is no report, if it failed


def execute(
    runs: Sequence[Run],
    store: MemoryStore,
    folder: Path | None,
    *,
    optional: Sequence[Run] = (),
    returns_ensembles: bool = False,
    quiet: bool = False,
) -> Outcome:
    """Finish every run that can be finished, in this process and its workers.

    Args:
        folder: Gets a subfolder for each run.
        optional: Runs whose networks train while other processes hold the locks on those of `runs`.
    """
    devices = machine.devices(runs[0].settings.device)
    machine.limit_threads()
    keys = [store.key_of(spec) for run in runs for spec in run.plan.networks.values()]
    board = TensorBoard(runs, folder)
    execution = _Execution(list(runs), store, folder, devices, returns_ensembles, quiet, board)
    with store.using(keys), logging_to(folder, runs, store, devices):
        try:
            execution.train_all(optional)
        finally:
            board.close(store)
        for run in runs:
            log.debug(
                execution.outcome.failures.get(run.name, "Finished."), extra={"run": run.name}
            )
    return execution.outcome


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

            try:
                outcome.summary = report.build(folder, scored)
            except Exception as error:  # the caller still gets the ensembles
                outcome.report_failure = f"Writing the report failed: {explain(error)}"
    return outcome


@dataclass
class _Execution:
    unfinished: list[Run]
    store: MemoryStore
    folder: Path | None
    devices: list[torch.device]
    returns_ensembles: bool
    quiet: bool
    board: TensorBoard
    ready: dict[PlannedPart, Task] = field(default_factory=dict)  # the task that each trains on
    failed: dict[str, str] = field(default_factory=dict)  # why a network did, by its key
    outcome: Outcome = field(default_factory=lambda: Outcome({}))
    threads: int = field(default_factory=torch.get_num_threads)

    def train_all(self, optional: Sequence[Run]) -> None:
        """First the networks on the users' own inputs, and then those on each derived task."""
        parts = [part for run in self.unfinished for part in run.parts]
        self.ready = {part: part.task for part in parts if part.task is part.task.whole}
        others = [x for run in optional for x in run.parts if not x.planner.origin]
        self._train(*({part: part.task.whole for part in each} for each in (parts, others)))
        derived = defaultdict(list)
        for part in (x for run in self.unfinished for x in run.parts if x not in self.ready):
            derived[part.task, part.plan.members[0].lineage[0].key].append(part)
        for (task, _), group in derived.items():
            try:
                task = task.prepared([part.plan for part in group], self.store, self.devices[0])
            except Exception as error:
                self.failed |= {part.plan.members[0].key: explain(error) for part in group}
                self._finish_ready(set(), {})
            else:
                self.ready |= dict.fromkeys(group, task)
                self._train(dict.fromkeys(group, task), {})

    def _train(self, tasks: dict[PlannedPart, Task], optional: dict[PlannedPart, Task]) -> None:
        def jobs(tasks: dict[PlannedPart, Task]) -> Iterator[Job]:
            for part, task in tasks.items():
                method = part.settings.method.name.rpartition(":")[2]
                prefix = f"{part.settings.task.name} {method} "
                yield from jobs_of(part.plan, task.problem, self.store, prefix)

        settings = next(iter(tasks)).settings
        failed = train(
            list(jobs(tasks)),
            self.store,
            self.devices,
            optional=list(jobs(optional)),
            workers=settings.workers,
            compiled=settings.train.compile,
            graphs=settings.train.cuda_graph,
            quiet=self.quiet,
            on_change=self._finish_ready,
            on_history=self.board.add_history,
        )
        self._finish_ready(set(), failed)

    def _finish_ready(self, pending: set[str], failed: dict[str, str]) -> None:
        """Finish each run that waits for none of the `pending` networks, nor for a derived task."""
        self.failed |= failed
        keys = {run: [x.key for x in run.plan.networks.values()] for run in self.unfinished}
        waiting = [run for run in keys if not pending.isdisjoint(keys[run])]
        shifted = {run.task for run in waiting if run.shifts}  # its runs are scored together
        trained, models = {}, dict[str, Any]()
        for run in keys:
            faults = [self.failed[key] for key in keys[run] if key in self.failed]
            is_ready = faults or all(part in self.ready for part in run.parts)
            if run in waiting or not is_ready or (run.shifts and run.task in shifted):
                continue
            self.unfinished.remove(run)
            if faults:
                self.outcome.failures[run.name] = faults[0]
            if (self.returns_ensembles or not faults) and (parts := self._trained(run, models)):
                trained[run] = parts
        with restoring_process_state():  # a trainer may have changed the threads
            torch.set_num_threads(self.threads)
            self._finish(trained, models)

    def _trained(self, run: Run, models: dict[str, Any]) -> list[TrainedPart]:
        """The run's parts, without any member that has failed."""
        parts, place = [], (self.store, self.devices[0], models)
        for part in filter(self.ready.get, run.parts):
            if members := list(filter(self.store.record, part.plan.members)):
                plan = replace(part.plan, members=members)
                parts.append(TrainedPart(self.ready[part], plan, part.size, *place))
        return parts

    def _finish(self, trained: dict[Run, list[TrainedPart]], models: dict[str, Any]) -> None:
        failures = self.outcome.failures
        shift, unscored = shift_rows(
            {run: x for run, x in trained.items() if run.name not in failures}
        )
        failures |= unscored
        for run in trained:
            finish = partial(self._finish_one, run, trained[run], shift.get(run, []))
            done = run.name not in failures and finish(self.folder)
            if not done and self.returns_ensembles:
                finish(None)  # the caller still gets what was trained, if that can be calibrated
            models.clear()  # a long sweep would pile them up

    def _finish_one(
        self, run: Run, parts: list[TrainedPart], shift: list[dict[str, Any]], folder: Path | None
    ) -> bool:
        """Whether it succeeded. Any error fails this run alone."""
        try:
            with output_dir.preserving(folder / run.name) if folder else nullcontext():
                finished = finish_run(run, parts, shift, folder)
                if folder:
                    describe_run(folder, run, self.devices)
        except Exception as error:
            step = "Writing" if folder and isinstance(error, OSError) else "Scoring"
            self.outcome.failures.setdefault(run.name, f"{step} it failed: {explain(error)}")
            log.debug("The traceback:", exc_info=error, extra={"run": run.name})
            return False
        self.outcome.ensembles += [finished] if self.returns_ensembles else []
        return True
