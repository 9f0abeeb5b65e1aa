"""Loading code that the user names as `module:name` or `file.py:name`, and reading its source."""

import ast
import importlib
import inspect
import sys
import sysconfig
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from hatchrun.utils.errors import HatchrunError, suggest
from hatchrun.utils.files import digest

LOADED: set[str] = set()  # the files and modules that the user has named
_PREFIX = "_user_"  # starts the name of each module that is loaded from a file
_trees: dict[ModuleType, tuple[object, ast.AST]] = {}


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn an error in the user's code into a message that says where it was raised."""
    try:
        yield
    except HatchrunError:
        raise
    except Exception as error:
        said = isinstance(error, ImportError | SyntaxError)
        where = "" if said else f" ({place_of(error)})"
        raise HatchrunError(f"{what}: {type(error).__name__}: {error}{where}") from error


def place_of(error: BaseException) -> str:
    """The last line of the user's code in the traceback, or else the line that raised the error."""
    frames = list(traceback.walk_tb(error.__traceback__))
    named = [x for x in frames if x[0].f_globals.get("__name__", "").startswith(_PREFIX)]
    frame, line = (named or frames)[-1]
    return f"{frame.f_code.co_filename}:{line}"


def attribute(name: str) -> Any:
    """The function or class that `module:name` or `file.py:name` refers to."""
    module, last = module_of(name), name.rpartition(":")[2]
    if not callable(found := getattr(module, last, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise HatchrunError(f"{name}: there is no {last}. {suggest(last, names)}")
    return found


def parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Whether each of the function's parameters is required, without `*args` and `**kwargs`."""
    # An annotation may name what only a type checker imports, so none is evaluated.
    found = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    named = (x for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return {x.name: x.default is x.empty for x in named}


def module_of(name: str) -> ModuleType:
    LOADED.add(where := name.rpartition(":")[0])
    if not where.endswith(".py"):
        _search_first(Path.cwd())
        return importlib.import_module(where)
    if not (file := Path(where).expanduser().resolve()).is_file():
        raise HatchrunError(f"The file {file} does not exist.")
    return _from_file(file, file.read_bytes())


def sources(modules: Iterable[ModuleType]) -> list[str]:
    """The source, without comments, of these modules and of the user's files that they import."""
    pending, trees = list(modules), dict[str, str]()
    while pending:
        module = pending.pop()
        if module.__name__ not in trees and _source_file(module):
            trees[module.__name__] = ast.unparse(_tree(module))
            pending += filter(_is_local, _imported(module))
    return sorted(trees.values())


@cache
def _from_file(file: Path, code: bytes) -> ModuleType:
    """Run a file as a module with a unique name, since two files in a sweep may both be `net.py`.

    The file is run again after an edit, and never from a cached `.pyc`.
    """
    _search_first(file.parent)
    module = ModuleType(f"{_PREFIX}{digest([str(file), code.hex()])}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    exec(compile(code, file, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)  # a worker could not import that name
    for other in filter(_is_local, _imported(module)):
        beside = file.with_name(f"{other.__name__}.py")
        if beside.is_file() and beside != _source_file(other):
            raise HatchrunError(
                f"{file} imports {beside.name}, but {other.__file__} is already loaded under that "
                "name. Run these in separate commands."
            )
    return module


def _tree(module: ModuleType) -> ast.AST:
    """The module's syntax tree, read when it is first asked for and again after a reload.

    Later edits to the file are ignored, because Python goes on running the code that it loaded.
    """
    if module not in _trees or _trees[module][0] is not module.__spec__:
        _trees[module] = module.__spec__, ast.parse(Path(str(module.__file__)).read_bytes())
    return _trees[module][1]


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _imported(module: ModuleType) -> Iterator[ModuleType]:
    for node in ast.walk(_tree(module)):
        names: list[str] = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), module.__package__)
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
