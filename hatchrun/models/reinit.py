"""Copies of a model, as it is or with fresh weights."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.utils.errors import HatchrunError


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generator inside the block, and restore the caller's random state after it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def clone(model: nn.Module) -> nn.Module:
    """A deep copy. Unlike `deepcopy`, it accepts attributes that have a gradient history."""
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    for buffer in filter(nn.parameter.is_lazy, model.buffers()):  # deepcopy fails on these
        memo[id(buffer)] = nn.parameter.UninitializedBuffer()
    return copy.deepcopy(model, memo)


def copy_of(model: nn.Module, seed: int) -> nn.Module:
    """A builder that ignores its seed, for a model whose weights are already given."""
    return clone(model)


def with_module(model: nn.Module, name: str, module: nn.Module) -> nn.Module:
    """A view of `model` with one submodule replaced. The two share all their other weights."""
    if not name:
        return module
    child, _, rest = name.partition(".")
    view = copy.copy(model)
    view._modules = model._modules | {child: with_module(model.get_submodule(child), rest, module)}
    return view


def view_of(model: nn.Module) -> nn.Module:
    """A view with separate module objects and hooks, but with the same tensors as `model`."""

    @cache
    def view(module: nn.Module | None) -> Any:
        if module is None:
            return None
        made, values = object.__new__(type(module)), vars(module)
        hooks = {k: x.copy() for k, x in values.items() if "_hooks" in k and isinstance(x, dict)}
        children = {name: view(child) for name, child in module._modules.items()}
        vars(made).update(values | hooks, _modules=children)
        return made

    return view(model)


def check_shaped(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise HatchrunError("The model's lazy layers have no shape yet. Call it once first.")


def reinitialise(model: nn.Module, seed: int, *, strict: bool = True) -> nn.Module:
    """A copy of `model` in which every module has reset its own parameters and statistics.

    Tied weights stay tied, and frozen parameters keep their values, as do the statistics of a
    frozen BatchNorm. A trainable parameter that no module resets is an error, or with
    `strict=False` keeps its value with a warning.
    """
    check_shaped(model)
    fresh = clone(model)
    parameters = dict(fresh.named_parameters())
    tensors: list[Tensor] = [*parameters.values(), *fresh.buffers()]
    # Drawn on the CPU, in float32 and in the default memory format, so that a seed means the
    # same anywhere.
    originals = [tensor.data for tensor in tensors]
    for tensor in tensors:
        tensor.data = tensor.data.cpu().contiguous()
    to_restore = [(tensor, tensor.detach().clone()) for tensor in _frozen(fresh)]
    trainable = {name: value for name, value in parameters.items() if value.requires_grad}
    with seeded(seed), torch.no_grad():
        for parameter in trainable.values():
            if parameter.dtype == torch.float64:
                parameter.data = parameter.data.float()
            parameter.fill_(torch.nan)  # whatever is still NaN afterwards was not reset
        _reset(fresh, set())
        missed = [name for name, value in fresh.named_parameters() if value.isnan().any()]
        if missed:
            message = f"No reset_parameters method resets {', '.join(missed)}."
            if strict:
                raise HatchrunError(f"{message} Give their module one, or pass strict=False.")
            warnings.warn(f"{message} They keep their values.", stacklevel=2)
        to_restore += [(fresh.get_parameter(name), model.get_parameter(name)) for name in missed]
        # Spectral norm computed its buffers from the NaN-filled weight, so restore those too.
        to_restore += [
            (x, model.get_buffer(name)) for name, x in fresh.named_buffers() if x.isnan().any()
        ]
        for tensor, value in to_restore:
            tensor.copy_(value)
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = torch.empty_like(original).copy_(tensor)
    return fresh


def is_frozen(module: nn.Module) -> bool:
    """Whether the module directly holds parameters, and none of them is trainable."""
    trainable = [parameter.requires_grad for parameter in module.parameters(recurse=False)]
    return bool(trainable) and not any(trainable)


def _frozen(model: nn.Module) -> list[Tensor]:
    """The frozen parameters, and the buffers of modules whose parameters are all frozen."""
    tensors: list[Tensor] = [x for x in model.parameters() if not x.requires_grad]
    for module in filter(is_frozen, model.modules()):
        tensors += module.buffers(recurse=False)
    return tensors


def _reset(module: nn.Module, done: set[nn.Module]) -> None:
    """Reset children before their parent, in the order of construction.

    The order matters: attention, for example, overrides the bias of its output projection.
    """
    done.add(module)
    for child in module.children():
        if child not in done:
            _reset(child, done)
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        reset()
