"""Trying a user's model before it trains: an input alone must decide the model's output for it."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hatchrun.models.inspection import run_model
from hatchrun.models.reinit import clone, seeded
from hatchrun.models.trace import record
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.random_state import restoring_random_state

SAMPLES = 6  # that the model is tried on
RANDOM_TRIES = 100  # of a model that draws random numbers, since it may seldom act on them
# Outputs that differ by less than these fractions of their size differ only by rounding.
ROUNDING, COARSE_ROUNDING = 1e-5, 1e-2

type Results = list[tuple[str, Tensor]]


def check_predictions(model: nn.Module, x: Tensor) -> None:
    """Refuse a model that is random in eval mode, or that mixes the samples of a batch.

    Its calibration would not hold for the next call, and its labels would change between calls.
    `x` is a batch of different samples, and the model is known to run on two. It and the random
    state are left as they were.
    """
    x = x.contiguous()
    with restoring_random_state(), seeded(0), torch.no_grad():
        model = _with_all_paths_open(model).eval()
        state = _random_state()
        try:
            expected = run_model(model, x.clone())
        except HatchrunError as error:
            raise HatchrunError(
                f"{error} It ran on two samples, and fails on {len(x)}. If it keeps a state "
                "between calls or has a fixed batch size, let each call start from its input alone."
            ) from error
        is_random = _random_state() != state
        for _ in range(RANDOM_TRIES if is_random else 1):
            if _gap(run_model(model, x.clone()), expected) > ROUNDING:
                raise HatchrunError(_unrepeatable(model, x, is_random))
        if _mixes_samples(model, x, expected):
            raise HatchrunError(_mixed(model, x))


def _random_state() -> tuple[object, ...]:
    _, key, position, *_ = np.random.get_state()
    return (
        bytes(torch.get_rng_state().numpy()),
        random.getstate(),
        np.array(key).tobytes(),
        position,
    )


def _with_all_paths_open(model: nn.Module) -> nn.Module:
    """A copy without weights that start near 0, which hide the layers before them until trained."""
    model = clone(model)
    for weight in model.parameters():
        if weight.requires_grad and weight.numel() and weight.abs().max() < 1e-3:
            weight.normal_(std=0.1)
    return model


def _gap(found: Tensor, expected: Tensor) -> float:
    """The largest difference, as a fraction of the outputs' size."""
    if found.numel() != expected.numel():
        return torch.inf
    found, expected = (x.flatten().nan_to_num(0, 0, 0) for x in (found, expected))
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def _mixes_samples(model: nn.Module, x: Tensor, expected: Tensor) -> bool:
    """Whether the outputs change when the batch is halved, and each half is reversed."""
    if len(x) < 4:  # a model need not run on one sample
        x, expected = x.repeat_interleave(2, 0), run_model(model, x.repeat_interleave(2, 0))
    halves = [rows.flip(0) for rows in torch.arange(len(x)).chunk(2)]

    def gap(run: Callable[[Tensor], Tensor], whole: Tensor) -> float:
        return max(_gap(run(x[rows]), whole[rows]) for rows in halves)

    def in_float64(inputs: Tensor) -> Tensor:
        trace = record(precise, (inputs,), record_values=True, double=True)
        if trace.error:
            raise trace.error
        return trace.values[-1][1]

    if (coarse := gap(partial(run_model, model), expected)) <= ROUNDING:
        return False
    # Another batch size rounds differently, which a deep network can magnify. Float64 tells.
    precise = clone(model).double()
    try:
        return gap(in_float64, in_float64(x)) > ROUNDING
    except Exception:  # the model's own code may not run in float64
        return coarse > COARSE_ROUNDING


def _unrepeatable(model: nn.Module, x: Tensor, is_random: bool) -> str:
    first, tries = _results(model, x), range(RANDOM_TRIES if is_random else 1)
    places = (_first(first, _results(model, x), torch.any) for _ in tries)
    place = next(filter(None, places), None)
    if is_random:
        return (
            f"The model is random in eval mode{f', at {place}' if place else ''}, so its labels "
            "would change between calls. Draw random numbers only while `self.training`, as in "
            "F.dropout(x, p, training=self.training). To sample dropout, use the method mc_dropout."
        )
    return (
        "In eval mode, the model gives other outputs for the same inputs on a second call"
        f"{f', from {place} on' if place else ''}. It keeps a state between calls, or has its own "
        "random generator. Start each call afresh, and draw only while `self.training`."
    )


def _mixed(model: nn.Module, x: Tensor) -> str:
    # The two batches have one sample in common, in the same row. Until the samples are mixed, each
    # operation therefore gives some values that are equal in both.
    rows = torch.arange(len(x))
    others = torch.where(rows == len(x) // 2, rows, len(x) // 2)
    place = _first(_results(model, x), _results(model, x[others]), torch.all)
    return (
        "In eval mode, the model's output for a sample depends on the others in its batch"
        f"{f', from {place} on' if place else ''}. Compute along each sample's own axes. The usual "
        "causes are a recurrent or attention layer without batch_first=True, a mean or softmax "
        "over axis 0, and BatchNorm with track_running_stats=False."
    )


def _first(a: Results, b: Results, how_many: Callable[[Tensor], Tensor]) -> str | None:
    """The first operation of which any, or all, of the values differ between two runs."""
    for (place, x), (other, y) in zip(a, b, strict=False):
        if place != other:
            break
        if x.shape == y.shape and x.numel() and how_many(x.nan_to_num() != y.nan_to_num()):
            return place
    return None


def _results(model: nn.Module, x: Tensor) -> Results:
    """What each operation of a forward pass gives, with its name and its layer."""
    results: Results = []
    layers = ["forward"]

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
        ) -> Any:
            result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
            if "empty" not in name:
                tensors = (each for each in tree_leaves(result) if isinstance(each, Tensor))
                dense = (x for x in tensors if x.layout == torch.strided and not x.is_nested)
                results.extend((f"`{name}` in {layers[-1]}", each.clone()) for each in dense)
            return result

    def enter(name: str, module: nn.Module, _: Any) -> None:
        layers.append(f"the layer {name} ({type(module).__name__})")

    def leave(*_: Any) -> None:
        layers.pop()

    with ExitStack() as hooks:
        for name, module in list(model.named_modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        x = x.clone()
        with Watcher():
            run_model(model, x)
    return results
