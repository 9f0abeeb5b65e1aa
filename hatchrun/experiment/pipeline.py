"""From planned runs to ensembles: train what is missing, calibrate, evaluate and write."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from hatchrun import runfolder
from hatchrun.experiment.evaluate import Evaluator
from hatchrun.experiment.finish import finish_run
from hatchrun.experiment.mixed import finish_mixed
from hatchrun.experiment.output import output_dir
from hatchrun.experiment.output.run_log import logging_to
from hatchrun.experiment.output.tensorboard import TensorBoard
from hatchrun.experiment.runs import Run
from hatchrun.experiment.shift_scores import shift_rows
from hatchrun.inference.ensembles import Ensemble
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk.sharing import with_filled_cache
from hatchrun.train.initial import load_network
from hatchrun.train.job import Job
from hatchrun.train.parallel.device_worker import restoring_process_state
from hatchrun.train.parallel.scheduler import train
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import MemoryStore
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError, is_out_of_memory

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    failures: dict[str, str]  # why each failed run did, by name
    ensembles: list[Ensemble] = field(default_factory=list)  # only if they were asked for
    # Of a run that failed, if they were asked for: the members that did finish.
    partial: Ensemble | None = None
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
    devices = machine.devices(runs[0].settings.device)
    machine.limit_threads()
    keys = [network.key for run in runs for network in run.plan.networks.values()]
    parts, board = _parts(runs), TensorBoard(runs, folder)
    execution = _Execution(parts.copy(), store, folder, devices, keep, quiet, board)
    execution.mixed = {part: None for run in runs for part in run.parts}
    with store.using(keys), logging_to(folder, runs, store, devices):
        try:
            execution.train({run: run.task for run in parts}, _parts(optional))
            # The SeedNets that trunks come from now exist.
            for top, group in execution.top_tasks():
                execution.train(dict.fromkeys(group, top))
            execution.finish_mixed([run for run in runs if run.parts])
        finally:
            board.close(store)
        for run in runs:
            log.debug(
                execution.outcome.failures.get(run.name, "Finished."), extra={"run": run.name}
            )
    return execution.outcome


def _parts(runs: Sequence[Run]) -> list[Run]:
    return [part for run in runs for part in run.architectures]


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


@dataclass
class _Execution:
    unfinished: list[Run]
    store: MemoryStore
    folder: Path | None
    devices: list[torch.device]
    keep: bool
    quiet: bool
    board: TensorBoard
    # The parts of runs with `method.models`, each with its evaluator once it has been trained.
    mixed: dict[Run, Evaluator | None] = field(default_factory=dict)
    outcome: Outcome = field(default_factory=lambda: Outcome({}))
    threads: int = field(default_factory=torch.get_num_threads)

    def train(self, tasks: dict[Run, Task], optional: Sequence[Run] = ()) -> None:
        """Train the runs' networks on these tasks, and write each run once it has them all."""

        def jobs(tasks: dict[Run, Task]) -> Iterator[Job]:
            for run, task in tasks.items():
                prefix = f"{run.settings.task.name} {run.method_name} "
                yield from jobs_of(run.plan, task.problem, self.store, prefix)

        def finish_ready(pending: set[str], failed: dict[str, str]) -> None:
            for task in dict.fromkeys(tasks.values()):
                runs = [run for run in self.unfinished if tasks.get(run) is task]
                waiting = {r for r in runs if pending & {x.key for x in r.plan.networks.values()}}
                if any(run.shifts for run in waiting):  # they share each corrupted set
                    waiting.update(run for run in runs if run.shifts)
                with restoring_process_state():  # a trainer may have changed the threads
                    torch.set_num_threads(self.threads)
                    self._finish([run for run in runs if run not in waiting], task, failed)

        settings = next(iter(tasks)).settings
        failed = train(
            list(jobs(tasks)),
            self.store,
            self.devices,
            optional=list(jobs({run: run.task for run in optional if not run.planner.origin})),
            workers=settings.workers,
            compiled=settings.train.compile,
            graphs=settings.train.cuda_graph,
            quiet=self.quiet,
            on_change=finish_ready,
            on_history=self.board.add_history,
        )
        finish_ready(set(), failed)

    def top_tasks(self) -> Iterator[tuple[Task, list[Run]]]:
        """For each shared trunk, the task of the tops above it and their runs."""
        groups = defaultdict(list)
        for run in self.unfinished:
            root = run.plan.members[0].lineage[0]
            groups[run.sharing, None if root.share else root.key].append(run)
        for runs in groups.values():
            try:
                yield self._top_task(runs), runs
            except HatchrunError as error:
                self.outcome.failures |= {run.name: str(error) for run in runs}

    def _top_task(self, runs: list[Run]) -> Task:
        sharing, root = runs[0].sharing, runs[0].plan.members[0].lineage[0]
        assert sharing
        model = sharing.task.problem.template
        if not root.share:
            model = load_network(sharing.task.problem, root, self.store.weights(root))
        top = sharing.top_task(model, self.devices[0])
        specs = [spec for run in runs for spec in run.plan.networks.values() if spec.share]
        for spec in specs:
            # A SeedNet that was trained again on another machine has other weights.
            record = self.store.record(spec)
            if record and record.trunk and record.trunk["digest"] != top.problem.trunk:
                self.store.forget(spec)
        if all(map(self.store.record, specs)):
            return top
        # The cache is filled here, once and on all cores, and the workers only read it.
        return replace(top, problem=with_filled_cache(top.problem, self.devices[0]))

    def _finish(self, runs: list[Run], task: Task, failed: dict[str, str]) -> None:
        evaluator, trained = Evaluator(task, self.store, self.devices[0]), []
        for run in runs:
            faults = [failed[x.key] for x in run.plan.networks.values() if x.key in failed]
            if faults:
                self.outcome.failures[run.name] = faults[0]
                members = list(filter(self.store.record, run.plan.members))
                if self.keep and members and run not in self.mixed:
                    rest = replace(run, plan=replace(run.plan, members=members))
                    self.outcome.partial = finish_run(rest, evaluator, [], None, True)
            elif run.sharing and not task.trunk:  # its tops are still to come
                continue
            elif run in self.mixed:
                self.mixed[run] = evaluator
            else:
                trained.append(run)
            self.unfinished.remove(run)
        self._score({run: [evaluator] for run in trained})

    def finish_mixed(self, runs: list[Run]) -> None:
        failures, trained = self.outcome.failures, {}
        for run in runs:
            if faults := [failures.pop(part.name) for part in run.parts if part.name in failures]:
                failures[run.name] = faults[0]
            else:
                trained[run] = [each for part in run.parts if (each := self.mixed[part])]
        self._score(trained)

    def _score(self, trained: dict[Run, list[Evaluator]]) -> None:
        shift, failures = shift_rows(trained)
        for run in [run for run in trained if run.name not in failures]:
            evaluators, rest = trained[run], (shift[run], self.folder, self.keep)
            try:
                if run.parts:
                    ensemble = finish_mixed(run, evaluators, *rest)
                else:
                    ensemble = finish_run(run, evaluators[0], *rest)
                self.outcome.ensembles += [ensemble] if ensemble else []
            except (HatchrunError, MemoryError, RuntimeError) as error:
                if not (isinstance(error, HatchrunError) or is_out_of_memory(error)):
                    raise
                failures[run.name] = f"Scoring it failed: {error}"
            for evaluator in evaluators:
                evaluator.forget_models()
        self.outcome.failures |= failures
