"""Reading the tensors in a `torch.save` file without running anything that it names."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

STORAGES = {"Float": torch.float32, "Double": torch.float64, "Half": torch.float16}
STORAGES |= {"BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32}
STORAGES |= {"Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool}


class Placeholder(dict[Any, Any]):
    """Stands in for any pickled object. It stores the items and attributes, and runs no code."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *_: Any, **__: Any) -> Placeholder:
        return Placeholder()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, _: Any) -> None:
        pass

    append = add = extend


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        (index,) = (x for x in archive.namelist() if x.partition("/")[2] == "data.pkl")
        super().__init__(io.BytesIO(archive.read(index)))
        self.archive, self.folder = archive, index.partition("/")[0]
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        """A harmless substitute for the class or function that the pickle names.

        Each substitute is a new object, since a pickle can set attributes on what it is given.
        """
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *_: OrderedDict()
        if module in ("builtins", "__builtin__") and name == "set":
            return lambda items=(): list(items)
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return lambda data, offset, shape, strides, *_: _view(data, offset, shape, strides)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name.removesuffix("Storage") in STORAGES:
            return name.removesuffix("Storage")
        return type(name, (Placeholder,), {})

    def persistent_load(self, identity: Any) -> Tensor | None:
        _, kind, key, *_ = identity
        if not isinstance(kind, str):
            return None
        if key not in self.storages:
            data = bytearray(self.archive.read(f"{self.folder}/data/{key}"))
            empty = torch.empty(0, dtype=STORAGES[kind])
            self.storages[key] = torch.frombuffer(data, dtype=empty.dtype) if data else empty
        return self.storages[key]


def _view(data: Any, offset: int, shape: Any, strides: Any) -> Tensor | None:
    return data.as_strided(shape, strides, offset) if isinstance(data, Tensor) else None


def load_without_code(path: Path) -> Any:
    """The file's dicts, lists and tensors, with a `Placeholder` for every other object."""
    with zipfile.ZipFile(path) as archive:
        return _Unpickler(archive).load()
