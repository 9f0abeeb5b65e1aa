"""A run before any training: its data, its plan, and what tells it from other runs."""

import copy
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from hatchrun import methods
from hatchrun.data import Images, Shift, load_ood, shifted
from hatchrun.inference.mixed import in_turn
from hatchrun.methods.planner import Planner
from hatchrun.models import catalog
from hatchrun.models.inspection import head_of
from hatchrun.settings import (
    MethodSettings,
    Settings,
    flatten,
    is_user_method,
    preset,
    presets,
    validate,
)
from hatchrun.tasks.images.image_task import image_task
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk.sharing import Sharing, sharing_of
from hatchrun.train.plan_jobs import check_plan
from hatchrun.utils.errors import HatchrunError, setting
from hatchrun.utils.files import digest


@dataclass(frozen=True, eq=False)
class Run:
    settings: Settings
    task: Task
    planner: Planner
    plan: methods.Plan
    shifts: list[Shift]
    ood: Images | None
    sharing: Sharing | None = None
    # With `method.models`, a run for each. The first one's task and planner are also this run's.
    parts: tuple[Run, ...] = ()

    @property
    def architectures(self) -> tuple[Run, ...]:
        """Its parts, or else itself."""
        return self.parts or (self,)

    @property
    def method_name(self) -> str:
        """For a user's own method, its class's."""
        return self.settings.method.name.rpartition(":")[2]

    @property
    def size(self) -> int:
        return self.settings.ensemble_size if self.plan.samples else len(self.plan.members)

    @property
    def shortened(self) -> bool:
        """On a built-in task, `budget` is a setting to study, and is named in the labels."""
        task, usual = self.settings.task, Planner(self._usual_settings, self.planner.info)
        if not task.path:
            return bool(task.subset) or self.planner.unit < (self._usual_settings.task.epochs or 0)
        budget = self.settings.budget if self._matters("budget") else None
        share = (budget or self.planner.default_budget) / self.planner.default_budget
        return bool(task.subset) or self.planner.unit * share < usual.unit

    @cached_property
    def changed(self) -> dict[str, Any]:
        """The settings that matter to this run and are not the built-in ones."""
        usual = Planner(self._usual_settings, self.planner.info, length=self.planner.length)
        defaults = _effective(self._usual_settings, usual)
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
        own = [f"method.{key}" for key in methods.find(self.settings.method.name).settings]
        always = ["train.epochs", "widening", "budget", *own]
        always += [f"method.{key}" for key in ("stop", "seednet", "keep", "samples")]
        identity = {key: values[key] for key in always if self._matters(key)} | self.changed
        parts = (task.problem.train, task.tuning, task.conformal, task.test)
        pictures = task.splits and task.splits.pictures  # so that models of any input size compare
        identity["data"] = pictures or digest([part.digest for part in parts])
        if chosen.model == "auto":
            identity["model"] = task.model_name
        if self.sharing:
            identity["share"] = self.sharing.cut.name
        # These can change while their names stay the same.
        if chosen.checkpoint or catalog.is_custom(chosen.model) or not task.splits:
            identity["model_digest"] = self.task.problem.key
        if custom := [
            x.identity["model_digest"] for x in self.parts if "model_digest" in x.identity
        ]:
            identity["model_digest"] = digest(custom)
        if is_user_method(name := self.settings.method.name):
            identity["method_digest"] = methods.user_method.source_digest(name)
        return identity

    @cached_property
    def name(self) -> str:
        """Its folder's name. Runs share a name only if they would write the same results."""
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
            return key not in ("task.name", "recipe.name", "train.compile", "train.cuda_graph")
        return key in self.planner.used or group in self.planner.used


def plan_runs(
    sweep: list[Settings], make_task: Callable[[Settings], Task] = image_task
) -> tuple[list[Run], list[str]]:
    """The distinct runs of a sweep, and why any could not be planned."""
    first: dict[str, Settings] = {}

    @cache
    def prepare(key: str) -> Task | HatchrunError:
        try:
            return make_task(first[key])
        except HatchrunError as error:  # remembered, so that a failed download is tried only once
            return error

    @cache
    def extras(key: str, source: str | None, ood: str | None) -> tuple[list[Shift], Images | None]:
        """The corrupted and the out-of-distribution images."""
        chosen, data_dir, task = first[key].task, Path(first[key].data_dir), prepare(key)
        if not (source or ood):
            return [], None
        if not isinstance(task, Task) or not task.splits:
            raise HatchrunError("shift and ood need a folder of images or a built-in data set.")
        shifts = shifted(chosen.dataset, task.splits, data_dir, source) if source else []
        geometry = task.manifest["geometry"]
        return shifts, load_ood(ood, geometry, data_dir, chosen.subset) if ood else None

    @cache
    def share(key: str, cut_key: str) -> Sharing | None:
        task = prepare(key)
        return sharing_of(task, first[cut_key]) if isinstance(task, Task) else None

    def planned(settings: Settings) -> Run:
        first.setdefault(key := task_key(settings), settings)
        if isinstance(task := prepare(key), HatchrunError):
            raise task
        first.setdefault(cut_key := sharing_key(settings), settings)
        planner, plan, sharing = plan_networks(settings, task, share(key, cut_key))
        check_plan(plan, sharing.top if sharing else task.problem)
        if settings.report.tsne:
            head_of(task.problem.template, task.problem.model_info.head)
        source = settings.shift_source if settings.shift else None
        return Run(settings, task, planner, plan, *extras(key, source, settings.ood), sharing)

    runs: dict[str, Run] = {}
    failures: list[str] = []
    for settings in sweep:
        try:
            settings = methods.with_defaults(settings)
            run = _mixed(settings, planned) if settings.method.models else planned(settings)
            runs.setdefault(run.name, run)
        except HatchrunError as error:
            named = settings.task.layers and "can be widened" in str(error)
            hint = f" Name others in {setting('task.layers')}, or leave it unset (null)."
            failures.append(f"{error}{hint if named else ''}")
    return list(runs.values()), list(dict.fromkeys(failures))


def _mixed(settings: Settings, planned: Callable[[Settings], Run]) -> Run:
    """A run for each of `method.models`, with its turns among the members."""
    task, models = settings.task, settings.method.models or []
    if task.checkpoint:
        raise HatchrunError(
            "task.checkpoint has the weights of one model: leave out method.models."
        )
    if settings.ensemble_size < len(models):
        raise HatchrunError(
            f"method.models names {len(models)} models: raise ensemble_size to that."
        )
    parts = []
    for name, size in Counter(islice(cycle(models), settings.ensemble_size)).items():
        layers = task.layers if name == task.model else None  # they name the task's own model's
        own = copy.replace(task, model=name, layers=layers)
        parts.append(part := planned(copy.replace(settings, task=own, ensemble_size=size)))
        if part.plan.samples or settings.method.name == "vanilla" or part.size != size:
            raise HatchrunError(
                f"method.models needs a network for each member, and {part.method_name} does not "
                "train those. Use hatch_b, hatch_a, deep_ens, snapshot or swag."
            )
    first, used = parts[0], {"method.models"}.union(*(part.planner.used for part in parts))
    plan = methods.Plan(in_turn(part.plan.members for part in parts), first.plan.existed)
    planner = replace(first.planner, used=used)
    return replace(first, settings=settings, planner=planner, plan=plan, parts=tuple(parts))


def plan_networks(
    settings: Settings, task: Task, sharing: Sharing | None
) -> tuple[Planner, methods.Plan, Sharing | None]:
    """A method shares no trunk if its members do not start from one network."""
    name = settings.method.name
    if is_user_method(name) and methods.find(name).overrides("loss"):
        # Its loss expects the inputs, and above a trunk it would get the trunk's outputs.
        sharing = None if settings.method.share == "auto" else sharing
    planner = Planner(settings, sharing.info if sharing else task.info)
    plan = methods.plan(planner)
    if task.info.weights != "scratch" or sharing:
        planner.use("method.share")
    if sharing and not all(member.share for member in plan.members):
        if settings.method.share != "auto" and task.info.weights == "scratch":
            raise HatchrunError(
                f"The members of {settings.method.name} start from scratch, so they have no trunk "
                f"to share. Use hatch_b, or {setting('method.share')}=none."
            )
        return plan_networks(settings, task, None)
    return planner, plan, sharing


def task_key(settings: Settings) -> str:
    """Equal for settings that give the same task. The recipe can decide `task.model=auto`."""
    key = settings.model_dump_json(include={"task", "validation"})
    key += str(settings.method.models)
    return f"{key} {settings.recipe.trained.optimizer}" if settings.task.model == "auto" else key


def sharing_key(settings: Settings) -> str:
    shares = settings.method.share, settings.recipe.scratch.share, settings.recipe.trained.share
    others = settings.widening.widths, settings.train.precision, settings.method.stop
    return repr([task_key(settings), shares, others])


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
