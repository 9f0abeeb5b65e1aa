"""A sequence whose items are made only when they are read, to save memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Lazy[T](Sequence[T]):
    make: Callable[[Any], T]
    sources: Sequence[Any]

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: Any) -> Any:
        return self.make(self.sources[index])
