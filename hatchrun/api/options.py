"""The arguments of `fit` and `hatch`, and the settings that they stand for."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from hatchrun.data.splitting.folds import Validation
from hatchrun.experiment.runs import Run
from hatchrun.methods.base import Loss
from hatchrun.settings import IMAGE_SETTINGS, Settings, flatten, preset, validate
from hatchrun.utils.errors import HatchrunError

FIT_EPOCHS, HATCH_EPOCHS = 10, 3  # of each member, by default
# The settings that have an argument, each with that argument's name.
ARGUMENT_NAMES = {"train.member_epochs": "epochs"} | {
    key: key.rpartition(".")[2]
    for key in (
        *("train.lr", "train.batch_size", "train.precision", "task.layers", "method.noise"),
        *("method.share", "seed", "validation", "workers", "device", "store_dir", "output_dir"),
    )
}
_LENGTHS = {"train.epochs", "train.member_epochs", "budget", "task.epochs", "task.budget"}
# Defaults that a recipe or another setting may replace, each with the setting that always acts.
_REPLACEABLE = {"task.lr": "lr", "task.batch_size": "batch_size"}
_REPLACEABLE |= dict.fromkeys(("task.epochs", "task.budget", "budget"), "epochs")
_FOR_THE_REPORT = "report.coverage", "report.images", "report.tsne", "report.tensorboard"


class Options(TypedDict, total=False):
    """The keyword arguments of `hatch`. `fit` says what each means."""

    validation_data: Any
    test_data: Any
    groups: Any
    loss: Loss | None
    recipe: str
    lr: float | None
    batch_size: int | None
    layers: list[str] | None
    noise: float | None
    share: str
    seed: int
    device: str | torch.device
    precision: str
    workers: int | None
    store_dir: str | os.PathLike[str] | None
    output_dir: str | os.PathLike[str] | None
    data_key: str | None
    settings: Mapping[str, Any] | None
    progress: bool


class FitOptions(Options, total=False):
    validation: Validation


@dataclass(frozen=True)
class Request:
    """One call of `fit` or `hatch`."""

    model: Any
    train_data: Any
    method: str
    ensemble_size: int
    epochs: float | None
    options: Options
    trained: bool  # it is a call of `hatch`

    def __post_init__(self) -> None:
        name, known = ("hatch", Options) if self.trained else ("fit", FitOptions)
        for key in self.options.keys() - known.__optional_keys__:
            raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
        if isinstance(self.model, str) != isinstance(self.train_data, str | os.PathLike):
            raise HatchrunError(
                "Give a model's name with a folder, or a module with tensors or a Dataset."
            )
        if not isinstance(self.method, str):
            raise HatchrunError('method must be a name, such as "hatch_b" or "mine.py:MyMethod".')

    @property
    def on_folder(self) -> bool:
        return isinstance(self.model, str) and not self.trained

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the caller has given, by dotted key."""
        arguments = {"epochs": self.epochs, **self.options}
        values = {key: arguments.get(name) for key, name in ARGUMENT_NAMES.items()}
        values = {key: x for key, x in values.items() if x is not None}
        for key, value in flatten(dict(self.options.get("settings") or {})):
            if values.setdefault(key, value) != value:
                raise HatchrunError(
                    f"{key} is given twice, as {values[key]} and {value}. Give one."
                )
        as_text = os.PathLike | torch.device
        return {key: str(x) if isinstance(x, as_text) else x for key, x in values.items()}

    def settings(self, temporary: Path) -> Settings:
        """Without a `store_dir`, any cache goes into the folder `temporary`."""
        given = self.given
        recipe, choices = preset("recipe", self.options.get("recipe", "fast"))
        named = given.pop("widening") if isinstance(given.get("widening"), str) else None
        widening = preset("widening", named or choices.get("widening", "paper"))[0]
        values: dict[str, Any] = {"recipe": recipe, "widening": widening}
        values |= {"method": {"name": self.method}, "ensemble_size": self.ensemble_size}
        values["data_dir"] = str(Path(given.get("store_dir") or temporary, "data"))
        if self.on_folder:
            folder = {"model": self.model, "path": os.fspath(self.train_data)}
            values["task"] = preset("task", "folder")[0] | folder
        elif _LENGTHS.isdisjoint(given):
            values["train"] = {"member_epochs": HATCH_EPOCHS if self.trained else FIT_EPOCHS}
        for key, value in given.items():
            *groups, name = key.split(".")
            group = values
            for each in groups:
                group = group.setdefault(each, {})
            group[name] = value
        settings = validate(Settings, values)
        self._refuse_unread(settings)
        if self.on_folder:
            return settings
        remedy = "That is for a model's name with a folder. Do it to your module or data yourself."
        settings.task.refuse(IMAGE_SETTINGS, "Training a module", remedy)
        name = getattr(self.model, "__name__", type(self.model).__name__)
        return copy.replace(settings, task=copy.replace(settings.task, model=name))

    def _refuse_unread(self, settings: Settings) -> None:
        """Refuse a setting that has nothing to act on in this call."""
        usual = dict(flatten(Settings().model_dump()))
        changed = {k for k, x in flatten(settings.model_dump()) if x and x != usual.get(k)}
        if not settings.output_dir and (keys := changed.intersection(_FOR_THE_REPORT)):
            raise HatchrunError(f"{min(keys)} changes what is written, so it needs output_dir.")
        if "shift_source" in changed and not settings.shift:
            raise HatchrunError("shift_source is read only if shift is True.")
        if "report.images" in changed and not self.on_folder:
            raise HatchrunError("report.images shows image files, so it needs a folder.")
        is_count = isinstance(settings.validation, int)
        if is_count and self.options.get("validation_data") is not None:
            raise HatchrunError(
                "validation says how many samples of train_data to hold out, and none are if there "
                "is validation_data. Give one of them."
            )

    def check_settings_act(self, run: Run, plan: Callable[[Settings], list[Run]]) -> None:
        """Refuse a setting that something else replaces: another value plans the same networks."""
        for key in sorted(self.given.keys() & _REPLACEABLE.keys()):
            if not (value := dict(flatten(run.settings.model_dump()))[key]):
                continue
            group, _, name = key.rpartition(".")
            owner = run.settings.task if group else run.settings
            other: Any = owner.model_copy(update={name: 2 * value})
            other = run.settings.model_copy(update={"task": other}) if group else other
            if not run.parts[1:] and [_lengths_and_rates(x) for x in plan(other)] == [
                _lengths_and_rates(run)
            ]:
                raise HatchrunError(
                    f"{key} would change nothing, since the recipe or another setting takes its "
                    f"place. Use the argument {_REPLACEABLE[key]}."
                )


def _lengths_and_rates(run: Run) -> list[object]:
    return [network.training for network in run.plan.networks.values()]
