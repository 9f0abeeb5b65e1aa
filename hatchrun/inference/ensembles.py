"""A trained ensemble: predicting, saving and loading."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data.tensors import in_columns
from hatchrun.inference import inputs, pooling, saving
from hatchrun.inference.calibration import Calibration
from hatchrun.inference.saving import Manifest
from hatchrun.models.checkpoint import load_exactly
from hatchrun.models.describe import rebuild
from hatchrun.models.inspection import (
    evaluating,
    fastest_memory_format,
    inspect_model,
)
from hatchrun.models.reinit import clone
from hatchrun.utils import checksummed, machine
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import Channels


@dataclass(frozen=True)
class Prediction:
    """Of a classifier, on the CPU. Entropy and mutual information are in nats."""

    probs: Tensor  # [N, K]
    entropy: Tensor  # [N]: all of the uncertainty
    mutual_information: Tensor  # [N]: the part of it that is the members' disagreement
    sets: Tensor | None = None  # [N, K] of bool, if a coverage was asked for

    @property
    def label(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def confidence(self) -> Tensor:
        return self.probs.amax(-1)


@dataclass(frozen=True)
class Estimate:
    """Of a regression, on the CPU, each shaped like the model's output."""

    mean: Tensor
    variance: Tensor  # between members; the data's own noise is not in it


class Ensemble(nn.Module):
    """Trained members and their calibration, as `fit`, `hatch` and `load` return them.

    Attributes:
        members: The networks.
        scores: On `test_data`, if there was any. They are not saved.
    """

    def __init__(
        self, members: Iterable[nn.Module], manifest: Manifest, draws: Tensors | None = None
    ) -> None:
        super().__init__()
        self.members, self.manifest = nn.ModuleList(members), manifest
        self.method, self.scores = manifest.new_method(), dict[str, float]()
        self._draws = list(draws or {})
        for name, values in (draws or {}).items():
            self.register_buffer(name, values)
        example = self._here(manifest.example())
        self._memory_format = [fastest_memory_format(x, example) for x in self.members][-1]
        # Views that share the members' weights, or the members themselves.
        self._bodies = nn.ModuleList(
            self.method.body(x, manifest.sampled_head) for x in self.members
        )
        self.eval()

    @property
    def draws(self) -> Tensors:
        return {name: self.get_buffer(name) for name in self._draws}

    def __len__(self) -> int:
        return len(self.members)

    @property
    def classes(self) -> list[str] | None:
        return self.manifest.classes

    @property
    def calibration(self) -> Calibration | None:
        stored = self.manifest.calibration
        return None if stored is None else Calibration.from_json(stored)

    @cached_property
    def batch_size(self) -> int:
        example = self._here(self.manifest.example())
        return pooling.batch_size(inspect_model(self.members[0], example), example.device)

    def member_outputs(self, x: Tensor) -> Tensor:
        """[members, N, ...] of logits or values. A sample counts as a member."""
        if self.manifest.scaling:
            x = self.manifest.scaling(x)
        if not torch.compiler.is_exporting():
            x = x.contiguous(memory_format=self._memory_format)
        name = self.manifest.sampled_head
        head = None if name is None else self.members[0].get_submodule(name)
        outputs = torch.stack([body(x) for body in self._bodies])
        outputs = self.method.member_outputs(outputs, head, self.draws)
        # A model that ends in `squeeze()` drops the batch axis of a lone input.
        return outputs.reshape(outputs.shape[0], x.shape[0], *self.manifest.output_shape)

    def forward(self, x: Tensor, temperature: float = 1.0) -> tuple[Tensor, ...]:
        """Probabilities, entropy and mutual information; or a regression's mean and variance."""
        outputs = self.member_outputs(x)
        if self.manifest.calibration is None:
            return outputs.mean(0), outputs.var(0, correction=0)
        pooled, disagreement = pooling.pool(outputs)
        log_probs = (pooled / temperature).log_softmax(-1)
        entropy = pooling.entropy(log_probs)
        return log_probs.exp(), entropy, torch.minimum(disagreement, entropy)

    def predict(
        self,
        x: Any,
        *,
        coverage: float | None = None,
        calibrated: bool = True,
        batch_size: int | None = None,
    ) -> Prediction | Estimate:
        """Predict on a tensor, an array or a Dataset.

        An ensemble from the command line takes image files and folders or uint8 [N, H, W, C], and
        applies its own preprocessing; or float [N, C, H, W] between 0 and 1, already at its size.

        Args:
            x: The inputs. A DataLoader works too.
            coverage: Also give sets of classes that hold the true one this often.
            calibrated: False gives the plain mean of the members' probabilities.
            batch_size: By default it follows the model's size.

        Example:
            >>> p = ensemble.predict(x, coverage=0.9)  # doctest: +SKIP
            >>> p.label, p.confidence, p.sets  # doctest: +SKIP
        """
        calibration = self.calibration
        if coverage is not None:
            if calibration is None or not calibrated:
                raise HatchrunError("Prediction sets need a classifier's calibrated probabilities.")
            calibration.check(coverage)
        temperature = calibration.temperature if calibration and calibrated else 1.0
        x = in_columns(x, self.manifest.columns, "x")
        with evaluating(self):
            batches = inputs.batches(x, batch_size or self.batch_size, self.manifest.geometry)
            parts = [self._predict_batch(batch, temperature) for batch in batches]
        if not parts:
            raise HatchrunError("There is nothing to predict on.")
        outputs = [torch.cat(column) for column in zip(*parts, strict=True)]
        if calibration is None:
            return Estimate(*outputs)
        if coverage is not None:
            outputs.append(torch.from_numpy(calibration.sets(outputs[0].numpy(), coverage)))
        return Prediction(*outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder `path`, which `hatchrun.load` opens. Only an ensemble is replaced."""
        members = (checksummed.detached(member.state_dict()) for member in self.members)
        manifest = self.manifest.with_mark(lambda: self.members[0])
        saving.write_ensemble(Path(path).expanduser(), manifest, members, self.draws)

    def _predict_batch(self, batch: Tensor, temperature: float) -> list[Tensor]:
        manifest, shape = self.manifest, self.manifest.input_shape
        batch = self._here(batch)
        if batch.dtype == torch.uint8 and manifest.input_dtype.startswith("float"):
            raise HatchrunError(
                "x is uint8. Pass floats on the scale of the training inputs: x.float() if those "
                "were uint8 too."
            )
        # Other sizes are left to the model, since many take any height, width or length.
        expected = f"Expected inputs like {['N', *shape]}, not {[*batch.shape]}."
        if batch.ndim != len(shape) + 1:
            raise HatchrunError(expected)
        try:
            outputs = self(batch.to(getattr(torch, manifest.input_dtype)), temperature)
        except RuntimeError as error:
            if list(batch.shape[1:]) == shape:
                raise
            raise HatchrunError(f"{expected} {error}") from error
        return [output.cpu() for output in outputs]

    def _here(self, tensor: Tensor) -> Tensor:
        return tensor.to(next(self.parameters()).device)


def load(
    path: str | os.PathLike[str], model: nn.Module | None = None, device: str | torch.device = "cpu"
) -> Ensemble:
    """Open a saved ensemble. Nothing is unpickled, and no code that it names is run.

    Args:
        path: The folder that `Ensemble.save` or the command line wrote.
        model: For a custom class, an instance as it was before widening. It is not changed.
        device: "cpu", "cuda", "cuda:N" or "auto".

    Example:
        >>> ensemble = hatchrun.load("my_ensemble")  # doctest: +SKIP
    """
    folder = Path(path).expanduser()
    manifest = saving.read_manifest(folder)
    if model is not None and not isinstance(model, nn.Module):
        raise HatchrunError("model must be an nn.Module: pass Net(), not Net.")
    try:
        template = rebuild(manifest.architecture) if model is None else clone(model).cpu()
    except (KeyError, TypeError, AttributeError) as error:
        raise HatchrunError(f"The architecture in {folder} is damaged: {error!r}.") from error
    if manifest.input_dtype == "float64":
        template.double()
    head = inspect_model(template, manifest.example()).head  # this also shapes lazy layers
    channels = Channels(template, manifest.example()[:1]) if any(manifest.widths) else None
    members = []
    for index, widths in enumerate(manifest.widths):
        member = channels.widen(template, widths) if channels else clone(template)
        member = manifest.new_method().build(member, head)
        load_exactly(member, saving.read_member(folder, index), f"{folder} does not fit the model")
        members.append(member)
    manifest.check_mark(members[0])
    draws = {} if manifest.sampled_head is None else saving.read_draws(folder)
    return Ensemble(members, manifest, draws).to(machine.devices(str(device))[0])
