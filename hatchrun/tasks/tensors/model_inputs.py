"""Trying a model on its first inputs, to find the types and shapes in which it takes them."""

from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hatchrun.data.tensors.arguments import ANY_LENGTH, Arguments, Input
from hatchrun.data.tensors.samples import Samples
from hatchrun.models.adapter import Adapter
from hatchrun.models.inspection import embeddings, evaluating
from hatchrun.models.reinit import clone, seeded
from hatchrun.models.trace import record
from hatchrun.utils.errors import HatchrunError


class _Caller(nn.Module):
    """Gives a copy of the model its inputs, each by position or by name."""

    def __init__(self, model: nn.Module, data: Samples, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = Adapter().install(clone(model).to(dtype))
        self.keywords = Arguments.of(model.forward).keywords_for(data.names)

    def forward(self, *inputs: Tensor) -> Any:
        named = {key: x for key, x in zip(self.keywords, inputs, strict=True) if key}
        return self.model(*inputs[: len(inputs) - len(named)], **named)


def accepts(model: nn.Module, data: Samples, types: list[torch.dtype], dtype: torch.dtype) -> bool:
    """Whether the model runs in `dtype`, on inputs of these types."""
    with suppress(Exception), seeded(0), evaluating(trial := _Caller(model, data, dtype)):
        trial(*_pair(data, types))
        return True
    return False


def _pair(data: Samples, types: list[torch.dtype]) -> tuple[Tensor, ...]:
    return tuple(x[:2].to(each, copy=True) for x, each in zip(data.inputs, types, strict=True))


def types(model: nn.Module, data: Samples, dtype: torch.dtype) -> list[torch.dtype]:
    """The type for each input. Whole numbers are values, unless the model takes them as indices."""
    values = [dtype] * len(data.inputs)
    indices = [dtype if x.is_floating_point() else torch.int64 for x in data.inputs]
    if indices == values:
        return values
    one_each = [[*values[:i], each, *values[i + 1 :]] for i, each in enumerate(indices)]
    choices = [indices, *one_each, values] if embeddings(model) else [values, indices]
    # A mask of floats means something else to attention than one of True and False.
    masks = [len(values) > 1 and x.dtype == torch.bool for x in data.inputs]
    with_masks = [
        [torch.bool if mask else each for mask, each in zip(masks, choice, strict=True)]
        for choice in choices * any(masks)
    ]
    return next((x for x in with_masks + choices if accepts(model, data, x, dtype)), choices[0])


def used_names(model: nn.Module, data: Samples, name: str) -> tuple[str, ...]:
    """The names of the data's inputs, without a dict's spare columns, such as an id.

    Those are what `**kwargs` accepts and the model never reads. In a tuple, an input that is never
    read shows that the items are out of place.
    """
    arguments, dtype = Arguments.of(model.forward), next(model.parameters()).dtype
    required = arguments.required
    if len(data.names) == 1 or set(data.names) <= set(required):
        return data.names
    caller, inputs = _Caller(model, data, dtype), _pair(data, types(model, data, dtype))
    traces = [record(caller, inputs, training=training) for training in (False, True)]
    if (error := traces[0].error) and not data.is_named:
        raise HatchrunError(
            f"The model fails when the items of {name} are its {', '.join(data.names)}: "
            f"{str(error).rstrip('.')}. To give it other inputs, name them in a dict."
        )
    nodes = zip(data.names, *(trace.graph.nodes for trace in traces), strict=False)
    unread = [key for key, *each in nodes if key not in required and not any(x.users for x in each)]
    if unread and not data.is_named:
        raise HatchrunError(
            f"An item of {name} would be the model's {unread[0]}, which it does not read. Give "
            "exactly the inputs and then the target, with no ids or weights, or use a dict."
        )
    spare = set() if error else set(unread) - set(arguments.keywords)
    return tuple(key for key in data.names if key not in spare)


def described(
    model: nn.Module, data: Samples, types: list[torch.dtype], dtype: torch.dtype
) -> tuple[Input, ...]:
    """`Adapter.inputs`, which is empty for one input that is given by position."""
    keywords = Arguments.of(model.forward).keywords_for(data.names)
    if keywords == [None]:
        return ()
    sequences = _sequences(model, data, types, dtype)
    padding, found = _padding(model, data, types, dtype, sequences), []
    for index, x in enumerate(data.inputs):
        shape = (ANY_LENGTH, *x.shape[2:]) if sequences[index] else tuple(x.shape[1:])
        kinds = types[index] == torch.int64, types[index] == torch.bool
        found.append(Input(shape, *kinds, keywords[index], padding.get(index)))
    return tuple(found)


def _padding(
    model: nn.Module,
    data: Samples,
    types: list[torch.dtype],
    dtype: torch.dtype,
    sequences: list[bool],
) -> dict[int, int]:
    """The input that marks padding, if there is one, and the value by which it does.

    That value at a step makes the model ignore what the other sequences hold there.
    """
    caller = _Caller(model, data, dtype)

    def reads_step(mask: int, value: int) -> bool:
        inputs = [x.to(each, copy=True) for x, each in zip(data.inputs, types, strict=True)]
        inputs[mask][:, 1] = value
        before = caller(*(x.clone() for x in inputs))
        for x in compress(inputs, sequences):
            x[:, 1] = x[:, 1].roll(1, 0)
        pairs = zip(tree_leaves(before), tree_leaves(caller(*inputs)), strict=True)
        # An output for each step, such as the hidden states, reads every step.
        return any(not a.equal(b) for a, b in pairs if torch.is_tensor(a) and a.ndim < 3)

    for index, x in compress(enumerate(data.inputs), sequences):
        if x.ndim == 2 and ((x == 0) | (x == 1)).all():
            with suppress(Exception), seeded(0), evaluating(caller):
                if (ignores_1 := reads_step(index, 0)) != reads_step(index, 1):
                    return {index: int(ignores_1)}
    return {}


def _sequences(
    model: nn.Module, data: Samples, types: list[torch.dtype], dtype: torch.dtype
) -> list[bool]:
    """Which inputs may have any length.

    They are those whose length differs between batches. If none does, they are the first indices
    or mask, and all inputs of their length, provided that the model also runs on shorter ones.
    """
    found = [len({shape[:1] for shape in each}) > 1 for each in zip(*data.shapes, strict=True)]
    pairs = zip(data.inputs, types, strict=True)
    lengths = [x.shape[1] for x, each in pairs if each == torch.int64 and x.ndim > 1]
    masks = [x.shape[1] for x in data.inputs if x.dtype == torch.bool and x.ndim == 2]
    lengths += masks
    if any(found) or not lengths or lengths[0] < 2:
        return found
    alike = [x.shape[1:2] == (lengths[0],) for x in data.inputs]
    shorter = [x[:, :-1] if cut else x for x, cut in zip(data.inputs, alike, strict=True)]
    return alike if accepts(model, replace(data, inputs=shorter), types, dtype) else found
