"""Architectures by name: built-in, torchvision's, timm's, and users' `module:function`."""

import re
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from torch import nn

from hatchrun.models.named_device import on_cpu
from hatchrun.models.zoo import dinov2
from hatchrun.models.zoo.builtin import BUILTIN
from hatchrun.models.zoo.custom import call_builder
from hatchrun.models.zoo.download_errors import explain_download
from hatchrun.utils.errors import HatchrunError, did_you_mean, is_out_of_memory, suggest

TIMM = "timm/"
DINOV2 = "dinov2"
# These have auxiliary heads for training, and their weights expect inputs between -1 and 1.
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
    # A vision transformer's patch size; it ignores pixels beyond the last whole patch.
    patch: int = 1


def is_custom(name: str) -> bool:
    return ":" in name and not name.startswith(TIMM)


def is_published(name: str) -> bool:
    return name not in BUILTIN and not is_custom(name)


def names_weights(name: str) -> bool:
    """Whether a name has a weights tag, as `resnet18.DEFAULT` and `timm/resnet18.a1_in1k` do."""
    return name == DINOV2 or (is_published(name) and "." in name)


def build(name: str, classes: int, channels: int, size: int, **options: Any) -> nn.Module:
    """A network with random weights, drawn from the global generator.

    A `size` of 0 means the architecture's default input size. `options` are for `DinoV2`.
    """
    if name in BUILTIN:
        return BUILTIN[name](classes, channels, size)
    if is_custom(name):
        return on_cpu(call_builder(name, classes))
    if name == DINOV2 or name.startswith(TIMM):
        return _from_timm(name, classes, size, pretrained=False, **options)
    architecture = name.partition(".")[0]
    options = {"num_classes": classes}
    if architecture in INCEPTIONS:
        options |= {"aux_logits": False, "init_weights": False}
    if architecture.startswith("vit_"):  # its position embeddings are for one size
        options["image_size"] = size or preprocessing(name).size
    return _torchvision(name).get_model(architecture, **options)


def pretrained(name: str, classes: int, size: int = 0) -> nn.Module:
    """A network with its published weights, downloaded on first use, and a new last layer."""
    try:
        if name == DINOV2 or name.startswith(TIMM):
            return _from_timm(name, classes, size, pretrained=True)
        # Build the model to get the weights, since its builder renames the keys of older files.
        source = _torchvision(name).get_model(name.partition(".")[0], weights=_weights(name))
    except HatchrunError:
        raise
    except Exception as error:  # the HTTP libraries raise many kinds of exception
        if is_out_of_memory(error):
            raise
        raise HatchrunError(explain_download(name, error)) from error
    model, weights = build(name, classes, 3, size), source.state_dict()
    if name.startswith("vit_"):
        from torchvision.models.vision_transformer import interpolate_embeddings

        weights = interpolate_embeddings(model.image_size, model.patch_size, weights)
    expected = model.state_dict()
    fitting = {k: v for k, v in weights.items() if k in expected and v.shape == expected[k].shape}
    model.load_state_dict(fitting, strict=False)
    return model


def _from_timm(name: str, classes: int, size: int, pretrained: bool, **options: Any) -> nn.Module:
    if name == DINOV2:
        vit = _from_timm(TIMM + dinov2.WEIGHTS, 0, size or dinov2.SIZE, pretrained)
        return dinov2.DinoV2(vit, classes, **options)
    timm, tag = _timm(name), name.removeprefix(TIMM)
    config = timm.models.get_pretrained_cfg(tag)
    if pretrained and not (config and config.has_weights):
        others = timm.list_pretrained()
        raise HatchrunError(
            f"timm has no pretrained weights for {tag}. Train it from scratch with "
            f"task.pretrained=false, or choose another model. {did_you_mean(tag, others)}".strip()
        )
    if tag == dinov2.WEIGHTS:
        options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{config.hf_hub_id}@{dinov2.REVISION}"}
    if config and config.fixed_input_size and size not in (0, config.input_size[-1]):
        options["img_size"] = size  # timm resamples the position embeddings
    return timm.create_model(tag, pretrained=pretrained, num_classes=classes, **options)


def preprocessing(name: str) -> Preprocessing:
    """The preprocessing that a published architecture's weights expect. Nothing is downloaded."""
    if name == DINOV2:
        return replace(preprocessing(TIMM + dinov2.WEIGHTS), size=dinov2.SIZE)
    patch = re.search(r"(?:patch|^vit_[blh]_)(\d+)", name)
    return replace(_published_preprocessing(name), patch=int(patch[1]) if patch else 1)


def _published_preprocessing(name: str) -> Preprocessing:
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
            f"module:function. {suggest(name, [*BUILTIN, DINOV2, *known])}"
        )
    return models


def _timm(name: str) -> ModuleType:
    import timm

    # Registered names only. timm would fetch and follow anything else, such as `hf-hub:...`.
    architecture = name.removeprefix(TIMM).partition(".")[0]
    if architecture not in timm.list_models() or ":" in name:
        raise HatchrunError(
            f"timm has no model {architecture}. {suggest(architecture, timm.list_models())}"
        )
    return timm
