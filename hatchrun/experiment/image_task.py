"""A task from its settings: a built-in data set or a folder of images, and a named model."""

from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data import Geometry, Splits, load_dataset, load_folder
from hatchrun.data.batches import ArraySource
from hatchrun.data.parts import usual_side
from hatchrun.data.scaling import Scaling, unit_range
from hatchrun.experiment.task import Task
from hatchrun.methods.planner import TaskInfo
from hatchrun.models import catalog, describe
from hatchrun.models.checkpoint import load_checkpoint
from hatchrun.models.custom import source_digest
from hatchrun.models.inspection import inspect_model
from hatchrun.models.reinit import seeded
from hatchrun.settings import Settings, TaskSettings
from hatchrun.train.head import with_fitted_head
from hatchrun.train.problem import Problem
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

BUILTIN_SIZE, OTHER_SIZE = 64, 224  # a folder's images are not made larger than these by default
PUBLISHED_MIN_SIZE = 32  # such networks halve an image five times


def image_task(settings: Settings) -> Task:
    task, data_dir = settings.task, Path(settings.data_dir)
    weights = _weights(task)
    native = catalog.preprocessing(task.model) if catalog.is_published(task.model) else None
    validation = settings.validation
    if task.checkpoint and task.dataset:
        if validation:
            raise HatchrunError(
                "task.checkpoint may have been trained on the images that would be held out, "
                "which would make calibration wrong. Use validation=0."
            )
        validation = 0
    how = (validation, task.subset, task.split_seed)
    if task.dataset:
        splits = load_dataset(task.dataset, data_dir, *how)
        geometry = Geometry(*splits.train.pixels.shape[2:])
    elif task.path:
        folder = Path(task.path)
        geometry = _geometry(task, folder, native, weights)
        splits = load_folder(folder, geometry, data_dir, *how, presplit_only=bool(task.checkpoint))
    else:
        raise HatchrunError(f"task={task.name} needs task.path=DIR, with a folder for each class.")
    source = native if native and weights != "scratch" else splits
    scaling = Scaling(
        _per_channel("task.mean", task.mean or source.mean, geometry),
        _per_channel("task.std", task.std or source.std, geometry),
    )
    problem = _problem(task, weights, splits, geometry, scaling)
    tuning, conformal, test = (
        ArraySource.of(part, scaling) for part in (splits.tuning, splits.conformal, splits.test)
    )
    layers = partial(problem.layers, task.layers)
    info = TaskInfo(
        problem.key, len(splits.train), tuning.digest if tuning else None, weights, layers
    )
    named = describe.named(task.model, len(splits.classes), geometry.channels, geometry.size)
    manifest: dict[str, Any] = {
        "architecture": named,
        "classes": splits.classes,
        "geometry": geometry,
    }
    manifest["scaling"] = scaling
    return Task(problem, info, tuning, conformal, test, manifest, splits)


def _weights(task: TaskSettings) -> str:
    if task.pretrained and task.checkpoint:
        raise HatchrunError("Give task.checkpoint or task.pretrained=true, not both.")
    if task.checkpoint:
        return "checkpoint"
    if task.pretrained is None:
        return "pretrained" if catalog.names_weights(task.model) else "scratch"
    if task.pretrained and not (catalog.is_published(task.model) or catalog.is_custom(task.model)):
        raise HatchrunError(f"task.model={task.model} has no pretrained weights.")
    return "pretrained" if task.pretrained else "scratch"


def _geometry(
    task: TaskSettings, folder: Path, native: catalog.Preprocessing | None, weights: str
) -> Geometry:
    if native and weights != "scratch":
        size = task.image_size or native.size
        return Geometry(size, 3, native.crop, native.interpolation, native.squash)
    channels, most = 3, native.size if native else BUILTIN_SIZE
    if catalog.is_custom(task.model):
        with seeded(0):
            layers = catalog.build(task.model, 2, 0, 0).modules()
        channels = next((m.in_channels for m in layers if isinstance(m, nn.Conv2d)), 3) or 3
        most = OTHER_SIZE
        if channels not in (1, 3):
            raise HatchrunError(f"{task.model} reads {channels} channels; images have 1 or 3.")
    least = PUBLISHED_MIN_SIZE if native else 4
    size = task.image_size or max(least, min(most, usual_side(folder) or BUILTIN_SIZE))
    return Geometry(size, channels)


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
    task: TaskSettings, weights: str, splits: Splits, geometry: Geometry, scaling: Scaling
) -> Problem:
    classes = len(splits.classes)
    example = scaling(unit_range(torch.tensor(splits.train[:1]))).contiguous()
    build = partial(_new, task.model, classes, geometry, example)
    if weights == "pretrained" and catalog.is_published(task.model):
        with seeded(0):
            template = catalog.pretrained(task.model, classes)
        build = partial(
            with_fitted_head,
            template,
            inspect_model(template, example).head,
            ArraySource.of(splits.train, scaling),
        )
    else:
        template = build(0)
    if task.checkpoint:
        load_checkpoint(template, Path(task.checkpoint))
    architecture = [task.model]
    if catalog.is_custom(task.model):  # it may be renamed or moved; what it builds is what counts
        architecture = [task.model.rpartition(":")[2], source_digest(template, task.model)]
    if weights != "scratch" or catalog.is_custom(task.model):
        architecture.append(tensors_digest(template.state_dict()))
    padding = round(task.crop * geometry.size)
    key = [architecture, classes, splits.train.digest, *astuple(scaling), padding, task.flip]
    problem = Problem(
        digest(key),
        template,
        build,
        example,
        ArraySource.of(splits.train, scaling, padding, task.flip),
        ArraySource.of(splits.tuning, scaling) or None,
    )
    try:
        outputs = problem.model_info.output_shape
    except HatchrunError as error:
        raise HatchrunError(
            f"task.model={task.model} does not suit these images' size or channels. {error}"
        ) from error
    if outputs != (classes,):
        raise HatchrunError(
            f"task.model={task.model} gives outputs of shape {list(outputs)}, but there are "
            f"{classes} classes. Let its function take num_classes."
        )
    return problem


def _new(name: str, classes: int, geometry: Geometry, example: Tensor, seed: int) -> nn.Module:
    with seeded(seed):
        model = catalog.build(name, classes, geometry.channels, geometry.size)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            inspect_model(model, example)
    return model
