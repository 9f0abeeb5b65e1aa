"""The error that users are meant to read."""

import difflib
import logging
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache

# For each setting that the current caller passes as a Python argument, that argument's name.
ARGUMENTS: ContextVar[dict[str, str] | None] = ContextVar("ARGUMENTS", default=None)
# PyTorch's CPU allocator, cuBLAS and cuDNN have no exception class for running out of memory, so
# their errors are recognised by these words.
OUT_OF_MEMORY = (
    *("can't allocate memory", "out of memory", "not enough memory", "bad_alloc"),
    *("STATUS_ALLOC_FAILED", "ALLOCATION_FAILED", "STATUS_NOT_INITIALIZED"),
    *("unable to find an engine", "Unable to find a valid cuDNN algorithm"),
)


class HatchrunError(ValueError):
    """A problem that the user can fix. Its message names the key or file, and the remedy."""


class TrainingError(HatchrunError):
    """A network failed, or a later step did, such as writing the results.

    `ensemble` has the members that did finish, calibrated, or is None.
    """

    def __init__(self, message: str, ensemble: object = None) -> None:
        super().__init__(message)
        self.ensemble = ensemble


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A question that offers the known name nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    return did_you_mean(word, names) or f"Choose from: {', '.join(names)}."


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)


@cache
def warn_once(log: logging.Logger, message: str) -> None:
    """Log a warning only once in this process, instead of once for every network."""
    log.warning(message)


def setting(key: str) -> str:
    """What a message calls a setting: `train.lr` on the command line, and `lr` in the library."""
    return (ARGUMENTS.get() or {}).get(key, key)
