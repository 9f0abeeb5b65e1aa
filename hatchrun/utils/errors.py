"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable
from contextvars import ContextVar

# The settings that the present caller gives as Python arguments.
ARGUMENTS: ContextVar[tuple[str, ...]] = ContextVar("ARGUMENTS", default=())


class HatchrunError(ValueError):
    """A problem that the user can fix. Its message names the key or file, and the remedy."""


class TrainingError(HatchrunError):
    """A network failed. `ensemble` has the members that did finish, calibrated, or is None."""

    def __init__(self, message: str, ensemble: object = None) -> None:
        super().__init__(message)
        self.ensemble = ensemble


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(word, names, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator has no exception class of its own, only these words."""
    words = ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def setting(key: str) -> str:
    """What a message calls a setting: `train.lr` on the command line, and `lr` in the library."""
    return key.rpartition(".")[2] if key in ARGUMENTS.get() else key
