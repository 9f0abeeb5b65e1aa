"""A saved ensemble: a JSON manifest and a safetensors file for each member."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from hatchrun import __version__
from hatchrun.data.images.arrays import Geometry
from hatchrun.data.images.scaling import Scaling
from hatchrun.methods import METHODS, Method, find
from hatchrun.models.adapter import Adapter
from hatchrun.models.inspection import evaluating
from hatchrun.settings import MAX_MEMBERS, Width
from hatchrun.utils import checksummed
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic, digest, write_json

MANIFEST_FILE = "manifest.json"
# What an ensemble may have beside its members.
PART_FILES = {
    "draws": "dropout-masks.safetensors",
    "trunk": "trunk.safetensors",
    "distance": "features.safetensors",
}
FORMAT_VERSION = 2
USER_METHOD = "own:"  # starts the name of a user's method


class Model(BaseModel):
    architecture: dict[str, Any]
    adapter: Adapter | None


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format_version: int = FORMAT_VERSION
    hatchrun: str = __version__
    method: str
    architecture: dict[str, Any]  # see models/describe.py
    input_shape: list[int]
    input_dtype: Literal["float32", "float64", "int64", "int32"] = "float32"
    output_shape: list[int]
    widths: list[dict[str, Width]] = Field(min_length=1, max_length=MAX_MEMBERS)  # by member
    calibration: dict[str, Any] | None  # None for a regression
    classes: list[str] | None = None
    columns: list[str] | None = None  # of the DataFrame that it was trained on
    geometry: Geometry | None = None  # how an image file becomes an input
    scaling: Scaling | None = None
    adapter: Adapter | None = None  # the hooks around each member's `forward`
    sampled_head: str | None = None  # the last layer, if the method needs it
    mark: list[float] | None = None  # the first member's outputs on `example`
    # Since format 2:
    method_options: dict[str, Any] = {}
    share: str | None = None  # the trunk's last module; the members' files then hold only tops
    models: list[Model] = []  # each member's own, if they are not widenings of one
    feature_layers: list[str] = []  # whose inputs give the distance to the training set
    regression: dict[str, Any] | None = None  # a regression's calibration
    needs_code: bool = False  # the members cannot be rebuilt without the user's method
    method_mark: list[float] | None = None  # then some of their outputs on `example`
    mixed: int = 0  # the number of architectures, if each has an ensemble in a subfolder

    def new_method(self, name: str | None = None) -> Method:
        """What turns the saved networks into members. `name` is the user's, as `file.py:Class`."""
        if not self.needs_code:
            return METHODS.get(self.method, Method)(self.method_options)
        title = self.method.removeprefix(USER_METHOD)
        if name is None or name.rpartition(":")[2] != title:
            raise HatchrunError(
                f"This ensemble needs its own method, {title}, and opening an ensemble never runs "
                f"code that it names. Pass it: --method FILE.py:{title}, or hatchrun.load(path, "
                f'method="FILE.py:{title}").'
            )
        return find(name)(self.method_options)

    def example(self) -> Tensor:
        """Two made-up inputs: a real one would give the training data away."""
        counts = torch.arange(1, 2 * math.prod(self.input_shape) + 1).view(2, *self.input_shape)
        values = counts.double().sin() if "float" in self.input_dtype else counts % 2
        return values.to(getattr(torch, self.input_dtype))

    def with_mark(self, members: Iterable[nn.Module]) -> Self:
        """A custom class is not saved, so `mark` lets `load` check the model that it is given."""
        architectures = [self.architecture, *(model.architecture for model in self.models)]
        if not any("custom" in each for each in architectures):
            return self
        return self.model_copy(update={"mark": self._outputs(members).tolist()})

    def check_mark(self, members: Iterable[nn.Module]) -> None:
        if self.mark is not None and differs(self._outputs(members), self.mark):
            raise HatchrunError(
                "The weights fit this model, but it computes something else with them than the "
                f"{self.architecture.get('custom', 'one')} that was trained. Pass that model."
            )

    def _outputs(self, members: Iterable[nn.Module]) -> Tensor:
        """Of one member for each model."""
        outputs = []
        for member in itertools.islice(members, max(1, len(self.models))):
            with evaluating(member):
                x = self.example().to(next(member.parameters()).device)
                outputs.append(member(x).flatten()[:64].float().cpu())
        return torch.cat(outputs)


def differs(outputs: Tensor, mark: list[float]) -> bool:
    """By more than another device's rounding would explain."""
    saved = torch.tensor(mark)
    return len(outputs) != len(saved) or bool(
        (outputs - saved).abs().max() > 0.01 * saved.abs().max()
    )


def write_ensemble(
    folder: Path, manifest: Manifest, members: Iterable[Tensors], parts: dict[str, Tensors]
) -> None:
    with replacing(folder, manifest) as draft:
        for index, weights in enumerate(members):
            checksummed.write(draft / member_file(index), weights, {})
        for name, tensors in parts.items():
            if tensors:
                checksummed.write(draft / PART_FILES[name], checksummed.detached(tensors), {})


@contextmanager
def replacing(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yields a folder to fill. It replaces an ensemble that is already there, and nothing else."""
    folder = folder.resolve()
    numbered = (name(index) for name in (member_file, model_folder) for index in range(MAX_MEMBERS))
    ours = {MANIFEST_FILE, *PART_FILES.values(), *numbered}
    present = {file.name for file in [*folder.glob("*"), *folder.glob("model-*/*")]} - {
        ".DS_Store",
        "Thumbs.db",
    }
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
            checksum = values.pop("checksum", None)
            if (checksum or values["format_version"] > 1) and checksum != digest(values):
                raise ValueError("its checksum is wrong")
            return Manifest.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise HatchrunError(f"{path} is damaged: {fault['loc'][0]}: {fault['msg']}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise HatchrunError(f"{path} is damaged: {error}.") from error
    raise HatchrunError(f"{path} has format {values['format_version']}, from a later hatchrun.")


def read_member(folder: Path, index: int) -> Tensors:
    return _read(folder / member_file(index))


def read_part(folder: Path, name: str) -> Tensors:
    return _read(folder / PART_FILES[name])


def _read(path: Path) -> Tensors:
    if not path.is_file():
        raise HatchrunError(f"The ensemble is incomplete: {path} is missing.")
    return checksummed.read(path)[0]


def member_file(index: int) -> str:
    return f"member-{index + 1}.safetensors"


def model_folder(index: int) -> str:
    return f"model-{index + 1}"
