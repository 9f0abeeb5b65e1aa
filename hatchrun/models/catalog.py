"""Architectures by name: built-in, torchvision's, timm's, and users' `module:function`."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from hatchrun.models.builtin import BUILTIN
from hatchrun.models.custom import call_builder
from hatchrun.utils.errors import HatchrunError, suggest

TIMM = "timm/"
# These have side heads for training, and their weights expect inputs between -1 and 1.
INCEPTIONS = ("googlenet", "inception_v3")


@dataclass(frozen=True)
class Preprocessing:
    """What a published architecture expects."""

    size: int
    crop: float
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    squash: bool = False


def is_custom(name: str) -> bool:
    return ":" in name and not name.startswith(TIMM)


def is_published(name: str) -> bool:
    return name not in BUILTIN and not is_custom(name)


def names_weights(name: str) -> bool:
    """Whether a name has a weights tag, as `resnet18.DEFAULT` and `timm/resnet18.a1_in1k` do."""
    return is_published(name) and "." in name


def build(name: str, classes: int, channels: int, size: int) -> nn.Module:
    """A network with random weights, drawn from the global generator."""
    if name in BUILTIN:
        return BUILTIN[name](classes, channels, size)
    if is_custom(name):
        return call_builder(name, classes)
    if name.startswith(TIMM):
        return _timm(name).create_model(name.removeprefix(TIMM), num_classes=classes)
    architecture = name.partition(".")[0]
    options = {"aux_logits": False, "init_weights": False} if architecture in INCEPTIONS else {}
    return _torchvision(name).get_model(architecture, num_classes=classes, **options)


def pretrained(name: str, classes: int) -> nn.Module:
    """A network with its published weights, downloaded on first use, and a new last layer."""
    try:
        if name.startswith(TIMM):
            tag = name.removeprefix(TIMM)
            return _timm(name).create_model(tag, pretrained=True, num_classes=classes)
        source = _torchvision(name).get_model(name.partition(".")[0], weights=_weights(name))
    except (OSError, RuntimeError) as error:
        raise HatchrunError(
            f"Could not get the weights of task.model={name}: {error}. "
            "Check the network, or train from scratch with task.pretrained=false."
        ) from error
    model = build(name, classes, 3, 0)
    own = model.state_dict()
    fitting = {k: v for k, v in source.state_dict().items() if k in own and v.shape == own[k].shape}
    model.load_state_dict(fitting, strict=False)
    return model


def preprocessing(name: str) -> Preprocessing:
    """Of a published architecture's weights. Nothing is downloaded."""
    if name.startswith(TIMM):
        try:
            config = _timm(name).models.get_pretrained_cfg(name.removeprefix(TIMM))
        except RuntimeError as error:
            raise HatchrunError(f"task.model={name}: {error}") from error
        size, crop = config.input_size[-1], min(1.0, config.crop_pct)
        squash = config.crop_mode == "squash"
        return Preprocessing(size, crop, config.interpolation, config.mean, config.std, squash)
    steps = _weights(name).transforms()
    size = steps.crop_size[0]
    crop, interpolation = size / steps.resize_size[0], steps.interpolation.value
    if name.partition(".")[0] in INCEPTIONS:
        return Preprocessing(size, crop, interpolation, (0.5,) * 3, (0.5,) * 3)
    return Preprocessing(size, crop, interpolation, tuple(steps.mean), tuple(steps.std))


def _weights(name: str) -> Any:
    architecture, _, tag = name.partition(".")
    choices = _torchvision(name).get_model_weights(architecture).__members__
    if tag and tag not in choices:
        raise HatchrunError(
            f"torchvision's {architecture} has no weights named {tag}. {suggest(tag, choices)} "
            f"If they are timm's, use {TIMM}{name}."
        )
    return choices[tag or "DEFAULT"]


def _torchvision(name: str) -> ModuleType:
    from torchvision import models

    known = models.list_models(models)
    if name.partition(".")[0] not in known:
        raise HatchrunError(
            f"task.model={name} is not a built-in or torchvision network, timm/NAME or "
            f"module:function. {suggest(name, [*BUILTIN, *known])}"
        )
    return models


def _timm(name: str) -> ModuleType:
    try:
        import timm
    except ImportError as error:
        raise HatchrunError(f"task.model={name} needs timm: pip install timm") from error
    # Registered names only. timm would fetch and follow anything else, such as `hf-hub:...`.
    architecture = name.removeprefix(TIMM).partition(".")[0]
    if architecture not in timm.list_models() or ":" in name:
        raise HatchrunError(
            f"timm has no model {architecture}. {suggest(architecture, timm.list_models())}"
        )
    return timm
