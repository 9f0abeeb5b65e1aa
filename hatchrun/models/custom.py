"""A user's own architecture, named as `module:function` or `file.py:function`."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

import cloudpickle
from torch import nn

from hatchrun.utils.errors import HatchrunError, suggest
from hatchrun.utils.files import digest


def call_builder(name: str, classes: int) -> nn.Module:
    """Call the function or class, with the number of classes if it takes that."""
    attribute = name.rpartition(":")[2]
    try:
        module = _module(name)
        if not callable(builder := getattr(module, attribute, None)):
            names = [key for key, value in vars(module).items() if callable(value)]
            raise HatchrunError(f"{name}: there is no {attribute}. {suggest(attribute, names)}")
        parameters = inspect.signature(builder).parameters
        named = [key for key in ("num_classes", "n_classes", "classes") if key in parameters]
        required = [p for p in parameters.values() if p.default is p.empty and "*" not in str(p)]
        model = builder(**{named[0]: classes}) if named else builder(*[classes][: len(required)])
    except HatchrunError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, ImportError) else f" ({place.filename}:{place.lineno})"
        raise HatchrunError(
            f"Could not build the model {name}: {type(error).__name__}: {error}{where}"
        ) from error
    if not isinstance(model, nn.Module):
        raise HatchrunError(f"{name} must return an nn.Module, not a {type(model).__name__}.")
    return model


def source_digest(model: nn.Module, *names: str) -> str:
    """A digest of the model's structure, and of the user's code that it could be using.

    `names` are its builders, as `module:function`. Comments in the code do not count.
    """
    classes = {type(module).__module__ for module in model.modules()} - {"__main__"}
    # An installed package counts only for the files that define the model's own classes.
    pending = [sys.modules[x] for x in classes & sys.modules.keys() if not x.startswith("torch.")]
    pending += map(_module, names)
    trees: dict[str, str] = {}
    while pending:
        module = pending.pop()
        if module.__name__ not in trees and (file := _source_file(module)):
            tree = ast.parse(file.read_bytes())
            trees[module.__name__] = ast.unparse(tree)
            pending += filter(_is_local, _imported(tree, module))
    return digest([sorted(trees.values()), _structure(model)])


def _structure(model: nn.Module) -> list[object]:
    """What was built, since the code may read its choices from a file or the environment."""

    def settings(module: nn.Module) -> list[str]:
        own = {} if type(module).__module__.startswith("torch.") else vars(module)
        plain = [f"{k}={x}" for k, x in own.items() if isinstance(x, int | float | str)]
        functions = [getattr(x, "__name__", "") for x in own.values() if inspect.isroutine(x)]
        return [
            type(module).__name__,
            re.sub("0x[0-9a-f]+", "", module.extra_repr()),
            *plain,
            *functions,
        ]

    return [*map(settings, model.modules()), [x.requires_grad for x in model.parameters()]]


def _module(name: str) -> ModuleType:
    where = name.rpartition(":")[0]
    if where.endswith(".py"):
        return _from_file(Path(where).expanduser().resolve())
    _search_first(Path.cwd())
    return importlib.import_module(where)


@cache
def _from_file(file: Path) -> ModuleType:
    """Under a name of its own, since two files in one sweep may both be `net.py`."""
    spec = importlib.util.spec_from_file_location(f"_model_{digest(str(file))}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise HatchrunError(f"The model's file {file} does not exist.")
    _search_first(file.parent)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # a worker could not import that name
    for other in filter(_is_local, _imported(ast.parse(file.read_bytes()), module)):
        beside = file.with_name(f"{other.__name__}.py")
        if beside.is_file() and beside != _source_file(other):
            raise HatchrunError(
                f"{file} imports {beside.name}, but {other.__file__} is already loaded under that "
                "name. Run these models in separate commands."
            )
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _imported(tree: ast.AST, module: ModuleType) -> Iterator[ModuleType]:
    for node in ast.walk(tree):
        names: list[str] = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.__package__
            )
            names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
        yield from (sys.modules[name] for name in names if name in sys.modules)


def _source_file(module: ModuleType) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _is_local(module: ModuleType) -> bool:
    file = _source_file(module)
    installed = file and (
        {"site-packages", "dist-packages"} & set(file.parts)
        or file.is_relative_to(sysconfig.get_path("stdlib"))
    )
    return bool(file and not installed and module.__name__.partition(".")[0] != "hatchrun")
