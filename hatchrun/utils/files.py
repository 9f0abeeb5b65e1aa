"""Writing files so that a crash or a full disk leaves the old state or the new, never half."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hatchrun.utils.errors import HatchrunError

DRAFT_SUFFIX = ".draft"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`. What is written there replaces `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_name(path)
    old = _draft_name(path)
    try:
        yield draft
        if draft.is_dir() and path.is_dir():  # a rename cannot replace a folder that has files
            path.replace(old)
        draft.replace(path)
    finally:
        if old.exists() and not path.exists():  # stopped between the two renames
            old.replace(path)
        remove(draft)
        remove(old)


def _draft_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")


def common_folder(files: Iterable[Path]) -> Path:
    """The innermost folder that holds all these files, as an absolute path."""
    return Path(os.path.commonpath([file.absolute().parent for file in files]))


def check_writable(key: str, folder: Path) -> None:
    """Try the folder, or the nearest one above it that exists. Nothing is left behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise HatchrunError(
            f"Cannot write to {key}={folder}: {error.strerror}. Choose another folder."
        ) from error


def remove(path: Path) -> None:
    """Delete a file or folder if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def escape_formula(cell: Any) -> Any:
    """Escape a CSV cell that a spreadsheet would run as a formula.

    Quoting does not prevent that.
    """
    is_formula = isinstance(cell, str) and re.match(r"(?![+-]?[\d.]*(e[+-]\d+)?$)[=+\-@\t\r]", cell)
    return f"'{cell}" if is_formula else cell


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def digest(value: Any) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def seed_from(value: Any) -> int:
    """A seed of 60 bits. Values that differ at all give unrelated random streams."""
    return int(digest(value)[:15], 16)
