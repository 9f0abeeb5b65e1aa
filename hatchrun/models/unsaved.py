"""The tensors that a model holds outside its state dict, on which its outputs may depend."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hatchrun.models.reinit import clone, seeded
from hatchrun.utils.checksummed import tensors_digest

type Values = Tensor | np.ndarray


def unsaved_tensors(model: nn.Module, *inputs: Tensor) -> list[Values]:
    """Buffers with `persistent=False`, and the tensors and arrays in plain attributes.

    An attribute that a forward pass on `inputs` replaces is left out. It is a result, such as the
    last attention map, and would give one model a new key each time.
    """
    if not (held := _held(model)):
        return []
    before = _held(copy := clone(model).eval())
    with suppress(Exception), seeded(0), torch.no_grad():  # a later check explains a failure
        copy(*(x.clone() for x in inputs))
    after = _held(copy)
    same = (key for key, x in before.items() if [*map(id, x)] == [*map(id, after.get(key, []))])
    return [values for key in same for values in held[key]]


def _held(model: nn.Module) -> dict[str, list[Values]]:
    saved = {id(x) for x in model.state_dict(keep_vars=True).values()}

    def is_unsaved(x: Any) -> bool:
        numbers = isinstance(x, np.ndarray) and x.dtype.kind in "biufc"
        return (numbers or isinstance(x, Tensor)) and id(x) not in saved

    found = {}
    for prefix, module in model.named_modules():
        attributes = {k: x for k, x in vars(module).items() if k != "_buffers"} | module._buffers
        for name, value in attributes.items():
            if tensors := list(filter(is_unsaved, tree_leaves(value))):
                found[f"{prefix}.{name}"] = tensors
    return found


def values_digest(values: Iterable[Values]) -> str:
    """A digest of tensors and arrays, in their order."""
    tensors: dict[str, Tensor] = {}
    for index, each in enumerate(values):
        x = each if isinstance(each, Tensor) else torch.from_numpy(np.array(each))
        if x.layout != torch.strided:  # as dense, a graph's adjacency matrix might not fit
            x = x.to_sparse_coo().coalesce()
            tensors[f"{index} indices"], x = x.indices(), x.values()
        tensors[str(index)] = x
    return tensors_digest(tensors)
