"""Hooks that give any model the same interface: one input tensor and one output tensor.

A model with hooks is still an instance of its class, with the same state dict.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hatchrun.data.tensors.arguments import Arguments, Input, shapes_at
from hatchrun.data.tensors.conversion import side_by_side

# The key of the hooks. PyTorch counts its keys from 0 in each process, so in a worker a new hook
# could take the key of one that came with the model.
HOOK_KEY = -1
MAIN_NAMES = ("logits", "logit", "out", "output", "pred", "prediction", "mean")


@dataclass(frozen=True)
class Adapter:
    """What is done before and after a model's `forward`, in this order. It is saved as JSON."""

    shift: tuple[float, ...] = ()  # with `scale`, standardises a table's columns
    scale: tuple[float, ...] = ()
    channels_first: bool = False  # the columns are axis C of [N, C, T], instead of the last axis
    # A model with several inputs receives them concatenated into one tensor. This describes each.
    inputs: tuple[Input, ...] = ()
    # The main output's name or index, if the model returns a tuple, a dict or an object.
    part: str | None = None
    function: Literal["log", "logit", "sigmoid", "exp"] | None = None  # applied to the outputs
    eval_only: bool = False  # the model applies its own softmax or sigmoid only in eval mode
    logits: int | None = None  # reshape to [N, logits]. A single logit z becomes two: 0 and z.
    # With `output_shift`, converts a regression's outputs to the targets' units.
    output_scale: tuple[float, ...] = ()
    output_shift: tuple[float, ...] = ()

    def only_units(self) -> Adapter:
        """The adapter with only its input and output scaling and its input shapes.

        The model's weights depend on these fields. The others can be derived from the data again.
        """
        return replace(self, part=None, function=None, eval_only=False, logits=None)

    def install(self, model: nn.Module) -> nn.Module:
        """Put the hooks on `model`, in place of any other adapter's."""
        model._forward_pre_hooks.pop(HOOK_KEY, None)
        model._forward_hooks.pop(HOOK_KEY, None)
        if self != Adapter():
            model._forward_pre_hooks[HOOK_KEY] = self._before
            model._forward_pre_hooks_with_kwargs[HOOK_KEY] = True
            model._forward_hooks[HOOK_KEY] = self._after
        return model

    def _before(
        self, model: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        # Only a user who calls a member gives it named inputs, or whole numbers in place of the one
        # tensor. Such a call is already in the model's own form.
        is_direct = named or (len(self.inputs) > 1 and not inputs[0].is_floating_point())
        if not self.scale and (is_direct or not self.inputs):
            return inputs, named
        if named:
            names = Arguments.of(model.forward).given(self.inputs).trained_on[len(inputs) :]
            named = dict(named)
            inputs = (*inputs, *map(named.pop, names))
        x = side_by_side(inputs) if self.inputs else inputs[0]
        if self.scale:
            values = x.new_tensor([self.shift, self.scale])
            values = values[..., None] if self.channels_first else values
            x = (x - values[0]) / values[1]
        if not self.inputs:
            return (x, *inputs[1:]), named
        pairs = list(zip(self.inputs, self._separated(x), strict=True))
        named = named | {each.keyword: piece for each, piece in pairs if each.keyword}
        return tuple(piece for each, piece in pairs if not each.keyword), named

    def _separated(self, x: Tensor) -> list[Tensor]:
        if len(self.inputs) == 1:
            return [x]
        shapes, found = shapes_at(self.inputs, x.shape[1]), []
        pieces = x.split([math.prod(shape) for shape in shapes], 1)
        for each, shape, piece in zip(self.inputs, shapes, pieces, strict=True):
            piece = piece.long() if each.indices or each.mask else piece
            found.append((piece.bool() if each.mask else piece).reshape(-1, *shape).contiguous())
        return found

    def unpadded(self, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> Tensor | None:
        """[N, L] of whether a step is not padding, from the arguments that `forward` is given."""
        for index, each in enumerate(self.inputs):
            if each.padding is not None:
                return (named[each.keyword] if each.keyword else inputs[index]) != each.padding
        return None

    def _after(self, model: nn.Module, _: Any, output: Any) -> Any:
        if self.part is not None and not isinstance(output, Tensor):
            output = tensors_in(output)[self.part]
        if self.function and not (self.eval_only and model.training):
            output = apply(self.function, output)
        if self.output_scale:
            scale, shift = output.new_tensor([self.output_scale, self.output_shift])
            return output * scale + shift
        if self.logits:
            output = output.reshape(-1, self.logits)
        return torch.cat([torch.zeros_like(output), output], 1) if self.logits == 1 else output


def apply(function: str, x: Tensor) -> Tensor:
    """Apply a function in at least float32.

    "log" and "logit" stay finite even where a probability was rounded to 0 or 1.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if function not in ("log", "logit"):
        return getattr(x, function)()
    log = x.clamp(min=1e-30).log()
    return log if function == "log" else log - (1 - x).clamp(min=1e-8).log()


def adapter_of(model: nn.Module) -> Adapter | None:
    return getattr(model._forward_hooks.get(HOOK_KEY), "__self__", None)


def tensors_in(output: Any) -> dict[str, Tensor]:
    """The tensors in a tuple, a dict or an object, by name or index.

    Tensors with a usual name for a main output come first.
    """
    if isinstance(output, Mapping) or hasattr(output, "_asdict"):
        fields = dict(output if isinstance(output, Mapping) else output._asdict())
    elif isinstance(output, tuple | list):
        fields = dict(enumerate(output))
    else:
        fields = {"logits": getattr(output, "logits", None)} | getattr(output, "__dict__", {})
    names = [name for name in MAIN_NAMES if name in fields] + list(fields)
    return {str(x): fields[x] for x in names if isinstance(fields[x], Tensor) and fields[x].ndim}
