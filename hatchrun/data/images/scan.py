"""Finding image files and their classes. Paths are strings inside, for speed on large folders."""

import logging
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from hatchrun.data.images.decode import is_image
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

log = logging.getLogger(__name__)

JUNK = {
    "lost+found",
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
}
ANNOTATIONS = "val_annotations.txt"  # TinyImageNet's labels for val/images

NO_CLASS = ""  # where `files_by_class` puts the images that are in no class folder

# Called with the error for an unreadable folder, which is then skipped.
type ErrorHandler = Callable[[HatchrunError], None]


def find_images(paths: Iterable[Path], on_error: ErrorHandler | None = None) -> Iterator[Path]:
    """The images under each folder, sorted. A path that is not a folder is yielded unchanged."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from map(Path, walk(path, on_error))
        else:
            yield path


def labelled(folder: Path, classes: Sequence[str]) -> list[tuple[str, int]]:
    """Match the class folders to `classes` by name, and warn of any image that is left out."""
    found = files_by_class(folder)
    files = match_classes(found, classes)
    if not files:
        raise HatchrunError(
            f"{folder} has no images in a folder named after a class. "
            f"The classes are {abbreviate(classes)}."
        )
    if loose := found.pop(NO_CLASS, None):
        log.warning("Leaving out %d images that lie in %s, in no class folder", len(loose), folder)
    if extra := sorted(found.keys() - set(map(normalise, classes))):
        log.warning(
            "Leaving out classes in %s that are not trained on: %s", folder, abbreviate(extra)
        )
    return files


def match_classes(found: dict[str, list[str]], classes: Sequence[str]) -> list[tuple[str, int]]:
    return [
        (file, label)
        for label, name in enumerate(classes)
        for file in found.get(normalise(name), [])
    ]


def files_by_class(folder: Path) -> dict[str, list[str]]:
    """The images of each class that has any. A class is a folder directly under `folder`."""
    annotated = _annotations(folder / ANNOTATIONS)
    prefix = os.path.join(folder, "")  # noqa: PTH118 (a Path drops the closing separator)
    found: dict[str, list[str]] = {}
    for file in walk(folder):
        top, _, below = file.removeprefix(prefix).partition(os.sep)
        name = annotated.get(file.rpartition(os.sep)[2], top if below else NO_CLASS)
        found.setdefault(normalise(name), []).append(file)
    return found


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(str(folder)) if _is_folder(entry)]


def has_images(folder: Path) -> bool:
    return any(walk(folder))


def walk(folder: Path, on_error: ErrorHandler | None = None) -> Iterator[str]:
    """Every image under `folder`, sorted. Links are followed unless they form a loop."""
    return _walk(str(folder), (folder.resolve(), folder.absolute().parent.resolve()), on_error)


def _walk(folder: str, above: tuple[Path, ...], on_error: ErrorHandler | None) -> Iterator[str]:
    try:
        entries = _entries(folder)
    except HatchrunError as error:
        if on_error is None:
            raise
        on_error(error)
        return
    for entry in entries:
        if _is_folder(entry):
            real = Path(entry).resolve()
            if not any(place.is_relative_to(real) for place in above):
                yield from _walk(entry.path, (*above, real), on_error)
        # A broken link is yielded, so that it gets reported. A pipe or a device is skipped, since
        # reading it would block.
        elif (entry.is_symlink() or entry.is_file()) and is_image(entry.path):
            yield entry.path


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `DirEntry.is_dir` raises on a link that points to itself.
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not e.name.startswith(".") and e.name not in JUNK]
    except OSError as error:
        raise HatchrunError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: normalise(entry.name))


def _annotations(file: Path) -> dict[str, str]:
    if not file.is_file():
        return {}
    rows = [line.split() for line in file.read_text("utf-8", "replace").splitlines()]
    if any(len(row) == 1 for row in rows):
        raise HatchrunError(f"Each line of {file} must give a file name and then its class.")
    return {row[0]: row[1] for row in rows if row}


def normalise(name: str) -> str:
    """Normalise accents, which macOS stores as separate characters and other systems do not."""
    return unicodedata.normalize("NFC", name)
