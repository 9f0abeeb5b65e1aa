"""Pickling users' objects, with any class or function that a script or a notebook defined."""

import io
import math
import pickle
from annotationlib import Format, get_annotations
from functools import partial
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle evaluates annotations, which may name what only a type checker imports.
        if isinstance(value, FunctionType):
            try:
                get_annotations(value)
            except NameError:
                value.__annotations__ = get_annotations(value, format=Format.STRING)
        return super().reducer_override(value)


class Portable(partial[Any]):
    """A `partial` that plain pickle can send, because it serialises itself with cloudpickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (dumps(partial(self.func, *self.args, **self.keywords)),)


def dumps(value: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def pickled_size(value: object) -> float:
    """About how many bytes `dumps` would give, or infinity if it would fail.

    Arrays are measured without being copied, since one may be mapped from a huge file.
    """
    arrays = {}

    class WithoutArrays(Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, np.ndarray | torch.Tensor):
                return None
            arrays[id(item)] = item
            return id(item)

    try:
        WithoutArrays(file := io.BytesIO()).dump(value)
        return file.tell() + sum(array.nbytes for array in arrays.values())
    except Exception:  # the user's own objects may raise anything
        return math.inf
