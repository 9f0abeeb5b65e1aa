"""Writing under `data_dir`: one process at a time, with plain messages when it cannot be done."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import DRAFT_SUFFIX, remove


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a message about `data_dir`."""
    try:
        yield
    except OSError as error:
        raise HatchrunError(
            f"Cannot write {path}: {error}. Set data_dir to a folder that you can write to and "
            "that has room."
        ) from error


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Lock `path`, and delete any half-written copy of it that a killed process left."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            for draft in path.parent.glob(f".{glob.escape(path.name)}.*{DRAFT_SUFFIX}"):
                remove(draft)
            yield


def require_space(folder: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise HatchrunError(
            f"{purpose} needs {size / 1e6:,.0f} MB, and {folder} has {free / 1e6:,.0f} MB free. "
            "Make room, or set data_dir to a larger disk."
        )
