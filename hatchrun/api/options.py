"""From the arguments of `fit` and `hatch` to a task and settings, and through the pipeline."""

import copy
import os
import threading
from contextvars import copy_context
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from hatchrun import methods
from hatchrun.experiment import pipeline
from hatchrun.experiment.output import output_dir
from hatchrun.experiment.runs import plan_runs
from hatchrun.inference.ensembles import Ensemble
from hatchrun.methods.spec import NO_OPTIMIZER, PROBE
from hatchrun.settings import Settings, preset, validate
from hatchrun.tasks.images.image_task import image_task
from hatchrun.tasks.images.model_choice import with_model
from hatchrun.tasks.task import Task
from hatchrun.tasks.tensors.tensor_task import tensor_task
from hatchrun.train.parallel.device_worker import restoring_process_state
from hatchrun.train.store import MemoryStore, Store
from hatchrun.utils.errors import ARGUMENTS, HatchrunError, TrainingError

DEFAULT_EPOCHS = 10
DATA = ("train_data", "validation_data", "test_data")
# The settings that have an argument of their own, which is named like their last part.
SETTINGS = ["train.epochs", "train.lr", "train.batch_size", "train.precision", "task.layers"]
SETTINGS += ["method.noise", "method.share", "ensemble_size", "seed", "validation", "workers"]
# Training seeds the process's random generators, so calls from several threads take turns.
TRAINING_LOCK = threading.RLock()


def train_ensemble(arguments: dict[str, Any], trained: bool) -> Ensemble:
    with TRAINING_LOCK, TemporaryDirectory() as temporary, restoring_process_state():
        # In a context of its own, so that only this call's messages name arguments.
        return copy_context().run(_train, arguments, trained, Path(temporary))


@torch.inference_mode(False)
def _train(arguments: dict[str, Any], trained: bool, temporary: Path) -> Ensemble:
    ARGUMENTS.set(tuple(SETTINGS))
    folders = {key: arguments[key] for key in ("store_dir", "output_dir") if arguments[key]}
    folders = {key: Path(folder).expanduser() for key, folder in folders.items()}
    for key, folder in folders.items():
        output_dir.check_writable(key, folder)
    store = Store(folders["store_dir"]) if "store_dir" in folders else MemoryStore()
    settings = _settings(arguments, folders.get("store_dir", temporary) / "data")
    task = _task(arguments, settings, trained, stored="store_dir" in folders)
    settings = _with_safe_precision(settings, task)
    if arguments["epochs"] is not None or not task.splits:
        settings = _with_member_epochs(settings, task)
    runs, failures = plan_runs([settings], image_task if settings.method.models else lambda _: task)
    if failures:
        raise HatchrunError(failures[0])
    execute = partial(pipeline.execute, keep=True, quiet=not arguments["progress"])
    outcome = pipeline.run_all(runs, store, folders.get("output_dir"), execute)
    for failure in outcome.failures.values():
        kept = (
            " This error's `ensemble` has the members that did finish." if outcome.partial else ""
        )
        raise TrainingError(failure + kept, outcome.partial)
    return outcome.ensembles[0]


def _settings(arguments: dict[str, Any], data_dir: Path) -> Settings:
    model, data = arguments["model"], arguments["train_data"]
    if isinstance(model, str) != isinstance(data, str | os.PathLike):
        raise HatchrunError(
            "Give a model's name with a folder, or a module with tensors or a Dataset."
        )
    if not isinstance(arguments["method"], str):
        raise HatchrunError('method must be a name, such as "hatch_b" or "mine.py:MyMethod".')
    recipe, choices = preset("recipe", arguments["recipe"])
    values: dict[str, Any] = {"recipe": recipe, "method": {"name": arguments["method"]}}
    values["widening"] = preset("widening", choices.get("widening", "paper"))[0]
    values["task"] = {"name": "custom", "model": getattr(model, "__name__", type(model).__name__)}
    if isinstance(model, str):
        values["task"] = preset("task", "folder")[0] | {"model": model, "path": os.fspath(data)}
    flat = {key: arguments[key.rpartition(".")[2]] for key in SETTINGS}
    flat |= {"device": str(arguments["device"]), "data_dir": str(data_dir)}
    for key, value in (flat | dict(arguments["settings"] or {})).items():
        *groups, name = key.split(".")
        group = values
        for part in groups:
            group = group.setdefault(part, {})
        group[name] = value
    return validate(Settings, values)


def _task(arguments: dict[str, Any], settings: Settings, trained: bool, stored: bool) -> Task:
    model, loss, key = arguments["model"], arguments["loss"], arguments["data_key"]
    data = {
        name: arguments[name] for name in DATA if name == DATA[0] or arguments[name] is not None
    }
    if trained or not isinstance(model, str):
        if settings.method.models:
            raise HatchrunError(
                "method.models takes models' names and a folder. For modules, fit each and pool "
                "their members with Ensemble.from_members."
            )
        return tensor_task(settings, model, data, loss, trained, key, stored, arguments["groups"])
    if len(data) > 1 or loss:
        raise HatchrunError(
            "A folder takes no validation_data, test_data or loss. Give it train/, val/ and test/."
        )
    if arguments["groups"] is not None:
        raise HatchrunError(
            "A folder takes no groups. Put each group's images in a subfolder of their class, or "
            "set group_pattern."
        )
    first = (settings.method.models or [settings.task.model])[0]
    return image_task(copy.replace(settings, task=with_model(settings.task, first)))


def _with_safe_precision(settings: Settings, task: Task) -> Settings:
    """In bfloat16, a model's own sigmoid would round every probability above 0.998 to 1."""
    function = getattr(task.manifest.get("adapter"), "function", None)
    if function != "logit" or settings.train.precision != "auto":
        return settings
    train = copy.replace(settings.train, precision="fp32")
    return copy.replace(settings, train=train)


def _with_member_epochs(settings: Settings, task: Task) -> Settings:
    """`train.epochs` is the unit of cost. Scale it so that each member trains for that long."""

    def with_unit(epochs: float) -> Settings:
        train = copy.replace(settings.train, epochs=epochs)
        return copy.replace(settings, train=train)

    asked = settings.train.epochs or DEFAULT_EPOCHS
    lineage = methods.plan(methods.Planner(with_unit(asked), task.info)).members[-1].lineage
    trainings = [spec.training for spec in lineage if spec.training]
    if trainings and trainings[-1].optimizer == NO_OPTIMIZER:  # its members are not trained
        trainings = [x for x in trainings if x.optimizer not in (NO_OPTIMIZER, PROBE.optimizer)][:1]
    return with_unit(asked * asked / trainings[-1].epochs if trainings else asked)
