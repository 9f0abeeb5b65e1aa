"""A task from its settings: a built-in data set or a folder of images, and a named model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun import methods
from hatchrun.data import (
    FolderInfo,
    Geometry,
    Splits,
    describe_folder,
    list_images,
    load_dataset,
    load_folder,
)
from hatchrun.data.batches import ArraySource
from hatchrun.data.folder.listing import Listing
from hatchrun.data.folder.shot_search import ShotSearch
from hatchrun.data.images.scaling import Scaling, unit_range
from hatchrun.data.splitting.division import Division
from hatchrun.data.splitting.folds import Validation
from hatchrun.data.splitting.shots import Neighbours
from hatchrun.inference.manifest import TaskManifest
from hatchrun.methods import cross_fitting
from hatchrun.methods.planner import Weights
from hatchrun.models.adapter import adapter_of
from hatchrun.models.checkpoint import load_checkpoint
from hatchrun.models.inspection import inspect_model
from hatchrun.models.reinit import copy_of, seeded
from hatchrun.models.trial import SAMPLES, check_predictions
from hatchrun.models.unsaved import unsaved_tensors, values_digest
from hatchrun.models.zoo import catalog, describe
from hatchrun.models.zoo.custom import source_digest
from hatchrun.settings import Columns, Settings, TaskSettings
from hatchrun.targets import KINDS, Target
from hatchrun.tasks.images import model_choice
from hatchrun.tasks.images.checkpoint_score import check_checkpoint
from hatchrun.tasks.model_outputs import with_plain_outputs
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk.backbone import TrunkBackbone
from hatchrun.train.problem import Problem
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

AUTO_CROP = 1 / 16  # what `task.crop=auto` stands for, where no trunk is shared


def listing_of(
    path: str, labels: tuple[str, ...] | str | None, columns: Columns, *kind: Any
) -> Listing:
    """`kind` is `task.target` and `task.label_separator`. The arguments can key a cache."""
    sheets = [labels] if isinstance(labels, str) else labels or []
    return list_images(Path(path), [*map(Path, sheets)], columns.model_dump(), *kind)


def image_task(
    settings: Settings,
    prefers_folds: bool = False,
    listings: Callable[..., Listing] = listing_of,
    neighbours: dict[str, Neighbours] | None = None,
) -> Task:
    """Build the task. The other arguments are what the tasks of one command have in common.

    Args:
        settings: A run's settings.
        prefers_folds: Whether a pretrained model on a folder is cross-fitted by default.
        listings: May be a cached `listing_of`, so that a folder is listed once.
        neighbours: What backbones have found so far. See `ShotSearch.known`.
    """
    task, listing, folder = _chosen(settings, listings)
    weights, data_dir = model_choice.weights_origin(task), Path(settings.data_dir)
    how = _validation(settings), task.subset, task.split_seed
    template, kind = None, KINDS[listing.kind if listing else "classes"]
    if listing is None or folder is None:
        splits = load_dataset(str(task.dataset), data_dir, *how)
        geometry = splits.geometry
    else:
        decoded = model_choice.largest_geometry(settings, folder)
        size = model_choice.geometry(task, folder, weights).size
        search = ShotSearch({} if neighbours is None else neighbours)
        if _has_published_weights(task):
            template = _pretrained(task.model, _outputs(listing.names), size)
            scaling = _scaling(task, catalog.preprocessing(task.model), decoded, size)
            example = torch.zeros(1, decoded.channels, size, size)
            backbone = cache(partial(TrunkBackbone.of, template, example, settings))
            search = replace(search, backbone=backbone, scaling=scaling)
            # Without a head there is no probe, and each fold would need a whole SeedNet.
            prefers_folds = prefers_folds and bool((trunk := backbone()) and trunk.info.head)
        splits = load_folder(
            *(listing, decoded, data_dir, *how),
            prefers_folds=prefers_folds and template is not None,
            presplit_only=bool(task.checkpoint),
            group_pattern=task.group_pattern,
            near_duplicates=task.near_duplicates,
            shot_search=search,
        )
        geometry = replace(splits.geometry, size=size)  # the model's own
    source: Any = splits
    if catalog.is_published(task.model) and weights != Weights.SCRATCH:
        source = catalog.preprocessing(task.model)
    scaling = _scaling(task, source, splits.geometry, geometry.size)
    problem = _problem(task, weights, kind, splits, geometry, scaling, template)
    if task.checkpoint and kind.classifies:
        check_checkpoint(problem.template, splits, scaling)
    tuning, conformal, test = (
        ArraySource.of(x, scaling) for x in (splits.tuning, splits.conformal, splits.test)
    )
    layers, stopping = partial(problem.layers, task.layers), tuning.digest if tuning else None
    info = problem.task_info(weights, layers, tuning=stopping)
    named = describe.named(task.model, _outputs(splits.classes), geometry.channels, geometry.size)
    fields: dict[str, Any] = {"classes": splits.classes or None}
    fields |= {"geometry": splits.geometry, "scaling": scaling}
    fields |= {"architecture": named, "adapter": adapter_of(problem.template)}
    manifest = TaskManifest.of(problem.example, problem.model_info.output_shape, **fields)
    data = problem.train, tuning, conformal, test
    clusters = {name: getattr(splits, name).groups for name in Division._fields}
    task_of = partial(Task, problem, info, manifest, problem.target)
    return task_of(*data, clusters, splits, model_name=task.model)


def backbone_rank(settings: Settings, listings: Callable[..., Listing]) -> tuple[Any, ...]:
    """The tasks of a command are built in this order, so the best backbone splits for them all."""
    with suppress(HatchrunError):  # which `image_task` will raise again
        task, _, folder = _chosen(settings, listings)
        if folder and _has_published_weights(task):
            size = model_choice.geometry(task, folder, Weights.PRETRAINED).size
            return 0, task.model != catalog.DINOV2, -size, task.model
    return (1,)


def suits_folds(settings: Settings, listings: Callable[..., Listing]) -> bool:
    """Whether this run on a folder, if it were the only one, would prefer cross-fitting."""
    with suppress(HatchrunError):  # which planning the run will raise again
        is_pretrained = _has_published_weights(_chosen(settings, listings)[0])
        return is_pretrained and cross_fitting.suits(settings, methods.find(settings.method.name))
    return True


def _chosen(
    settings: Settings, listings: Callable[..., Listing]
) -> tuple[TaskSettings, Listing | None, FolderInfo | None]:
    """The task with its model chosen, and its folder if it has one."""
    task = settings.task
    if not (task.dataset or task.path):
        raise HatchrunError(f"task={task.name} needs task.path=DIR, with a folder for each class.")
    labelling = task.labels, task.columns, task.target, task.label_separator
    listing = listings(task.path, *labelling) if task.path else None
    folder = describe_folder(listing) if listing else None
    return model_choice.with_model(task, model_choice.model_name(settings, folder)), listing, folder


def _outputs(names: list[str]) -> int:
    """A model has one for each class or label, and one for a regression."""
    return len(names) or 1


def _validation(settings: Settings) -> Validation:
    takes_from_train = settings.task.dataset or settings.validation == "folds"
    if not (settings.task.checkpoint and takes_from_train):
        return settings.validation
    if settings.validation:
        raise HatchrunError(
            "task.checkpoint may have been trained on the images that would be held out, "
            "which would make calibration wrong. Leave validation unset."
        )
    return 0


def _has_published_weights(task: TaskSettings) -> bool:
    is_pretrained = model_choice.weights_origin(task) == Weights.PRETRAINED
    return is_pretrained and catalog.is_published(task.model)


def _pretrained(model: str, classes: int, size: int) -> nn.Module:
    with seeded(0):
        return catalog.pretrained(model, classes, size)


def _scaling(task: TaskSettings, default: Any, decoded: Geometry, size: int) -> Scaling:
    """`default` has a mean and a std, and `size` is the model's input size."""
    return Scaling(
        _per_channel("task.mean", task.mean or default.mean, decoded),
        _per_channel("task.std", task.std or default.std, decoded),
        None if size == decoded.size else size,
    )


def _per_channel(
    key: str, values: list[float] | tuple[float, ...], geometry: Geometry
) -> tuple[float, ...]:
    if len(values) not in (1, geometry.channels):
        raise HatchrunError(
            f"The images have {geometry.channels} channels, but task.model or {key} is for "
            f"{len(values)}."
        )
    return tuple(values) * (geometry.channels // len(values))


def _problem(
    task: TaskSettings,
    weights: Weights,
    kind: type[Target],
    splits: Splits,
    geometry: Geometry,
    scaling: Scaling,
    template: nn.Module | None,
) -> Problem:
    """`template` is the model with its published weights, if that has been built already."""
    classes = _outputs(splits.classes)
    target, loss = kind.for_training(splits.train.targets, trained=bool(task.checkpoint))
    example = scaling(unit_range(torch.tensor(splits.train[:1]))).contiguous()
    build = partial(_new, task.model, kind, classes, geometry, example)
    if _has_published_weights(task):
        if template is None:
            template = _pretrained(task.model, classes, geometry.size)
        build = partial(copy_of, template)
    else:
        template = build(0)
    if task.checkpoint:
        load_checkpoint(template, Path(task.checkpoint))
    architecture = [task.model]
    if catalog.is_custom(task.model):  # it may be renamed or moved; what it builds is what counts
        architecture = [task.model.rpartition(":")[2], source_digest(template, task.model)]
    if weights != Weights.SCRATCH or catalog.is_custom(task.model):
        architecture.append(tensors_digest(template.state_dict()))
    if catalog.is_custom(task.model) and (unsaved := unsaved_tensors(template, example)):
        architecture.append(values_digest(unsaved))
    if task.model == catalog.DINOV2:  # its name has stood for another architecture
        architecture.append("summarises")
    if adapter := adapter_of(template):
        architecture.append(digest(astuple(adapter)))
    padding = round((AUTO_CROP if task.crop == "auto" else task.crop) * splits.geometry.size)
    key = [
        architecture,
        classes,
        splits.train.digest,
        *filter(None, astuple(scaling)),
        padding,
        task.flip,
        *[kind.name] * (not kind.classifies),
    ]
    problem = Problem(
        digest(key),
        template,
        build,
        example,
        ArraySource.of(splits.train, scaling, padding, task.flip),
        ArraySource.of(splits.tuning, scaling) or None,
        loss,
        target,
        groups=splits.train.groups,
        folds=splits.folds,
        tracks_margins=bool(task.path) and kind.classifies and weights != Weights.PRETRAINED,
        output_units=target.output_units,
    )
    try:
        outputs = problem.model_info.output_shape
    except HatchrunError as error:
        raise HatchrunError(
            f"The model {task.model} does not suit these images' size or channels. {error}"
        ) from error
    if outputs != (classes,):
        raise HatchrunError(
            f"task.model={task.model} gives outputs of shape {list(outputs)}, but "
            f"{f'there are {classes} classes' if splits.classes else 'a regression needs one'}. "
            "Let its function take num_classes."
        )
    if catalog.is_custom(task.model):
        check_predictions(template, scaling(unit_range(torch.tensor(splits.train[:SAMPLES]))))
    return problem


def _new(
    name: str, kind: type[Target], classes: int, geometry: Geometry, example: Tensor, seed: int
) -> nn.Module:
    with seeded(seed):
        model = catalog.build(name, classes, geometry.channels, geometry.size)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            inspect_model(model, example)
    return with_plain_outputs(model, example, kind, classes) if catalog.is_custom(name) else model
