"""A run before any training: its data, its plan, and what tells it from other runs."""

import copy
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from hatchrun import methods
from hatchrun.data import Images, Shift
from hatchrun.inference.parts import in_turn
from hatchrun.methods.planner import Planner
from hatchrun.models.zoo import catalog
from hatchrun.settings import (
    MethodSettings,
    Settings,
    flatten,
    is_user_method,
    preset,
    presets,
    validate,
)
from hatchrun.tasks.task import Task
from hatchrun.utils.files import digest

# These change no result, or only through `train.epochs`.
_NO_RESULT = "task.name", "recipe.name", "train.compile", "train.cuda_graph", "train.member_epochs"


@dataclass(frozen=True, eq=False)
class PlannedPart:
    """The members of one architecture."""

    settings: Settings
    task: Task  # which may be derived from the run's
    planner: Planner
    plan: methods.Plan

    @property
    def size(self) -> int:
        return self.settings.ensemble_size if self.plan.samples else len(self.plan.members)


@dataclass(frozen=True, eq=False)
class Run:
    """One ensemble. It has a part for each of `method.models`, and otherwise one part."""

    settings: Settings
    parts: tuple[PlannedPart, ...]
    shifts: list[Shift]
    ood: Images | None

    @property
    def task(self) -> Task:
        """The first part gives the data, the single network and the unit of cost."""
        return self.parts[0].task.whole

    @property
    def planner(self) -> Planner:
        return self.parts[0].planner

    @cached_property
    def plan(self) -> methods.Plan:
        """Of all the parts, whose members take turns."""
        members = in_turn(part.plan.members for part in self.parts)
        return replace(self.parts[0].plan, members=members)

    @property
    def method_name(self) -> str:
        """For a user's own method, its class's."""
        return self.settings.method.name.rpartition(":")[2]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def shortened(self) -> bool:
        """Whether it has fewer images or epochs than usual. `budget` counts only for a folder."""
        task, usual = self.settings.task, Planner(self._usual_settings, self.planner.info)
        if not task.path:
            return bool(task.subset) or self.planner.unit < (self._usual_settings.task.epochs or 0)
        budget = self.settings.budget if self._matters("budget") else None
        fraction = (budget or self.planner.default_budget) / self.planner.default_budget
        return bool(task.subset) or self.planner.unit * fraction < usual.unit

    @cached_property
    def changed(self) -> dict[str, Any]:
        """The settings that matter to this run and are not the built-in ones."""
        usual = Planner(self._usual_settings, self.planner.info, length=self.planner.length)
        defaults = _effective(self._usual_settings, usual)
        defaults["method.keep"] = self.planner.default_keep  # it can follow from other settings
        return {
            key: value
            for key, value in _effective(self.settings, self.planner).items()
            if self._matters(key) and value != defaults[key]
        }

    @property
    def defaults(self) -> dict[str, Any]:
        """The other settings that matter to it, where they have a value."""
        values = _effective(self.settings, self.planner).items()
        return {
            k: x for k, x in values if self._matters(k) and k not in self.changed and x is not None
        }

    @cached_property
    def identity(self) -> dict[str, Any]:
        """With the task, method, recipe, size and seed, all that its scores depend on."""
        task, chosen = self.task, self.settings.task
        values = _effective(self.settings, self.planner)
        brought = [f"method.{key}" for key in methods.find(self.settings.method.name).settings]
        always = ["train.epochs", "widening", "budget", *brought]
        always += [f"method.{key}" for key in ("stop", "seednet", "samples")]
        if self.planner.method_keep is None:  # a chain's `keep` follows from its length
            always.append("method.keep")
        identity = {key: values[key] for key in always if self._matters(key)} | self.changed
        splits = (task.problem.train, task.tuning, task.conformal, task.test)
        pictures = task.splits and task.splits.pictures  # so that models of any input size compare
        identity["data"] = pictures or digest([split.digest for split in splits])
        if task.info.folds:
            identity["validation"] = "folds"
        if chosen.model == "auto":
            identity["model"] = task.model_name
        if share := self.parts[0].task.manifest.share:
            identity["share"] = share
        # A user's model can change while its name stays the same.
        names = [part.settings.task.model for part in self.parts]
        if chosen.checkpoint or any(map(catalog.is_custom, names)) or not task.splits:
            keys = [part.task.whole.problem.key for part in self.parts]
            identity["model_digest"] = digest(keys) if keys[1:] else keys[0]
        if is_user_method(name := self.settings.method.name):
            identity["method_digest"] = methods.user_method.source_digest(name)
        return identity

    @cached_property
    def name(self) -> str:
        """Its folder's name. Two runs have one name only if they would write the same results."""
        s = self.settings
        extras = [[shift.digest for shift in self.shifts], self.ood and self.ood.digest]
        keys = [member.key for member in self.plan.members]
        report = s.report.model_dump(exclude={"tensorboard"})
        signature = digest([s.recipe.name, self.identity, keys, extras, report])
        title = f"{s.task.name[:40]}-{self.method_name}-m{self.size}-seed{s.seed}"
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', title)}-{signature[:6]}"

    @property
    def _usual_settings(self) -> Settings:
        found = _presets(*(getattr(self.settings, g).name for g in ("task", "recipe", "widening")))
        method = MethodSettings(name=self.settings.method.name)
        return methods.with_defaults(copy.replace(found, method=method))

    def _matters(self, key: str) -> bool:
        group = key.partition(".")[0]
        if group in ("task", "recipe", "train", "validation"):
            return key not in _NO_RESULT
        return any({key, group} & part.planner.used for part in self.parts)


def _effective(settings: Settings, planner: Planner) -> dict[str, Any]:
    """Flat settings, with those that default to another's value filled in."""
    values = dict(flatten(settings.model_dump()))
    values["widening"] = values.pop("widening.name")
    values["train.epochs"] = planner.unit
    values["budget"] = settings.budget or planner.default_budget
    values["method.noise"], values["method.keep"] = planner.noise, planner.keep
    return values


@cache
def _presets(task: str, recipe: str, widening: str) -> Settings:
    """The built-in files of these names, whatever the user's own files of those names say."""
    names = {"task": task, "recipe": recipe, "widening": widening}
    values = {g: _preset(g, name)[0] for g, name in names.items()}
    values["widening"]["name"] = _preset("recipe", recipe)[1].get("widening", "paper")
    return validate(Settings, values)


def _preset(group: str, name: str) -> tuple[dict[str, Any], dict[str, str]]:
    return preset(group, name) if name in presets(group) else ({}, {})
