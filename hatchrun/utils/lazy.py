"""Sequences whose items are made only when they are read, to save memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Lazy[T](Sequence[T]):
    make: Callable[[Any], T]
    sources: Sequence[Any]

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: Any) -> Any:
        return self.make(self.sources[index])


@dataclass(frozen=True)
class LazyRows:
    """An array whose rows are converted only when they are read."""

    convert: Callable[[Any], np.ndarray]
    source: Any  # an array or a tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self[:1].shape[1:]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.convert(self.source[rows])
