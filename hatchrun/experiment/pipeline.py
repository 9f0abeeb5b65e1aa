"""Train what planned runs lack, evaluate them, and write their folders."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml

from hatchrun import runfolder
from hatchrun.experiment.evaluate import Evaluator
from hatchrun.experiment.overview import overview
from hatchrun.experiment.runs import Run
from hatchrun.inference import saving
from hatchrun.inference.calibration import Calibration
from hatchrun.models import describe
from hatchrun.runfolder.result import Result
from hatchrun.train.job import Job
from hatchrun.train.parallel.scheduler import train
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import Store
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import write_json

log = logging.getLogger(__name__)


def execute(
    runs: Sequence[Run], store: Store, output_dir: Path, spare: Sequence[Run] = ()
) -> dict[str, str]:
    """Finish every run that can be finished. Return why each of the others failed, by name.

    The networks of `spare` runs are trained while another process holds all those of `runs`.
    """
    settings = runs[0].settings
    devices = machine.devices(settings.device)
    with _logging_to(runs, store, output_dir, devices):
        failed = train(
            _jobs(runs, store),
            store,
            devices,
            optional=_jobs(spare, store),
            workers=settings.workers,
            compiled=settings.train.compile,
        )
        failures = {
            run.name: failed[network.key]
            for run in runs
            for network in reversed(run.plan.networks.values())
            if network.key in failed
        }
        trained = [run for run in runs if run.name not in failures]
        for task in {id(run.task): run.task for run in trained}.values():
            group = [run for run in trained if run.task is task]
            failures |= _finish(group, Evaluator(task, store, devices[0]), output_dir)
        for name, message in failures.items():
            log.debug(f"Failed: {message}", extra={"run": name})
    return failures


def _jobs(runs: Sequence[Run], store: Store) -> list[Job]:
    prefixes = {run: f"{run.settings.task.name} {run.settings.method.name} " for run in runs}
    return [
        job for run in runs for job in jobs_of(run.plan, run.task.problem, store, prefixes[run])
    ]


def _finish(runs: list[Run], evaluator: Evaluator, output_dir: Path) -> dict[str, str]:
    shift, failures = evaluator.shift_rows(runs)
    for run in [run for run in runs if run.name not in failures]:
        try:
            result = evaluator.result(run, shift[run])
            _save_ensemble(run, result, evaluator, output_dir / run.name / "ensemble")
            runfolder.write_run(output_dir / run.name, result)
            log.debug("Finished.", extra={"run": run.name})
        except HatchrunError as error:
            failures[run.name] = str(error)
    return failures


def _save_ensemble(run: Run, result: Result, evaluator: Evaluator, folder: Path) -> None:
    problem, geometry, plan = run.task.problem, run.task.geometry, run.plan
    classes = len(result.classes)
    manifest = saving.Manifest(
        method=result.method,
        architecture=describe.named(
            run.settings.task.model, classes, geometry.channels, geometry.size
        ),
        input_shape=list(problem.example.shape[1:]),
        output_shape=[classes],
        widths=[member.widths for member in plan.members],
        calibration=Calibration.fit(result.tuning, result.conformal).to_json(),
        classes=result.classes,
        geometry=geometry,
        scaling=run.task.scaling,
        sampled_head=problem.model_info.head if plan.samples else None,
    )
    manifest = manifest.marked(lambda: evaluator.model(plan.members[0])[0])
    members = (evaluator.store.weights(member) for member in plan.members)
    saving.write_ensemble(folder, manifest, members, evaluator.masks(run))


class _RunLogs(logging.Handler):
    """Appends each line to the log of every run that it concerns."""

    def __init__(self, runs: Sequence[Run], output_dir: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self.subjects = {
            output_dir / run.name / "run.log": {
                run.name,
                *(n.key for n in run.plan.networks.values()),
            }
            for run in runs
        }

    def emit(self, record: logging.LogRecord) -> None:
        subject = getattr(record, "run", None) or getattr(record, "network", None)
        for path, subjects in self.subjects.items():
            if subject is None or subject in subjects:
                with path.open("a", encoding="utf-8") as file:
                    print(self.format(record), file=file)


@contextmanager
def _logging_to(
    runs: Sequence[Run], store: Store, output_dir: Path, devices: list[torch.device]
) -> Iterator[None]:
    """Start each run's folder with its config, its environment and its log."""
    environment = machine.environment(devices)
    for run in runs:
        folder = output_dir / run.name
        write_json(folder / "environment.json", environment)
        config = yaml.safe_dump(run.settings.model_dump(), sort_keys=False, allow_unicode=True)
        (folder / "config.yaml").write_text(config, encoding="utf-8")
    handler, root = _RunLogs(runs, output_dir), logging.getLogger("hatchrun")
    root.addHandler(handler)
    try:
        for run in runs:
            log.debug(overview([run], store), extra={"run": run.name})
        yield
    finally:
        root.removeHandler(handler)
