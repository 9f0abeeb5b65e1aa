"""A sweep's runs as the jobs of a Hydra launcher plugin: Slurm through submitit, or joblib."""

import copy
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from hatchrun.cli import logs
from hatchrun.data.splitting.shots import Neighbours
from hatchrun.experiment import pipeline
from hatchrun.experiment.planning import plan_runs, task_key
from hatchrun.experiment.runs import Run
from hatchrun.settings import Settings
from hatchrun.train.failure import explain
from hatchrun.train.store import Store
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import remove

REQUEUES = 1000  # the plugin's own default, 0, gives a job up at its first time limit
# A launcher hands nothing back once any job has died, so each run's folder has this file until its
# job has succeeded. It is empty unless the job could say why it failed.
FAILURE_FILE = "failure.txt"


@dataclass(frozen=True)
class _Job:
    """Is pickled and sent to each job, and finishes the run that the job's config points to."""

    sweep: list[Settings]
    names: list[str]
    folder: Path
    neighbours: dict[str, Neighbours]  # so that a job whose rounding differs splits alike
    prefers_folds: bool  # likewise, since it depends on the whole sweep

    def __call__(self, config: DictConfig) -> None:
        logs.to_terminal()
        machine.retain_freed_memory()
        settings, name = self.sweep[config.job], self.names[config.job]
        try:
            alike = [other for other in self.sweep if task_key(other) == task_key(settings)]
            runs, failures = plan_runs(
                [settings, *alike], neighbours=self.neighbours, prefers_folds=self.prefers_folds
            )
            if not runs or runs[0].name != name:
                raise HatchrunError(failures[0] if failures else "Its data or model has changed.")
            store = Store(Path(settings.store_dir))
            outcome = pipeline.execute(runs[:1], store, self.folder, optional=runs[1:])
            failure = outcome.failures.get(name)
        except Exception as error:
            failure = explain(error)
        if failure:
            (self.folder / name / FAILURE_FILE).write_text(failure, encoding="utf-8")
        else:
            remove(self.folder / name / FAILURE_FILE)


def launch(launcher: DictConfig, runs: Sequence[Run], _: object, folder: Any) -> pipeline.Outcome:
    """In place of `pipeline.execute`: submit a job for each run, and wait for them all."""
    sweep = [run.settings for run in runs]
    if "n_jobs" in launcher and not sweep[0].workers:  # joblib's jobs share this machine's cores
        jobs = min(len(runs), launcher.n_jobs if launcher.n_jobs > 0 else machine.cores())
        sweep = [copy.replace(s, workers=max(1, machine.cores() // jobs)) for s in sweep]
    if launcher._target_.endswith("SlurmLauncher") and not shutil.which("sbatch"):
        raise HatchrunError("hydra/launcher=submitit_slurm needs Slurm, and sbatch is not here.")
    for run in runs:
        (folder / run.name).mkdir(exist_ok=True)
        (folder / run.name / FAILURE_FILE).write_bytes(b"")
    splits = [run.task.splits for run in runs if run.task.splits]
    neighbours = {key: found for each in splits for key, found in each.neighbours.items()}
    has_folds = any(run.task.info.folds for run in runs if run.settings.validation is None)
    job = _Job(sweep, [run.name for run in runs], folder.resolve(), neighbours, has_folds)
    print(f"Launching {len(runs)} jobs. Each run's run.log under {folder} follows it.", flush=True)
    with hydra.initialize_config_module("hatchrun.conf", version_base="1.3"):
        config = hydra.compose("launch", ["hydra/hydra_logging=disabled"], return_hydra_config=True)
        with open_dict(config.hydra):
            config.hydra.sweep.dir = str(folder.resolve() / ".jobs")
            config.hydra.launcher = OmegaConf.to_container(launcher)
            if config.hydra.launcher.get("max_num_timeout") == 0:
                config.hydra.launcher.max_num_timeout = REQUEUES
        HydraConfig.instance().set_config(config)
        no_callbacks: Any = Callback()  # the base class does nothing
        context = HydraContext(GlobalHydra.instance().config_loader(), no_callbacks)
        plugin = Plugins.instance().instantiate_launcher(context, job, config)
        trouble = "Its job ended early."
        try:
            plugin.launch([[f"job={index}"] for index in range(len(runs))], 0)
        except Exception as error:  # each plugin has its own kinds
            trouble = f"{trouble} {error}"
            _wait_for_slurm(folder / ".jobs" / ".submitit")
    logging.getLogger("hatchrun").disabled = False  # by Hydra, as it set up its own logging
    failures = {}
    for run in runs:
        with suppress(FileNotFoundError):
            said = (folder / run.name / FAILURE_FILE).read_text(encoding="utf-8")
            failures[run.name] = said or trouble
    return pipeline.Outcome(failures)


def _wait_for_slurm(jobs: Path) -> None:
    """The plugin stops waiting at the first job that dies, while the others still run."""
    for submitted in jobs.glob("*/*_submitted.pkl") if shutil.which("sbatch") else []:
        import submitit

        with suppress(submitit.core.utils.FailedJobError, OSError):
            submitit.SlurmJob(jobs / "%j", submitted.parent.name).wait()
