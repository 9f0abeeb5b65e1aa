"""Clearing what earlier reports left in a folder, without touching the user's own files."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from hatchrun.report.figures.canvas import creator
from hatchrun.runfolder.writers import remove_drafts
from hatchrun.utils.files import remove


def clear(directory: Path, tables: Collection[str], figures: Collection[str]) -> None:
    """Remove unfinished files, and the figures that hatchrun wrote other than `figures`."""
    for names in (*(f"{name}.csv" for name in tables), "table?.tex", "report.html"):
        remove_drafts(directory, names)
    remove_drafts(directory / "figures", "*.pdf")
    for file in directory.glob("figures/*.pdf"):
        if (name := f"figures/{file.name}") not in figures:
            with suppress(OSError):
                if creator(name).encode(errors="replace") in file.read_bytes():
                    remove(file)
