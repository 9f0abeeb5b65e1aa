"""The model and input size for a folder, from its images alone, so that all machines agree."""

import copy
from dataclasses import replace

from torch import nn

from hatchrun.data import FolderInfo, Geometry
from hatchrun.methods.planner import Weights
from hatchrun.models.reinit import seeded
from hatchrun.models.zoo import catalog
from hatchrun.settings import Settings, TaskSettings
from hatchrun.utils.errors import HatchrunError

BUILTIN_SIZE, OTHER_SIZE = 64, 224  # a folder's images are not made larger than these by default
PUBLISHED_MIN_SIZE = 32  # such networks halve an image five times
MIN_PRETRAINED_SIDE = 24  # smaller images have too little detail for a pretrained network


def model_name(settings: Settings, folder: FolderInfo | None) -> str:
    """What `task.model` stands for. `folder` is None for a built-in data set."""
    task = settings.task
    if task.model != "auto":
        return task.model
    if task.pretrained:
        return catalog.DINOV2
    if folder is None or task.checkpoint or task.pretrained is False:
        return "convnet"
    # Small grey images, such as digits, are so unlike photos that a convnet learns them better.
    is_small = folder.small_and_grey or (folder.longer_side or 0) < MIN_PRETRAINED_SIDE
    # The paper's recipe would harm pretrained weights.
    harms = settings.recipe.trained.optimizer != "adamw"
    return "convnet" if harms or is_small else catalog.DINOV2


def weights_origin(task: TaskSettings) -> Weights:
    if task.pretrained and task.checkpoint:
        raise HatchrunError("Give task.checkpoint or task.pretrained=true, not both.")
    if task.checkpoint:
        return Weights.CHECKPOINT
    if task.pretrained is None:
        return Weights.PRETRAINED if catalog.names_weights(task.model) else Weights.SCRATCH
    if task.pretrained and not (catalog.is_published(task.model) or catalog.is_custom(task.model)):
        raise HatchrunError(f"task.model={task.model} has no pretrained weights.")
    return Weights.PRETRAINED if task.pretrained else Weights.SCRATCH


def geometry(task: TaskSettings, folder: FolderInfo, weights: Weights) -> Geometry:
    """The whole picture, unless a checkpoint is likely to have been trained on its centre."""
    native = catalog.preprocessing(task.model) if catalog.is_published(task.model) else None
    crops = task.resize == "crop" or (task.resize is None and weights == Weights.CHECKPOINT)
    if native and weights != Weights.SCRATCH:
        size = task.image_size or native.size
        found = Geometry(size, 3, native.crop, native.interpolation, native.squash)
    else:
        most = (
            native.size if native else OTHER_SIZE if catalog.is_custom(task.model) else BUILTIN_SIZE
        )
        side = (folder.shorter_side if crops else folder.longer_side) or BUILTIN_SIZE
        least = PUBLISHED_MIN_SIZE if native else 4
        found = Geometry(task.image_size or max(least, min(most, side)), _channels(task.model))
    if crops:
        return found
    size = found.size + -found.size % (native.patch if native else 1)
    return replace(found, size=size, crop=1.0, squash=True)


def largest_geometry(settings: Settings, folder: FolderInfo) -> Geometry:
    """The images are decoded once, for whichever of `method.models` takes the largest."""
    found = []
    for name in settings.method.models or [settings.task.model]:
        task = with_model(settings.task, name)
        task = with_model(task, model_name(copy.replace(settings, task=task), folder))
        found.append(geometry(task, folder, weights_origin(task)))
    if len({each.channels for each in found}) > 1:
        raise HatchrunError(
            "method.models has models for grey and for colour images. Use one kind."
        )
    return max(found, key=lambda each: each.size)


def with_model(task: TaskSettings, name: str) -> TaskSettings:
    return copy.replace(task, model=name)


def _channels(model: str) -> int:
    """Grey only for the user's own model, if its first convolution is."""
    if not catalog.is_custom(model):
        return 3
    with seeded(0):
        layers = catalog.build(model, 2, 0, 0).modules()
    channels = next((m.in_channels for m in layers if isinstance(m, nn.Conv2d)), 3) or 3
    if channels not in (1, 3):
        raise HatchrunError(f"{model} reads {channels} channels; images have 1 or 3.")
    return channels
