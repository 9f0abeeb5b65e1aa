"""A user's own architecture, named as `module:function` or `file.py:function`."""

import inspect
import re
import sys

from torch import nn

from hatchrun.utils import user_code
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest


def call_builder(name: str, classes: int) -> nn.Module:
    """Call the named function or class, with the number of classes if it accepts that."""
    with user_code.explained(f"Could not build the model {name}"):
        builder = user_code.attribute(name)
        parameters = user_code.parameters(builder)
        named = [key for key in ("num_classes", "n_classes", "classes") if key in parameters]
        required = sum(parameters.values())
        model = builder(**{named[0]: classes}) if named else builder(*[classes][:required])
    if not isinstance(model, nn.Module):
        raise HatchrunError(f"{name} must return an nn.Module, not a {type(model).__name__}.")
    return model


def source_digest(model: nn.Module, *names: str) -> str:
    """A digest of the model's structure, and of the user's code that it could be using.

    `names` are the model's builders, as `module:function`. Comments in the code do not count.
    """
    classes = {type(module).__module__ for module in model.modules()} - {"__main__"}
    # From an installed package, only the files that define the model's classes are included.
    modules = [sys.modules[x] for x in classes & sys.modules.keys() if not x.startswith("torch.")]
    modules += map(user_code.module_of, names)
    return digest([user_code.sources(modules), _structure(model)])


def _structure(model: nn.Module) -> list[object]:
    """The built modules and their settings.

    The source alone is not enough, since it may read its choices from a file or the environment.
    """

    def settings(module: nn.Module) -> list[str]:
        fields = {} if type(module).__module__.startswith("torch.") else vars(module)
        plain = [f"{k}={x}" for k, x in fields.items() if isinstance(x, int | float | str)]
        functions = [getattr(x, "__name__", "") for x in fields.values() if inspect.isroutine(x)]
        return [
            type(module).__name__,
            re.sub("0x[0-9a-f]+", "", module.extra_repr()),
            *plain,
            *functions,
        ]

    return [*map(settings, model.modules()), [x.requires_grad for x in model.parameters()]]
