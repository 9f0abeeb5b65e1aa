"""Taking a call of `fit` or `hatch` through the pipeline."""

import threading
from contextvars import copy_context
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from hatchrun.api.ensembles import Ensemble
from hatchrun.api.options import ARGUMENT_NAMES, Request
from hatchrun.experiment import pipeline
from hatchrun.experiment.planning import plan_runs
from hatchrun.settings import Settings
from hatchrun.tasks.task import Task
from hatchrun.tasks.tensors.tensor_task import tensor_task
from hatchrun.train.parallel.device_worker import restoring_process_state
from hatchrun.train.store import MemoryStore, Store
from hatchrun.utils.errors import ARGUMENTS, HatchrunError, TrainingError
from hatchrun.utils.files import check_writable

# Training seeds the process's random generators, so calls from several threads take turns.
TRAINING_LOCK = threading.RLock()


def train(request: Request) -> Ensemble:
    folder = TemporaryDirectory(ignore_cleanup_errors=True)  # such an error would lose the ensemble
    with folder as temporary, TRAINING_LOCK, restoring_process_state():
        # In a separate context, so that only this call's messages name arguments.
        return copy_context().run(_train, request, Path(temporary))


@torch.inference_mode(False)
def _train(request: Request, temporary: Path) -> Ensemble:
    ARGUMENTS.set(ARGUMENT_NAMES)
    settings, stored = request.settings(temporary), bool(request.given.get("store_dir"))
    store = Store(Path(settings.store_dir)) if stored else MemoryStore()
    for key in filter(request.given.get, ("store_dir", "output_dir")):
        check_writable(key, Path(getattr(settings, key)))
    task = _tensor_task(request, settings, stored)
    runs, failures = plan_runs([settings], (lambda *_: task) if task else None)
    if failures:
        raise HatchrunError(failures[0])
    request.check_settings_act(runs[0], lambda x: plan_runs([x], lambda *_: runs[0].task)[0])
    quiet = not request.options.get("progress", True)
    execute = partial(pipeline.execute, returns_ensembles=True, quiet=quiet)
    folder = Path(settings.output_dir) if settings.output_dir else None
    outcome = pipeline.run_all(runs, store, folder, execute)
    ensemble = Ensemble.of(*outcome.ensembles[0]) if outcome.ensembles else None
    if failure := outcome.failures.get(runs[0].name, outcome.report_failure):
        if ensemble:
            whole = all(map(store.record, runs[0].plan.members))
            members = "all the members" if whole else "the members that did finish"
            failure += f" This error's `ensemble` has {members}."
        raise TrainingError(failure, ensemble)
    assert ensemble
    return ensemble


def _tensor_task(request: Request, settings: Settings, stored: bool) -> Task | None:
    """None for a folder, whose task comes from the settings alone, as on the command line."""
    options, data = request.options, {"train_data": request.train_data}
    data |= {k: x for k in ("validation_data", "test_data") if (x := options.get(k)) is not None}
    loss, groups, key = options.get("loss"), options.get("groups"), options.get("data_key")
    if not request.on_folder:
        if settings.method.models:
            raise HatchrunError(
                "method.models takes models' names and a folder. For modules, fit each and pool "
                "their members with Ensemble.from_members."
            )
        return tensor_task(
            settings, request.model, data, loss, request.trained, key, stored, groups
        )
    for name in ("validation_data", "test_data", "groups", "data_key", "loss"):
        if options.get(name) is not None:
            raise HatchrunError(
                f"A folder takes no {name}. Its subfolders or its sheet give the splits, such as "
                "val/ and test/, and the groups, unless you set task.group_pattern."
            )
    return None
