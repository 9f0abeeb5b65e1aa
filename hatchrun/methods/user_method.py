"""A user's own method, named as `file.py:Class` or `module:Class`."""

from collections.abc import Mapping
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from hatchrun.methods.base import Method
from hatchrun.methods.planner import Planner
from hatchrun.methods.spec import Plan
from hatchrun.settings import MethodSettings, unknown_key
from hatchrun.utils import user_code
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest


def load(name: str) -> type[Method]:
    with user_code.explained(f"Could not load the method {name}"):
        kind = user_code.attribute(name)
    if not (isinstance(kind, type) and issubclass(kind, Method) and kind.overrides("plan")):
        raise HatchrunError(f"{name} must be a subclass of hatchrun.methods.Method, with a `plan`.")
    return kind


def source_digest(name: str) -> str:
    """A digest of the class's name, and of the user's code that the class could be using."""
    if not (code := user_code.sources([user_code.module_of(name)])):
        raise HatchrunError(f"{name} has no source file, so edits would go unseen. Put it in one.")
    return digest([name.rpartition(":")[2], code])


def with_defaults(kind: type[Method], given: MethodSettings) -> MethodSettings:
    """Fill in the defaults of the method's settings.

    A given value is converted to the type of its default, unless the default is None.
    """
    defaults = kind.settings if isinstance(kind.settings, Mapping) else {}
    if missing := set(kind.settings) - {*defaults, *MethodSettings.model_fields}:
        raise HatchrunError(
            f"{kind.__name__}.settings must be a dict, with a default for {missing}."
        )
    for key in (given.model_extra or {}).keys() - defaults.keys():
        unknown = unknown_key(f"method.{key}", [f"method.{key}" for key in defaults])
        raise HatchrunError(f"{kind.__name__}: {unknown}")
    values = {}
    for key, default in defaults.items():
        value = getattr(given, key) if key in given.model_fields_set else default
        try:
            typed = value if default is None else TypeAdapter(type(default)).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "it should")
            raise HatchrunError(f"method.{key}={value} is not allowed: {reason}.") from error
        values[key] = typed
    return given.model_copy(update=values)


def plan(method: Method, planner: Planner) -> Plan:
    title = type(method).__name__
    with user_code.explained(f"{title}.plan failed"):
        found = method.plan(planner)
    if not isinstance(found, Plan):
        raise HatchrunError(f"{title}.plan must return a Plan, not a {type(found).__name__}.")
    if method.overrides("body", "member_outputs", "draw") and not found.samples:
        raise HatchrunError(
            f"{title} makes members from its networks' outputs, so its plan must say how many: "
            "Plan(networks, samples=...)."
        )
    if found.samples and not method.overrides("member_outputs"):
        raise HatchrunError(f"{title} plans samples, so it needs a `member_outputs` to make them.")
    assigned = any(type(spec.method) is type(method) for spec in found.networks.values())
    if not assigned and method.overrides(
        "build", "loss", "collect", "tune", "body", "member_outputs"
    ):
        return replace(found, members=[replace(spec, method=method) for spec in found.members])
    return found
