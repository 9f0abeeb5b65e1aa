"""Clearing what earlier reports left in a folder, without touching the user's own files."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from hatchrun.report.figures.canvas import creator
from hatchrun.runfolder.writers import remove_drafts
from hatchrun.utils.files import remove


def clear(directory: Path, tables: Collection[str], figures: Collection[str]) -> None:
    """Remove unfinished files, and the figures that hatchrun wrote other than `figures`.

    Call this before the page is rewritten, since it reads the previous page.
    """
    for names in (*(f"{name}.csv" for name in tables), "table?.tex", "report.html"):
        remove_drafts(directory, names)
    remove_drafts(directory / "figures", "*.pdf")
    # A figure without `creator` in its PDF is also hatchrun's if the previous page lists it.
    listed = []
    with suppress(OSError):
        page = (directory / "report.html").read_text(encoding="utf-8", errors="replace")
        listed = re.findall(r"<code>(figures/[\w-]+\.pdf)</code>", page)
    for file in directory.glob("figures/*.pdf"):
        if (name := f"figures/{file.name}") not in figures:
            with suppress(OSError):
                signature = "Matplotlib" if name in listed else creator(name)
                if signature.encode(errors="replace") in file.read_bytes():
                    remove(file)
