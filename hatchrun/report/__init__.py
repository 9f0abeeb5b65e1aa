"""Pages, tables and figures: of runs, from their folders alone, and of `evaluate` and `explain`."""

from collections.abc import Sequence
from pathlib import Path


def build(directory: Path, runs: Sequence[Path] | None = None) -> str:
    """Report on `runs`, or on every finished run under `directory`, and write it there.

    Returns the summary for the terminal.
    """
    from hatchrun.report import sweep  # it loads pandas and matplotlib, which take a second

    return sweep.build(directory, runs)
