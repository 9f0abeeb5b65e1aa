"""Clearing what earlier reports left in a folder, without touching the user's own files."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from hatchrun.report.figures.canvas import creator
from hatchrun.runfolder.writers import remove_drafts
from hatchrun.utils.files import remove


def clear(directory: Path, tables: Collection[str], figures: Collection[str]) -> None:
    """Remove drafts, and our figures other than `figures`. Call it before the page is rewritten."""
    for names in (*(f"{name}.csv" for name in tables), "table?.tex", "report.html"):
        remove_drafts(directory, names)
    remove_drafts(directory / "figures", "*.pdf")
    listed = []  # older releases did not mark their figures, but their page names them
    with suppress(OSError):
        page = (directory / "report.html").read_text(encoding="utf-8", errors="replace")
        listed = re.findall(r"<code>(figures/[\w-]+\.pdf)</code>", page)
    for file in directory.glob("figures/*.pdf"):
        if (name := f"figures/{file.name}") not in figures:
            with suppress(OSError):
                mark = "Matplotlib" if name in listed else creator(name)
                if mark.encode(errors="replace") in file.read_bytes():
                    remove(file)
