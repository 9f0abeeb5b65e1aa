"""Every setting, with its type, range and default. `docs/settings.md` says what each means."""

import os
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from hatchrun.utils.errors import HatchrunError, setting, suggest

MAX_MEMBERS = 100
MAX_WIDTH = 65_536
# The `task.*` settings that only a folder reads, and those that any task on image files reads.
FOLDER_SETTINGS = (
    *("path", "labels", "columns", "target", "label_separator"),
    *("group_pattern", "resize", "image_size"),
)
IMAGE_SETTINGS = (
    *FOLDER_SETTINGS,
    *("dataset", "subset", "model", "pretrained", "checkpoint", "mean", "std", "flip", "crop"),
)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):  # Python would take it for 0 or 1
        raise ValueError("it should be a number")
    return value


type Whole = Annotated[int, BeforeValidator(_not_a_flag)]
type Number = Annotated[float, BeforeValidator(_not_a_flag)]
type Name = Annotated[str, Field(min_length=1)]
type Location = Annotated[Name, AfterValidator(os.path.expanduser)]
type Seed = Annotated[Whole, Field(ge=0, lt=2**32)]
type Width = Annotated[Whole, Field(ge=1, le=MAX_WIDTH)]
type Epochs = Annotated[Number, Field(gt=0, le=100_000)]
type Budget = Annotated[Number, Field(gt=0, le=100)]
type BatchSize = Annotated[Whole, Field(ge=2, le=65_536)]
type Rate = Annotated[Number, Field(gt=0, le=1e30)]
type Fraction = Annotated[Number, Field(ge=0, le=1)]
type OpenFraction = Annotated[Number, Field(gt=0, lt=1)]
type Optimizer = Literal["sgd", "muon", "adamw"]
type Warmup = Annotated[Number, Field(ge=0, lt=1)]
type Momentum = Annotated[Number, Field(gt=0, lt=1)]
type Noise = Annotated[Number, Field(ge=0, le=100)]


class Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class Columns(Group):
    file: Name | None = None
    # Several are one for each class or label. It is a tuple because listings are cached by it.
    label: Annotated[tuple[Name, ...], Field(min_length=1)] | Name | None = None
    group: Name | None = None
    split: Name | None = None
    checked: Name | None = None


class TaskSettings(Group):
    name: Name = "custom"
    dataset: (
        Literal["digits", "mnist", "fashion", "cifar10", "cifar100", "svhn", "tiny_imagenet"] | None
    ) = None
    path: Location | None = None
    labels: Annotated[tuple[Location, ...], Field(min_length=1)] | Location | None = None
    columns: Columns = Columns()
    target: Literal["auto", "classes", "multilabel", "regression"] = "auto"
    label_separator: Name | None = None
    group_pattern: Name | None = None
    near_duplicates: bool = True
    subset: Annotated[Whole, Field(ge=2)] | None = None
    split_seed: Seed = 0
    model: Name = "convnet"
    pretrained: bool | None = None
    checkpoint: Location | None = None
    image_size: Annotated[Whole, Field(ge=4, le=1024)] | None = None
    resize: Literal["squash", "crop"] | None = None
    mean: list[Number] | None = None
    std: list[Annotated[Number, Field(gt=0)]] | None = None
    flip: bool = False
    crop: Annotated[Number, Field(ge=0, le=0.5)] | Literal["auto"] = 0.0
    layers: Annotated[list[Name], Field(min_length=1)] | None = None
    epochs: Epochs | None = None
    batch_size: BatchSize | None = None
    lr: Rate = 0.02
    budget: Budget = 1.0

    def refuse(self, keys: Iterable[str], task: str, remedy: str) -> None:
        """Raise if any of these settings, which `task` would ignore, has been changed."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise HatchrunError(f"{task} does not read task.{key}. {remedy}")


class MethodSettings(Group):
    model_config = ConfigDict(extra="allow")  # a user's own method brings settings of its own

    name: Name = "auto"
    dropout: OpenFraction = 0.2
    samples: Annotated[Whole, Field(ge=1, le=4096)] = 256
    noise: Noise | None = None
    keep: Fraction | None = None
    stop: Literal["budget", "match"] = "budget"
    seednet: Literal["new", "paper"] = "new"
    share: Name = "auto"
    models: Annotated[list[Name], Field(min_length=1, max_length=MAX_MEMBERS)] | None = None
    spread: Annotated[Number, Field(gt=0, le=10)] | None = None
    input_repetition: Annotated[Number, Field(ge=0, lt=1)] = 0.5
    swa_rate: Annotated[Number, Field(gt=0, le=10)] = 0.25
    variance_scale: Annotated[Number, Field(ge=0, le=100)] = 0.5
    prior_precision: Rate | None = None


def is_user_method(name: object) -> bool:
    return ":" in str(name)


class Widening(Group):
    name: Name = "custom"
    first: Annotated[Whole, Field(ge=0, le=MAX_WIDTH)] | None = None
    step: Annotated[Whole, Field(ge=0, le=MAX_WIDTH)] | None = None
    multiple: Annotated[Whole, Field(ge=1, le=1024)] = 1
    lift: Annotated[Whole, Field(ge=1, le=1024)] = 1
    linear: Annotated[Whole, Field(ge=1, le=16)] = 1
    widths: dict[str, Annotated[list[Width], Field(min_length=1)]] | None = None


class StartSettings(Group):
    """A recipe's settings that depend on where the first weights come from."""

    lr: Rate | None = None
    noise: Noise = 1.0
    keep: Fraction = 1.0
    chain_keep: Fraction | None = None  # a chain's `keep`, for each epoch beyond the first
    chain_from: Annotated[Whole, Field(ge=1)] | None = None  # samples, for `method=auto`
    seednet_share: OpenFraction | None = None
    share: bool = False  # whether `method.share=auto` shares a trunk
    # Each of these replaces the recipe's setting of the same name.
    optimizer: Optimizer | None = None
    batch_size: BatchSize | None = None
    warmup: Warmup | None = None
    clip: Rate | None = None
    hatch_clip: Rate | None = None


class NormalisedMuon(Group):
    """Replaces Muon for a large data set, if a BatchNorm follows every hidden layer."""

    min_images: Annotated[Whole, Field(ge=1)] | None = None
    lr: Rate = 0.12
    momentum: Momentum = 0.6


class Recipe(Group):
    name: Name = "custom"
    optimizer: Optimizer = "sgd"
    schedule: Literal["steps", "linear", "cosine"] = "steps"
    batch_size: BatchSize | None = None
    momentum: Momentum = 0.9
    weight_decay: Fraction = 5e-4
    warmup: Warmup = 0.0
    clip: Rate | None = None
    hatch_lr: Annotated[Number, Field(gt=0, le=10)] = 0.5
    hatch_epochs: Annotated[Number, Field(gt=0, le=10)] = 0.6
    hatch_clip: Rate | None = None
    muon_lr: Rate | None = None
    normalised: NormalisedMuon = NormalisedMuon()
    scratch: StartSettings = StartSettings()
    trained: StartSettings = StartSettings()


class TrainSettings(Group):
    epochs: Epochs | None = None
    member_epochs: Epochs | None = None
    batch_size: BatchSize | None = None
    lr: Rate | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool | None = None
    cuda_graph: bool = True
    label_smoothing: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    mixup: Annotated[Number, Field(ge=0, le=100)] = 0.0


class ReportSettings(Group):
    ece_bins: Annotated[Whole, Field(ge=1, le=1000)] = 15
    coverage: OpenFraction = 0.9
    images: bool | None = None
    tsne: bool = False
    tensorboard: bool = False


class Settings(Group):
    task: TaskSettings = TaskSettings()
    method: MethodSettings = MethodSettings()
    widening: Widening = Widening()
    recipe: Recipe = Recipe()
    train: TrainSettings = TrainSettings()
    report: ReportSettings = ReportSettings()
    ensemble_size: Annotated[Whole, Field(ge=1, le=MAX_MEMBERS)] = 5
    seed: Seed = 0
    budget: Budget | None = None
    validation: Annotated[Whole, Field(ge=0)] | Literal["folds"] | None = None
    shift: bool = False
    shift_source: Literal["auto", "published", "generated"] = "auto"
    ood: Name | None = None
    data_dir: Location = "data"
    store_dir: Location = "outputs/store"
    output_dir: Location | None = None
    device: Name = "auto"
    workers: Annotated[Whole, Field(ge=1, le=1024)] | None = None

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        for key in {} if is_user_method(self.method.name) else self.method.model_extra or {}:
            raise unknown_key(f"method.{key}")
        if self.task.dataset:
            unread = *FOLDER_SETTINGS, "near_duplicates"
            self.task.refuse(unread, f"task={self.task.name}", "Use task=folder.")
        for key, value in {"train.epochs": self.train.epochs, "budget": self.budget}.items():
            if value and self.train.member_epochs:
                raise ValueError(
                    f"{key} and {setting('train.member_epochs')} both say how long to train. Give "
                    "one of them."
                )
        return self


def validate[G: Group](kind: type[G], values: dict[str, Any]) -> G:
    """Check `values`, and explain the first fault in one line."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        raise unknown_key(key)
    key = re.sub(r"\.[\w-]+\[.*", "", key)  # a setting with several types adds a type's name
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if fault["type"] == "model_type":
        reason = "it is a group of settings"
    named = f"{setting(key)}={fault['input']} is not allowed: {reason}."
    raise HatchrunError(named if key else reason)


def unknown_key(key: str, others: Iterable[str] = ()) -> HatchrunError:
    known = [*dict(flatten(Settings().model_dump())), "task", "method", "widening", "recipe"]
    known += others
    # `epochs=3` is nearer to `train.epochs` than any count of letters would say.
    alike = [name for name in known if name.endswith(f".{key}")]
    return HatchrunError(
        f"There is no setting {key}. {suggest(alike[-1] if alike else key, known)}"
    )


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings by dotted key. A widening's table of widths stays one value."""
    for key, value in values.items():
        if isinstance(value, dict) and key != "widths":
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def presets(group: str) -> list[str]:
    """The names of the built-in YAML files of a group, such as "task"."""
    files = (resources.files("hatchrun.conf") / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files)


def preset(group: str, name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """A built-in file's values, and its choices for other groups, read without Hydra."""
    if name not in presets(group):
        raise HatchrunError(f"There is no {group} {name}. {suggest(name, presets(group))}")
    values = yaml.safe_load(
        (resources.files("hatchrun.conf") / group / f"{name}.yaml").read_bytes()
    )
    choices = [entry for entry in values.pop("defaults", []) if isinstance(entry, dict)]
    return values, {k.rpartition(".")[2]: v for c in choices for k, v in c.items()}
