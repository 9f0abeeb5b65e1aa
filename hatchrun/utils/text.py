"""Counts and lists, as messages give them."""

from collections.abc import Sequence


def counted(count: int, noun: str = "image") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def abbreviate(names: Sequence[str], most: int = 10, between: str = ", ") -> str:
    """The start of a list, for a message."""
    more = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return between.join([*names[:most], *more])
