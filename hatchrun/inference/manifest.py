"""A saved ensemble's `manifest.json`: all that it holds but tensors."""

import math
from collections.abc import Iterable
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from hatchrun import __version__
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.labels import LabelCalibration
from hatchrun.calibration.values import RegressionCalibration
from hatchrun.data.images.arrays import Geometry
from hatchrun.data.images.scaling import Scaling
from hatchrun.data.tensors.conversion import Label
from hatchrun.methods import METHODS, Method, find
from hatchrun.models.adapter import Adapter
from hatchrun.settings import MAX_MEMBERS, Width
from hatchrun.targets import KINDS, Regression, Target
from hatchrun.utils.errors import HatchrunError

FORMAT_VERSION = 3
USER_METHOD = "own:"  # starts the name of a user's method


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    architecture: dict[str, Any]  # see models/zoo/describe.py
    adapter: Adapter | None = None  # the hooks around each member's `forward`


class TaskManifest(Model):
    """The fields that the model and the data decide, whichever method trains on them."""

    input_shape: list[int]
    input_dtype: Literal["float32", "float64", "int64", "int32"] = "float32"
    output_shape: list[int]
    classes: list[Label] | None = None  # the user's class or label for each output
    columns: list[str] | None = None  # of the DataFrame that it was trained on
    geometry: Geometry | None = None  # how an image file becomes an input
    scaling: Scaling | None = None
    share: str | None = None  # the trunk's last module; the members' files then hold only tops

    @classmethod
    def of(cls, example: Tensor, output_shape: Iterable[int], **fields: Any) -> Self:
        """For a model that takes batches like `example`."""
        fields["input_dtype"] = str(example.dtype).removeprefix("torch.")
        return cls(input_shape=[*example.shape[1:]], output_shape=[*output_shape], **fields)

    def example(self) -> Tensor:
        """Two made-up inputs: a real one would give the training data away."""
        counts = torch.arange(1, 2 * math.prod(self.input_shape) + 1).view(2, *self.input_shape)
        values = counts.double().sin() if "float" in self.input_dtype else counts % 2
        return values.to(getattr(torch, self.input_dtype))


class Manifest(TaskManifest):
    format_version: int = FORMAT_VERSION
    hatchrun: str = __version__
    method: str
    method_options: dict[str, Any] = {}
    widths: list[dict[str, Width]] = Field(min_length=1, max_length=MAX_MEMBERS)  # by member
    sampled_head: str | None = None  # the last layer, if the method needs it
    models: list[Model] = []  # one for each member, if they are not widenings of one model
    feature_layers: list[str] = []  # whose inputs give the distance to the training set
    # One of these three is set, by the kind of target.
    calibration: Calibration | None = None
    multilabel: LabelCalibration | None = None
    regression: RegressionCalibration | None = None
    # Code is not saved. A mark is some outputs on `example`, by which `load` checks that the code
    # still computes the same: `mark` for a custom class, and `members_mark` for all the members.
    mark: list[float] | None = None
    members_mark: list[float] | None = None
    libraries: dict[str, str] = {}  # the releases that computed the marks
    needs_code: bool = False  # the members cannot be rebuilt without the user's method
    mixed: int = 0  # the number of architectures, if each has a subfolder

    @property
    def target(self) -> Target:
        stored = {kind: getattr(self, kind.manifest_field) for kind in KINDS.values()}
        return next((kind(x) for kind, x in stored.items() if x), None) or Regression()

    def with_target(self, target: Target) -> Self:
        return self.model_copy(update={target.manifest_field: target.calibration})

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
