"""An architecture with the data and the loss that it learns from."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.data.batches import ArraySource, BatchSource, is_augmented
from hatchrun.methods.base import Loss
from hatchrun.methods.planner import TaskInfo, Weights
from hatchrun.methods.spec import NetworkSpec
from hatchrun.methods.widths import Layer
from hatchrun.models.inspection import ModelInfo, inspect_model
from hatchrun.models.joint import Joint
from hatchrun.models.reinit import clone, seeded
from hatchrun.targets import Classes, Target
from hatchrun.train.store import Inputs
from hatchrun.utils import pickling
from hatchrun.utils.files import digest
from hatchrun.utils.machine import shared_memory
from hatchrun.widening import Channels

AUTOMATIC_LAYERS = 3  # how many layers are widened when nobody says which


@dataclass(frozen=True)
class Problem:
    key: str
    template: nn.Module  # the architecture, holding the user's weights if there are any
    build: Callable[[int], nn.Module]  # a new network from a seed
    example: Tensor
    train: BatchSource
    tuning: BatchSource | None  # held out
    loss: Loss = nn.functional.cross_entropy
    target: Target = field(default_factory=Classes)
    inputs_digest: str | None = None  # of the network that computes its inputs, if one does
    groups: np.ndarray | None = None  # of the training samples, for cross-validation
    folds: np.ndarray | None = None  # of the training samples, under cross-fitting
    tracks_margins: bool = False  # so that wrong labels can be found
    # The parameters that the model initialised itself.
    # If there are any, the first network starts from `template`.
    initialised_by_model: tuple[str, ...] = ()
    # In a regression, the shift and the scale that turn a network's outputs into the user's units.
    output_units: tuple[Tensor | float, Tensor | float] | None = None
    _placed: dict[torch.device, tuple[BatchSource, BatchSource | None]] = field(
        default_factory=dict, init=False
    )
    _tried: set[frozenset[str]] = field(default_factory=set, init=False)

    @cached_property
    def model_info(self) -> ModelInfo:
        return inspect_model(self.template, self.example)

    @property
    def trained_parameters(self) -> int:
        return sum(x.numel() for x in self.template.parameters() if x.requires_grad)

    @property
    def inputs(self) -> Inputs | None:
        """Inputs that are computed for each batch count in the training's own time instead."""
        seconds = getattr(self.train, "seconds", 0.0)
        return Inputs(digest=self.inputs_digest, seconds=seconds) if self.inputs_digest else None

    @property
    def classifies(self) -> bool:
        return self.target.classifies

    def rows(self, spec: NetworkSpec) -> np.ndarray:
        """The training samples that this network learns from."""
        rows = np.arange(len(self.train))
        return rows if spec.fold is None else rows[self.folds != spec.fold]

    @cached_property
    def channels(self) -> Channels:
        return Channels(self.template, self.example)

    def layers(self, names: list[str] | None) -> dict[str, Layer]:
        """The named layers, or else the first that can be widened; then the other linear ones."""
        if names is None:
            names = self._widenable()[:AUTOMATIC_LAYERS]
        linear = [
            name
            for name in self.model_info.layers[:-1]
            if isinstance(self.template.get_submodule(name), nn.Linear)
        ]
        taken = {self.channels.group(name) for name in names}
        others = [
            x for x in linear if x in self._widenable() and self.channels.group(x) not in taken
        ]
        steps = {name: self.channels.step(name) for name in [*names, *others]}
        return {
            name: Layer(len(self.template.get_parameter(f"{name}.weight")), step, name in names)
            for name, step in steps.items()
        }

    def task_info(
        self, weights: Weights, layers: Callable[[], dict[str, Layer]], **others: Any
    ) -> TaskInfo:
        """What planning needs to know of it."""
        known: dict[str, Any] = {
            "train_size": len(self.train),
            "classifies": self.classifies,
            "augmented": is_augmented(self.train),
            "has_head": self.model_info.head is not None,
            "parameters": self.trained_parameters,
        }
        if self.groups is not None:
            known["groups"] = digest(np.unique(self.groups, return_inverse=True)[1].tolist())
        if self.folds is not None:
            known["folds"] = digest(self.folds.tolist())
        return TaskInfo(
            self.key,
            self.key,
            weights=weights,
            layers=layers,
            model=self.model_info,
            multiply_adds=self._multiply_adds,
            **known | others,
        )

    def network(self, spec: NetworkSpec) -> nn.Module:
        """Its architecture, to load weights into."""
        if spec.peers:
            return Joint(map(self.network, spec.peers))
        model = self.template
        model = self.channels.widen(model, spec.widths) if spec.widths else clone(model)
        with seeded(0):
            return spec.method.build(model, self.model_info.head)

    def _multiply_adds(self, spec: NetworkSpec) -> int:
        return inspect_model(self.network(spec), self.example).multiply_adds

    def _widenable(self) -> list[str]:
        """Frozen layers are left out, since training could not undo the noise on them."""
        trainable = {key for key, value in self.template.named_parameters() if value.requires_grad}
        return [name for name in self.channels.widenable if f"{name}.weight" in trainable]

    def check_widths(self, widths: dict[str, int]) -> None:
        """Raise unless these widths are possible. Each set of layers is tried out only once."""
        self.channels.targets(widths)
        if frozenset(widths) not in self._tried:
            self.channels.widen(self.template, widths)
            self._tried.add(frozenset(widths))

    def sources(self, device: torch.device) -> tuple[BatchSource, BatchSource | None]:
        """The training and held-out data on `device`: one copy for all its networks."""
        if device not in self._placed:
            tuning = self.tuning.to(device) if self.tuning else None
            self._placed[device] = self.train.to(device), tuning
        return self._placed[device]

    def release(self) -> None:
        self._placed.clear()

    def trial(self) -> tuple[Tensor, ...]:
        """Two samples, with a network's outputs and loss: all of the user's code, run once."""
        with seeded(0), torch.no_grad():
            inputs, targets = next(self.train.batches(torch.arange(len(self.train))[:2], 2, 0))
            outputs = clone(self.template).eval()(inputs)
            return inputs, targets, outputs, self.loss(outputs, targets)

    def copied_bytes(self) -> float:
        """How much a worker that is not forked has to copy. Infinite if it cannot."""
        return pickling.pickled_size(self._to_send()[0])

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays go by multiprocessing's pickler, which shares their memory. The rest goes by
        # cloudpickle, which can carry a class or function that a notebook defined.
        rest, arrays = self._to_send()
        return _unpack, (pickling.dumps(rest), arrays)

    def _to_send(self) -> tuple[dict[str, Any], dict[str, ArraySource]]:
        """The fields that are copied, and those that go through shared memory."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        arrays = {name: value for name, value in values.items() if isinstance(value, ArraySource)}
        size = sum(getattr(source.inputs, "nbytes", 0) for source in arrays.values())
        arrays = arrays if size < shared_memory() / 2 else {}
        return {name: value for name, value in values.items() if name not in arrays}, arrays


def _unpack(rest: bytes, arrays: dict[str, Any]) -> Problem:
    return Problem(**pickle.loads(rest), **arrays)
