"""An architecture as JSON, from which it can be built again without running the user's code."""

import json
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.models.adapter import Adapter, adapter_of
from hatchrun.models.inspection import evaluating
from hatchrun.models.reinit import seeded
from hatchrun.models.zoo import catalog
from hatchrun.utils import user_code
from hatchrun.utils.errors import HatchrunError

type Description = dict[str, Any]


def named(name: str, classes: int, channels: int, size: int) -> Description:
    if catalog.is_custom(name):
        return {"custom": name.rpartition(":")[2]}
    options = {"summarises": True} if name == catalog.DINOV2 else {}
    return {"name": name, "classes": classes, "channels": channels, "size": size} | options


def describe(model: nn.Module, example: Tensor) -> Description:
    """A description whose rebuilt model gives the same outputs, or else just the class's name."""
    adapter = adapter_of(model) or Adapter()
    with evaluating(model), seeded(0):
        expected = model(example)
        for description in _guesses(model, adapter.logits or expected.numel() // len(example)):
            try:
                twin = rebuild(json.loads(json.dumps(description))).to(expected.dtype).eval()
                adapter.install(twin).load_state_dict(model.state_dict())
                if repr(twin) == repr(model) and torch.allclose(twin(example), expected, atol=1e-5):
                    return description
            except HatchrunError, RuntimeError, TypeError, AssertionError:
                continue
    return {"custom": type(model).__name__}


def rebuild(description: Description) -> nn.Module:
    """Build the described model.

    Only torch.nn's layers and registered architectures are allowed.
    """
    with seeded(0):
        if "name" in description and not catalog.is_custom(description["name"]):
            return catalog.build(**description)
        if "children" in description:
            children = description["children"].items()
            return nn.Sequential(OrderedDict((name, rebuild(child)) for name, child in children))
        layer = getattr(nn, description.get("layer", ""), None)
        if isinstance(layer, type) and issubclass(layer, nn.Module):
            values = description["arguments"].items()
            return layer(**{k: tuple(v) if isinstance(v, list) else v for k, v in values})
    raise HatchrunError(
        f"This ensemble's members are of a custom class, {description.get('custom')}, and opening "
        "an ensemble never runs code that it names. Pass the model: hatchrun.load(path, "
        "model=...), or --model module:function."
    )


def _guesses(model: nn.Module, classes: int) -> Iterator[Description]:
    home = type(model).__module__
    if home.startswith("torch.nn."):
        yield _layers(model)
    elif home.startswith("timm."):
        architecture = getattr(model, "pretrained_cfg", {}).get("architecture")
        yield named(f"{catalog.TIMM}{architecture}", classes, 3, 0)
    elif home.startswith("torchvision.models."):
        size = sum(parameter.numel() for parameter in model.parameters())
        zoo = sys.modules["torchvision.models"]
        family = [x for x in zoo.list_models(zoo) if zoo.get_model_builder(x).__module__ == home]

        def mismatch(name: str) -> int:
            return abs(zoo.get_model_weights(name).DEFAULT.meta["num_params"] - size)

        side = getattr(model, "image_size", 0)  # only vision transformers have it
        yield from (named(name, classes, 3, side) for name in sorted(family, key=mismatch)[:3])


def _layers(module: nn.Module) -> Description:
    if type(module) is nn.Sequential:
        # Unlike `named_children`, this lists a layer each time that it is used.
        return {
            "children": {name: _layers(x) for name, x in module._modules.items() if x is not None}
        }
    names = set(user_code.parameters(type(module))) - {"device", "dtype"}
    arguments = {name: getattr(module, name) for name in sorted(names) if hasattr(module, name)}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return {"layer": type(module).__name__, "arguments": arguments}
