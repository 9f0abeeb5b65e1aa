"""From a sweep's settings to its runs. Runs on the same task read their data once."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

from hatchrun import methods
from hatchrun.data import Images, Shift, load_ood, shifted
from hatchrun.experiment.runs import PlannedPart, Run
from hatchrun.models.inspection import head_of
from hatchrun.settings import Settings
from hatchrun.tasks.images.image_task import image_task, listing_of
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk.choice import plan_on
from hatchrun.train.plan_jobs import check_plan
from hatchrun.utils.errors import HatchrunError, setting
from hatchrun.widening import WideningError


def plan_runs(
    sweep: list[Settings], make_task: Callable[[Settings], Task] | None = None
) -> tuple[list[Run], list[str]]:
    """The distinct runs of a sweep, and why any could not be planned."""
    make_task = make_task or partial(image_task, listings=cache(listing_of))
    tasks: dict[str, Task | HatchrunError] = {}
    derived: dict[object, Task | None] = {}
    others: dict[object, tuple[list[Shift], Images | None]] = {}

    def planned(settings: Settings) -> PlannedPart:
        if (key := task_key(settings)) not in tasks:
            try:
                tasks[key] = make_task(settings)
            except HatchrunError as error:  # remembered, so that a download is tried only once
                tasks[key] = error
        if isinstance(whole := tasks[key], HatchrunError):
            raise whole
        settings = _with_safe_precision(settings, whole)
        part = PlannedPart(settings, *plan_on(whole, settings, derived))
        check_plan(part.plan, part.task.problem)
        if settings.report.tsne:
            head_of(whole.problem.template, whole.problem.model_info.head)
        return part

    runs: dict[str, Run] = {}
    failures: list[str] = []
    for settings in sweep:
        try:
            settings = methods.with_defaults(settings)
            parts = _mixed(settings, planned) if settings.method.models else (planned(settings),)
            task, shift = parts[0].task.whole, settings.shift and settings.shift_source
            if (key := (task, shift, settings.ood)) not in others:
                others[key] = _other_images(task, settings)
            run = Run(settings, parts, *others[key])
            runs.setdefault(run.name, run)
        except HatchrunError as error:
            named = settings.task.layers and isinstance(error, WideningError)
            hint = f" Name others in {setting('task.layers')}, or leave it unset (null)."
            failures.append(f"{error}{hint if named else ''}")
    return list(runs.values()), list(dict.fromkeys(failures))


def task_key(settings: Settings) -> str:
    """Equal for settings that give the same task. The recipe can decide `task.model=auto`."""
    key = settings.model_dump_json(include={"task", "validation"})
    key += str(settings.method.models)
    return f"{key} {settings.recipe.trained.optimizer}" if settings.task.model == "auto" else key


def _other_images(task: Task, settings: Settings) -> tuple[list[Shift], Images | None]:
    """The corrupted test images, and the out-of-distribution ones."""
    chosen, data_dir, ood = settings.task, Path(settings.data_dir), settings.ood
    source = settings.shift_source if settings.shift else None
    if not (source or ood):
        return [], None
    if not task.splits:
        raise HatchrunError("shift and ood need a folder of images or a built-in data set.")
    shifts = shifted(chosen.dataset, task.splits, data_dir, source) if source else []
    return shifts, load_ood(ood, task.splits.geometry, data_dir, chosen.subset) if ood else None


def _with_safe_precision(settings: Settings, task: Task) -> Settings:
    """In bfloat16, a model's own sigmoid would round every probability above 0.998 to 1."""
    adapter = task.manifest.adapter
    if not adapter or adapter.function != "logit" or settings.train.precision != "auto":
        return settings
    return copy.replace(settings, train=copy.replace(settings.train, precision="fp32"))


def _mixed(
    settings: Settings, planned: Callable[[Settings], PlannedPart]
) -> tuple[PlannedPart, ...]:
    """A part for each of `method.models`, which take turns among the members."""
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
        layers = task.layers if name == task.model else None  # they are layers of `task.model`
        chosen = copy.replace(task, model=name, layers=layers)
        parts.append(part := planned(copy.replace(settings, task=chosen, ensemble_size=size)))
        part.planner.use("method.models")
        if part.plan.samples or settings.method.name == "vanilla" or part.size != size:
            raise HatchrunError(
                f"method.models needs a network for each member, and {settings.method.name} does "
                "not train those. Use hatch_b, hatch_a, deep_ens, snapshot or swag."
            )
    return tuple(parts)
