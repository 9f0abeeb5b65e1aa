"""Files of tensors and a JSON record, with a checksum over both, so that damage is noticed."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, remove

log = logging.getLogger(__name__)

type Tensors = dict[str, Tensor]

FORMAT = 1


class DamagedFile(HatchrunError):
    """A file whose contents have changed since it was written."""


def detached(tensors: Tensors) -> Tensors:
    """Contiguous copies on the CPU, with no memory in common, as safetensors requires."""
    memory_format = torch.contiguous_format
    return {
        k: v.detach().to("cpu", memory_format=memory_format, copy=True) for k, v in tensors.items()
    }


def write(path: Path, tensors: Tensors, record: dict[str, Any]) -> None:
    text = json.dumps(record)
    metadata = {"format": str(FORMAT), "record": text, "sha256": _checksum(tensors, text)}
    with atomic(path) as draft:
        # Python writes the bytes, so that a full disk raises OSError and the umask applies.
        draft.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: Path) -> tuple[Tensors, dict[str, Any]]:
    metadata, tensors = _open(path, with_tensors=True)
    if metadata["sha256"] != _checksum(tensors, metadata["record"]):
        raise DamagedFile(f"{path} is damaged: its checksum is wrong.")
    return tensors, json.loads(metadata["record"])


def peek(path: Path) -> dict[str, Any]:
    """Read only the JSON record, without verifying the checksum."""
    try:
        return json.loads(_open(path, with_tensors=False)[0]["record"])
    except json.JSONDecodeError as error:
        raise DamagedFile(f"{path} is damaged: {error}.") from error


def _open(path: Path, with_tensors: bool) -> tuple[dict[str, str], Tensors]:
    try:
        # By default the file would stay mapped while its tensors live. Windows could then neither
        # replace nor delete it.
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            metadata = {key: (file.metadata() or {})[key] for key in ("format", "record", "sha256")}
            version = int(metadata["format"])
            names = file.keys() if with_tensors else []
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged: {error}.") from error
    if version > FORMAT:
        raise HatchrunError(f"{path} has format {version}, from a later hatchrun. Upgrade.")
    return metadata, tensors


def _checksum(tensors: Tensors, text: str) -> str:
    checksum = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        checksum.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def tensors_digest(tensors: Tensors) -> str:
    return _checksum({name: value.detach().cpu() for name, value in tensors.items()}, "")[:20]


def read_or_discard(path: Path) -> tuple[Tensors, dict[str, Any]] | None:
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except DamagedFile as error:
        log.warning(f"{error} It will be made again.")
        remove(path)
        return None


def data_offset(path: Path) -> int:
    """Where the first tensor's bytes start: after the header's 8-byte length and the header."""
    with path.open("rb") as file:
        return 8 + int.from_bytes(file.read(8), "little")
