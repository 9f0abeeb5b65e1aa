"""Choosing the folder for a command's results, without ever writing over another's."""

import itertools
import json
import logging
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors
from filelock import FileLock, Timeout

from hatchrun.inference.saving import SEEN_FILE
from hatchrun.runfolder import RUN_FILE, read_run
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, file_digest, remove

log = logging.getLogger(__name__)

ENSEMBLE = "ensemble"  # in a run's folder
EARLIER = "earlier"  # the subfolder for results that a run had before
RESULTS = (
    "table?.csv",
    "table?.tex",
    "frontier.csv",
    "differences.csv",
    "shift.csv",
    "ood.csv",
    "report.html",
)


@contextmanager
def claimed(folder: Path, runs: Collection[str]) -> Iterator[None]:
    """Lock the folder, provided that all the results in it are among `runs`."""
    folder.mkdir(parents=True, exist_ok=True)
    _check_holds_only(folder, runs)  # before the lock's file is made in somebody else's folder
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise HatchrunError(f"Another command is writing to output_dir={folder}.") from error
    with lock:
        _check_holds_only(folder, runs)  # another command may have finished meanwhile
        yield


def _check_holds_only(folder: Path, runs: Collection[str]) -> None:
    found = [file.parent for file in folder.glob(f"[!.]*/{RUN_FILE}")]
    others = [path for path in found if path.name not in runs]
    if not any((folder / name).is_dir() for name in runs):
        others += [file for pattern in RESULTS for file in folder.glob(pattern)]
    if others:
        raise HatchrunError(
            f"output_dir={folder} holds other results, such as {others[0].name}. Choose another "
            "folder; stored networks will not be trained again."
        )


@contextmanager
def preserving(run_folder: Path) -> Iterator[None]:
    """Let the block write a run's folder, without losing a different result that it holds.

    The same command can give another result: on another machine, after an upgrade, or on data that
    a Dataset draws at random. So the results themselves are compared, and not their names.
    """
    if not (run_folder / ENSEMBLE).is_dir():
        yield
        return
    names = (run_folder.parent / EARLIER / f"{run_folder.name}-{n}" for n in itertools.count(1))
    earlier = next(path for path in names if not path.exists())
    with atomic(earlier) as draft:
        shutil.copytree(run_folder, draft, symlinks=True)
    try:
        yield
    except BaseException:
        with atomic(run_folder) as draft:  # the new result is incomplete, so put the old one back
            earlier.rename(draft)
        raise
    if _result(earlier).items() <= _result(run_folder).items():
        remove(earlier)
        with suppress(OSError):  # it holds other results
            earlier.parent.rmdir()
    else:
        log.warning(f"{run_folder} held a different result, which is now in {earlier}.")


def _result(run_folder: Path) -> dict[str, object]:
    """The checksums of the ensemble's files, and its scores. What is damaged is left out."""
    found: dict[str, object] = {}
    for file in (run_folder / ENSEMBLE).rglob("[!.]*.*"):
        name = file.relative_to(run_folder).as_posix()
        if file.name == SEEN_FILE:  # it names folders, which may be temporary ones
            continue
        if file.suffix == ".safetensors":  # its header's order varies, so its bytes do too
            with suppress(safetensors.SafetensorError), safetensors.safe_open(file, "pt") as opened:
                found[name] = opened.metadata()
        elif file.is_file():
            found[name] = file_digest(file)
    with suppress(HatchrunError):
        found["scores"] = json.dumps(read_run(run_folder).scores)  # as text, NaN equals NaN
    return found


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
