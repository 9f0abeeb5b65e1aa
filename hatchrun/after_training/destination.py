"""The folder that a command writes. It never replaces anything."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, check_writable


def new_folder(path: str | os.PathLike[str] | None) -> Path | None:
    """The folder, if it is new or empty and can be written. Call it before any long work."""
    if path is None:
        return None
    folder = Path(path).expanduser()
    is_empty = folder.is_dir() and not any(folder.iterdir()) and not folder.samefile(Path.cwd())
    if folder.exists() and not is_empty:
        raise HatchrunError(f"{folder} exists already, and is left as it is. Name a new folder.")
    check_writable("--output-dir", folder)
    return folder


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft, which becomes `folder` once it is whole."""
    with atomic(folder.resolve()) as draft:
        draft.mkdir()
        yield draft
        new_folder(folder)  # another command may have taken it meanwhile
