"""The arguments of `fit` and `hatch`, and the settings that they stand for."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from hatchrun.methods.base import Loss
from hatchrun.settings import IMAGE_SETTINGS, Settings, preset, validate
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
    validation: int | None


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
        values |= self.options.get("settings") or {}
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
        if self.on_folder:
            return settings
        remedy = "That is for a model's name with a folder. Do it to your module or data yourself."
        settings.task.refuse(IMAGE_SETTINGS, "Training a module", remedy)
        name = getattr(self.model, "__name__", type(self.model).__name__)
        return copy.replace(settings, task=copy.replace(settings.task, model=name))
