"""Choosing the folder for a command's results, without ever writing over another's."""

import itertools
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hatchrun.runfolder import RUN_FILE
from hatchrun.utils.errors import HatchrunError

RESULTS = (
    "table?.csv",
    "table?.tex",
    "frontier.csv",
    "differences.csv",
    "shift.csv",
    "ood.csv",
    "report.html",
)


def check_writable(key: str, folder: Path) -> None:
    """Try the folder, or the nearest one above it that exists. Nothing is left behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise HatchrunError(
            f"Cannot write to {key}={folder}: {error.strerror}. Choose another folder."
        ) from error


@contextmanager
def claimed(folder: Path, runs: Collection[str]) -> Iterator[None]:
    """Lock the folder, provided that all the results in it are among `runs`."""
    folder.mkdir(parents=True, exist_ok=True)
    others = [f.parent for f in folder.glob(f"*/{RUN_FILE}") if f.parent.name not in runs]
    if not any((folder / name).is_dir() for name in runs):
        others += [file for pattern in RESULTS for file in folder.glob(pattern)]
    if others:
        raise HatchrunError(
            f"output_dir={folder} holds other results, such as {others[0].name}. Choose another "
            "folder; stored networks will not be trained again."
        )
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise HatchrunError(f"Another command is writing to output_dir={folder}.") from error
    with lock:
        yield


def new_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for count in itertools.count(1):
        folder = Path("outputs", stamp if count == 1 else f"{stamp}_{count}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder
    raise AssertionError
