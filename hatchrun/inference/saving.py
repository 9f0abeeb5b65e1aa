"""A saved ensemble: a JSON manifest and a safetensors file for each member."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from hatchrun import migrations
from hatchrun.inference.manifest import FORMAT_VERSION, Manifest
from hatchrun.settings import MAX_MEMBERS
from hatchrun.utils import checksummed
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, digest, write_json

MANIFEST_FILE = "manifest.json"
# What an ensemble may have beside its members.
DRAWS_FILE = "dropout-masks.safetensors"
TRUNK_FILE = "trunk.safetensors"
FEATURES_FILE = "features.safetensors"
SEEN_FILE = "seen.safetensors"


@contextmanager
def replacing(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yields a folder to fill. It replaces an ensemble that is already there, and nothing else."""
    folder = folder.resolve()
    numbered = (name(index) for name in (member_file, model_folder) for index in range(MAX_MEMBERS))
    ours = {MANIFEST_FILE, DRAWS_FILE, TRUNK_FILE, FEATURES_FILE, SEEN_FILE, *numbered}
    present = {file.name for file in [*folder.glob("*"), *folder.glob("model-*/*")]}
    present -= {".DS_Store", "Thumbs.db"}
    replaceable = not present or (member_file(0) in present and present <= ours)
    if folder.is_file() or folder == Path.cwd() or not replaceable:
        raise HatchrunError(f"Saving would replace {folder} and what is in it. Use a new folder.")
    with atomic(folder) as draft:
        yield draft
        values = json.loads(json.dumps(manifest.model_dump() | {"format_version": FORMAT_VERSION}))
        write_json(draft / MANIFEST_FILE, values | {"checksum": digest(values)})


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        inside = [str(found.parent) for found in sorted(folder.glob(f"**/{MANIFEST_FILE}"))[:1]]
        hint = f" Did you mean {inside[0]}?" if inside else ""
        raise HatchrunError(f"{folder} is not a saved ensemble: it has no {MANIFEST_FILE}.{hint}")
    try:
        values = json.loads(path.read_bytes())
        later = values["format_version"] > FORMAT_VERSION
        if not later:
            if migrations.has_checksum(values) and values.pop("checksum", "") != digest(values):
                raise ValueError("its checksum is wrong")
            return Manifest.model_validate(migrations.manifest(values))
    except ValidationError as error:
        fault = error.errors()[0]
        raise HatchrunError(f"{path} is damaged: {fault['loc'][0]}: {fault['msg']}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HatchrunError(f"{path} is damaged: {error}.") from error
    raise HatchrunError(f"{path} has format {values['format_version']}, from a later hatchrun.")


def read_tensors(path: Path) -> Tensors:
    if not path.is_file():
        raise HatchrunError(f"The ensemble is incomplete: {path} is missing.")
    return checksummed.read(path)[0]


def member_file(index: int) -> str:
    return f"member-{index + 1}.safetensors"


def model_folder(index: int) -> str:
    return f"model-{index + 1}"
