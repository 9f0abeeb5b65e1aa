"""Ensemble methods. Each is a subclass of `Method`, in a file of this folder or of the user's."""

import copy
import importlib
import pkgutil
from dataclasses import replace

from hatchrun.methods import cross_fitting, default, user_method
from hatchrun.methods.base import Method
from hatchrun.methods.planner import Planner
from hatchrun.methods.spec import NetworkSpec, Plan
from hatchrun.settings import Settings, is_user_method
from hatchrun.utils.errors import HatchrunError, suggest

__all__ = ["METHODS", "Method", "NetworkSpec", "Plan", "Planner", "find", "plan", "with_defaults"]

METHODS: dict[str, type[Method]] = {
    value.name: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, type) and issubclass(value, Method) and value.name
}


def find(name: str) -> type[Method]:
    """What `method.name` stands for."""
    if is_user_method(name):
        return user_method.load(name)
    name = default.USUAL if name == default.AUTO else name
    if name not in METHODS:
        raise HatchrunError(
            f"There is no method {name}. {suggest(name, METHODS)} Name your own as FILE.py:Class."
        )
    return METHODS[name]


def with_defaults(settings: Settings) -> Settings:
    """With the values of the settings that its method brings."""
    method = user_method.with_defaults(find(settings.method.name), settings.method)
    return copy.replace(settings, method=method)


def plan(planner: Planner) -> Plan:
    kind = find(name := planner.settings.method.name)
    options = {key: planner.use(f"method.{key}") for key in kind.settings}
    # What it is tuned on determines the network too, so that goes into its key.
    method = kind(options | ({"held_out": planner.info.tuning} if kind.overrides("tune") else {}))
    if is_user_method(name):
        found = user_method.plan(replace(method, source=user_method.source_digest(name)), planner)
    else:
        found = method.plan(planner)
    found = planner.with_member_epochs(found)
    return cross_fitting.cross_fitted(found, planner.info.folds) if planner.info.folds else found
