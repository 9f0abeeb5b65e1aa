"""A task from its settings: a built-in data set or a folder of images, and a named model."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data import Geometry, Splits, describe_folder, list_images, load_dataset, load_folder
from hatchrun.data.batches import ArraySource
from hatchrun.data.folder.listing import Listing
from hatchrun.data.images.scaling import Scaling, unit_range
from hatchrun.data.splitting.division import Division
from hatchrun.inference.manifest import TaskManifest
from hatchrun.methods.planner import Weights
from hatchrun.models import catalog, describe
from hatchrun.models.adapter import adapter_of
from hatchrun.models.checkpoint import load_checkpoint
from hatchrun.models.custom import source_digest
from hatchrun.models.inspection import inspect_model
from hatchrun.models.reinit import copy_of, seeded
from hatchrun.models.trial import SAMPLES, check_predictions
from hatchrun.models.unsaved import unsaved_tensors, values_digest
from hatchrun.settings import Columns, Settings, TaskSettings
from hatchrun.targets import Classes
from hatchrun.tasks.images import model_choice
from hatchrun.tasks.images.checkpoint_score import check_checkpoint
from hatchrun.tasks.model_outputs import as_classifier
from hatchrun.tasks.task import Task
from hatchrun.train.problem import Problem
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

AUTO_CROP = 1 / 16  # what `task.crop=auto` stands for, where no trunk is shared


def listing_of(path: Path, labels: Path | None, columns: Columns) -> Listing:
    return list_images(path, labels, columns.model_dump())


def image_task(settings: Settings, listings: Callable[..., Listing] = listing_of) -> Task:
    """`listings` may be a cached `listing_of`, so that several models' tasks list a folder once."""
    task, splits, weights, size = _images(settings, listings)
    geometry = replace(splits.geometry, size=size or splits.geometry.size)  # the model's own
    source: Any = splits
    if catalog.is_published(task.model) and weights != Weights.SCRATCH:
        source = catalog.preprocessing(task.model)
    scaling = Scaling(
        _per_channel("task.mean", task.mean or source.mean, geometry),
        _per_channel("task.std", task.std or source.std, geometry),
        None if geometry == splits.geometry else geometry.size,
    )
    problem = _problem(task, weights, splits, geometry, scaling)
    if task.checkpoint:
        check_checkpoint(problem.template, splits, scaling)
    tuning, conformal, test = (
        ArraySource.of(x, scaling) for x in (splits.tuning, splits.conformal, splits.test)
    )
    layers, stopping = partial(problem.layers, task.layers), tuning.digest if tuning else None
    info = problem.task_info(weights, layers, tuning=stopping)
    named = describe.named(task.model, len(splits.classes), geometry.channels, geometry.size)
    fields = {"classes": splits.classes, "geometry": splits.geometry, "scaling": scaling}
    fields |= {"architecture": named, "adapter": adapter_of(problem.template)}
    manifest = TaskManifest.of(problem.example, problem.model_info.output_shape, **fields)
    data = problem.train, tuning, conformal, test
    clusters = {name: getattr(splits, name).groups for name in Division._fields}
    return Task(problem, info, manifest, Classes(), *data, clusters, splits, model_name=task.model)


def _images(
    settings: Settings, listings: Callable[..., Listing]
) -> tuple[TaskSettings, Splits, Weights, int | None]:
    """The task with its model chosen, its images, its weights' origin, and its input size."""
    task, data_dir, validation = settings.task, Path(settings.data_dir), settings.validation
    if task.checkpoint and task.dataset:
        if validation:
            raise HatchrunError(
                "task.checkpoint may have been trained on the images that would be held out, "
                "which would make calibration wrong. Use validation=0."
            )
        validation = 0
    if not (task.dataset or task.path):
        raise HatchrunError(f"task={task.name} needs task.path=DIR, with a folder for each class.")
    path, how = Path(task.path or ""), (validation, task.subset, task.split_seed)
    labels = Path(task.labels) if task.labels else None
    listing = listings(path, labels, task.columns) if task.path else None
    folder = describe_folder(listing) if listing else None
    task = model_choice.with_model(task, model_choice.model_name(settings, folder))
    weights = model_choice.weights_origin(task)
    if listing is None or folder is None:
        return task, load_dataset(str(task.dataset), data_dir, *how), weights, None
    splits = load_folder(
        *(listing, model_choice.largest_geometry(settings, folder), data_dir, *how),
        presplit_only=bool(task.checkpoint),
        group_pattern=task.group_pattern,
        near_duplicates=task.near_duplicates,
    )
    return task, splits, weights, model_choice.geometry(task, folder, weights).size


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
    task: TaskSettings, weights: Weights, splits: Splits, geometry: Geometry, scaling: Scaling
) -> Problem:
    classes = len(splits.classes)
    example = scaling(unit_range(torch.tensor(splits.train[:1]))).contiguous()
    build = partial(_new, task.model, classes, geometry, example)
    if weights == Weights.PRETRAINED and catalog.is_published(task.model):
        with seeded(0):
            template = catalog.pretrained(task.model, classes, geometry.size)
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
    ]
    problem = Problem(
        digest(key),
        template,
        build,
        example,
        ArraySource.of(splits.train, scaling, padding, task.flip),
        ArraySource.of(splits.tuning, scaling) or None,
        groups=splits.train.groups,
        tracks_margins=bool(task.path) and weights != Weights.PRETRAINED,
    )
    try:
        outputs = problem.model_info.output_shape
    except HatchrunError as error:
        raise HatchrunError(
            f"The model {task.model} does not suit these images' size or channels. {error}"
        ) from error
    if outputs != (classes,):
        raise HatchrunError(
            f"task.model={task.model} gives outputs of shape {list(outputs)}, but there are "
            f"{classes} classes. Let its function take num_classes."
        )
    if catalog.is_custom(task.model):
        check_predictions(template, scaling(unit_range(torch.tensor(splits.train[:SAMPLES]))))
    return problem


def _new(name: str, classes: int, geometry: Geometry, example: Tensor, seed: int) -> nn.Module:
    with seeded(seed):
        model = catalog.build(name, classes, geometry.channels, geometry.size)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            inspect_model(model, example)
    return as_classifier(model, example, classes) if catalog.is_custom(name) else model
