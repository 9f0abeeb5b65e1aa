"""Fetching and unpacking published archives."""

import gzip
import http.client
import shutil
import tarfile
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

from hatchrun.data.disk import require_space, sole_writer
from hatchrun.data.images.scan import subfolders
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, file_digest

TIMEOUT = 30  # seconds of silence from the server


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def provide(target: Path, archive: Archive) -> None:
    """Make sure that `target` exists: unpack the archive beside it, downloading that if needed."""
    if target.exists():
        return
    with sole_writer(target):
        if not target.exists():
            _unpack(fetch(archive, target.parent), target)


def fetch(archive: Archive, folder: Path) -> Path:
    """The archive's file in `folder`, with the right checksum."""
    path = folder / archive.name
    with sole_writer(path):
        if path.exists():
            verify(path, archive.md5, f"Delete it, and it is downloaded again from {archive.url}.")
            return path
        with atomic(path) as draft:
            try:
                _download(archive.url, draft)
            except (OSError, http.client.HTTPException) as error:
                raise _failed(archive, path, str(error)) from error
            if (found := file_digest(draft, "md5")) != archive.md5:
                raise _failed(archive, path, f"what arrived is damaged (its md5 is {found})")
    return path


def verify(path: Path, md5: str, remedy: str) -> None:
    if not path.is_file():
        raise HatchrunError(f"{path} is missing. {remedy}")
    if (found := file_digest(path, "md5")) != md5:
        raise HatchrunError(f"{path} is damaged: its md5 is {found}, not {md5}. {remedy}")


def _failed(archive: Archive, path: Path, cause: str) -> HatchrunError:
    return HatchrunError(
        f"Cannot download {archive.url}: {cause}. Try again, or get the file (md5 {archive.md5}) "
        f"another way and put it at {path.absolute()}."
    )


def _download(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT) as response, path.open("wb") as file:
        size = response.length
        require_space(path.parent, size or 0, f"Downloading {url}")
        shown = {"desc": url.rpartition("/")[2], "leave": True, "disable": False}
        with Bar.wrapattr(response, "read", size, True, **shown) as counted:
            shutil.copyfileobj(counted, file)
        if response.length:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def _unpack(file: Path, target: Path) -> None:
    """Unpack the archive as `target`, without the archive's own top folder."""
    require_space(target.parent, file.stat().st_size, f"Unpacking {file.name}")
    with atomic(target) as draft:
        if file.name == f"{target.name}.gz":
            draft.write_bytes(gzip.decompress(file.read_bytes()))
            return
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                zipped.extractall(draft)
        else:
            with tarfile.open(file) as tarred:
                tarred.extractall(draft)
        if len(tops := subfolders(draft)) == 1:
            # Rename it first, in case it holds a child with the same name as itself.
            top = tops[0].rename(draft / ".top")
            for child in list(top.iterdir()):
                child.rename(draft / child.name)
            top.rmdir()
