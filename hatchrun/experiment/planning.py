"""From a sweep's settings to its runs. Runs on the same task read their data once."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

from hatchrun import methods
from hatchrun.data import Images, Shift, load_ood, shifted
from hatchrun.data.folder.listing import Listing
from hatchrun.data.splitting.shots import Neighbours
from hatchrun.experiment.runs import PlannedPart, Run
from hatchrun.methods import cross_fitting, default
from hatchrun.models.inspection import head_of
from hatchrun.settings import Settings
from hatchrun.tasks.images.image_task import backbone_rank, image_task, listing_of, suits_folds
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk.choice import plan_on
from hatchrun.train.plan_jobs import check_plan
from hatchrun.utils.errors import HatchrunError, setting
from hatchrun.widening import WideningError


def plan_runs(
    sweep: list[Settings],
    make_task: Callable[[Settings, bool], Task] | None = None,
    neighbours: dict[str, Neighbours] | None = None,
    prefers_folds: bool | None = None,
) -> tuple[list[Run], list[str]]:
    """The distinct runs of a sweep, and why any could not be planned.

    Folders are cross-fitted by default only if that suits all their runs, so that those can be
    compared. A cluster's job gives that decision, `prefers_folds`, and the `neighbours` that its
    command found, and so splits as the command did.
    """
    listings, neighbours = cache(listing_of), dict(neighbours or {})
    make_task = make_task or partial(image_task, listings=listings, neighbours=neighbours)
    tasks: dict[str, Task | HatchrunError] = {}
    derived: dict[object, Task | None] = {}
    others: dict[object, tuple[list[Shift], Images | None]] = {}

    if prefers_folds is None:
        prefers_folds = _suit_folds([each for each in sweep if each.task.path], listings)

    def task_of(settings: Settings) -> Task:
        if (key := task_key(settings)) not in tasks:
            try:
                tasks[key] = make_task(settings, prefers_folds)
            except HatchrunError as error:  # remembered, so that a download is tried only once
                tasks[key] = error
        if isinstance(found := tasks[key], HatchrunError):
            raise found
        return found

    # Which repeated shots are found depends on the backbone, and the first task's counts for all.
    if len(on_folders := _folder_tasks(sweep)) > 1:
        for settings in sorted(on_folders, key=partial(backbone_rank, listings=listings)):
            with suppress(HatchrunError):  # which planning the run will raise again
                task_of(settings)

    def planned(settings: Settings) -> PlannedPart:
        settings = _with_safe_precision(settings, whole := task_of(settings))
        part = PlannedPart(settings, *plan_on(whole, settings, derived))
        if settings.method.models:
            _check_mixed(part)
        check_plan(part.plan, part.task.problem)
        if settings.report.tsne:
            head_of(whole.problem.template, whole.problem.model_info.head)
        return part

    runs: dict[str, Run] = {}
    failures: list[str] = []
    for settings in sweep:
        try:
            settings = methods.with_defaults(settings)
            cross_fitting.check(settings, methods.find(settings.method.name))
            if settings.method.name == default.AUTO:
                name = default.choose(settings, (task_of(x).info for x in _by_model(settings)))
                settings = copy.replace(settings, method=copy.replace(settings.method, name=name))
            parts = tuple(map(planned, _by_model(settings)))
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


def _suit_folds(sweep: list[Settings], listings: Callable[..., Listing]) -> bool:
    """Folds score single members, and so cannot rank ways of combining them."""
    ways = {x.model_dump_json(include={"ensemble_size", "method", "widening"}) for x in sweep}
    return len(ways) == 1 and all(suits_folds(each, listings) for each in sweep)


def _folder_tasks(sweep: list[Settings]) -> list[Settings]:
    """Settings for each distinct task on a folder."""
    found: dict[str, Settings] = {}
    for settings in (each for each in sweep if each.task.path):
        with suppress(HatchrunError):  # which planning the run will raise again
            for each in _by_model(methods.with_defaults(settings)):
                found.setdefault(task_key(each), each)
    return list(found.values())


def _other_images(task: Task, settings: Settings) -> tuple[list[Shift], Images | None]:
    """The corrupted test images, and the out-of-distribution ones."""
    chosen, data_dir, ood = settings.task, Path(settings.data_dir), settings.ood
    source = settings.shift_source if settings.shift else None
    if (source or ood or settings.report.tsne) and not task.target.classifies:
        raise HatchrunError(
            "shift, ood and report.tsne need classes. For several labels or a number, try the "
            "finished ensemble on other images with hatchrun evaluate."
        )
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


def _by_model(settings: Settings) -> list[Settings]:
    """The settings of each part. The models of `method.models` take turns among the members."""
    task, models = settings.task, settings.method.models
    if not models:
        return [settings]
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
        parts.append(copy.replace(settings, task=chosen, ensemble_size=size))
    return parts


def _check_mixed(part: PlannedPart) -> None:
    method = part.settings.method.name
    part.planner.use("method.models")
    if part.plan.samples or method == "vanilla" or part.size != part.settings.ensemble_size:
        raise HatchrunError(
            f"method.models needs a network for each member, and {method} does not train those. "
            "Use hatch_chain, hatch_b, hatch_a, deep_ens, snapshot or swag."
        )
