"""Ensemble methods. A new one is a subclass of `Method`, in a file of this folder."""

import importlib
import pkgutil

from hatchrun.methods.base import Method
from hatchrun.methods.planner import Planner
from hatchrun.methods.spec import NetworkSpec, Plan
from hatchrun.utils.errors import HatchrunError, suggest

__all__ = ["METHODS", "Method", "NetworkSpec", "Plan", "Planner", "plan"]

METHODS: dict[str, type[Method]] = {
    value.name: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, type) and issubclass(value, Method) and value.name
}


def plan(planner: Planner) -> Plan:
    name = planner.settings.method.name
    if name not in METHODS:
        raise HatchrunError(f"There is no method {name}. {suggest(name, METHODS)}")
    options = {key: planner.use(f"method.{key}") for key in METHODS[name].settings}
    return METHODS[name](options).plan(planner)
