"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable


class HatchrunError(ValueError):
    """A fault the user can mend. Its message names the key or file, and the remedy."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(word, names, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."
