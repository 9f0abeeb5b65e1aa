"""The inputs that `--check` names: images, the rows of a table, or an array."""

import math
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from hatchrun.data import find_images
from hatchrun.data.tensors.conversion import as_tensor, check_finite, in_columns
from hatchrun.inference.manifest import Manifest
from hatchrun.utils.errors import HatchrunError


def read(paths: list[Path], manifest: Manifest) -> list[Path] | Tensor:
    """Image files for an ensemble that was trained on them, and otherwise one tensor."""
    if missing := [path for path in paths if not path.exists()]:
        raise HatchrunError(f"--check {missing[0]} does not exist.")
    if not manifest.geometry:
        return torch.cat([_tensor(path, manifest) for path in paths])
    if not (images := list(dict.fromkeys(find_images(paths)))):
        raise HatchrunError(f"There are no images in {', '.join(map(str, paths))}.")
    return images


def _tensor(path: Path, manifest: Manifest) -> Tensor:
    shape, suffix = manifest.input_shape, path.suffix.lower()
    if path.is_dir() or suffix not in (".npy", ".csv", ".tsv", ".txt", ".xlsx"):
        raise HatchrunError(
            f"This ensemble was trained on tensors, so --check takes a table (.csv or .xlsx) or "
            f"an array like {['N', *shape]} (.npy), not {path}."
        )
    try:
        values = np.load(path) if suffix == ".npy" else _table(path, manifest.columns)
    except (ValueError, IndexError, EOFError, BadZipFile) as error:
        raise HatchrunError(f"--check cannot read {path}: {str(error).strip()}") from error
    if values.shape[:1] == (0,):
        raise HatchrunError(f"{path} has no rows.")
    x = as_tensor(values, str(path))
    if [*x.shape[1:]] not in (shape, [math.prod(shape)]):
        raise HatchrunError(
            f"The ensemble takes inputs like {['N', *shape]}, but {path} holds {[*x.shape]}. "
            "It must have only the inputs, in the order that was trained on, without any labels."
        )
    check_finite(x, str(path))
    return x.reshape(-1, *shape)


def _table(path: Path, columns: list[str] | None) -> Any:
    """A DataFrame of the input columns. They are found by name, if the ensemble knows theirs."""
    import pandas as pd

    def cells(**options: Any) -> Any:
        if path.suffix.lower() == ".xlsx":
            return pd.read_excel(path, **options)
        with path.open(encoding="utf-8-sig") as file:
            separator = max(",;\t", key=file.readline().count)
        return pd.read_csv(path, sep=separator, **options)

    first = cells(header=None, nrows=1).iloc[0]
    names = first.dropna()
    # pandas numbers the columns if they have no names.
    is_numbered = len(names) > 1 and list(names) == list(range(len(names)))
    if not is_numbered and pd.to_numeric(names, errors="coerce").notna().all():
        return cells(header=None)
    table = cells().rename(columns=lambda name: str(name).strip())
    if columns and not is_numbered:
        return in_columns(table, columns, str(path))
    return table.loc[:, first.notna().to_numpy()]  # pandas writes its index without a name
