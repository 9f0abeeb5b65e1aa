"""A trained ensemble: predicting, saving and loading."""

import copy
import os
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.calibration.classes import Calibration, RegressionCalibration
from hatchrun.data.tensors.conversion import in_columns
from hatchrun.inference import inputs, pooling, saving
from hatchrun.inference.distance import FeatureDistance, tapped
from hatchrun.inference.prediction import Estimate, Prediction
from hatchrun.inference.saving import Manifest
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.kernels.side_by_side import PLAIN, FastMemberRunner, MemberRunner
from hatchrun.methods import Method
from hatchrun.models.cut import Cut
from hatchrun.models.inspection import (
    ModelInfo,
    evaluating,
    fastest_memory_format,
    index_hint,
    inspect_model,
)
from hatchrun.utils import checksummed
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError


class Ensemble(nn.Module):
    """Trained members and their calibration, as `fit`, `hatch` and `load` return them.

    Attributes:
        members: The networks.
        scores: On `test_data`, if there was any. They are not saved.
    """

    def __init__(
        self,
        networks: Iterable[nn.Module],
        manifest: Manifest,
        draws: Tensors | None = None,
        trunk: tuple[Cut, nn.Module] | None = None,
        distance: FeatureDistance | None = None,
        method: Method | None = None,
    ) -> None:
        """With a `trunk`, which is a cut and a model that has its weights, `networks` are tops."""
        super().__init__()
        networks = list(networks)
        self.members = nn.ModuleList(trunk[0].join(trunk[1], x) if trunk else x for x in networks)
        self.manifest, self.distance = manifest, distance
        self.method, self.scores = method or manifest.new_method(), dict[str, float]()
        self._draws = list(draws or {})
        for name, values in (draws or {}).items():
            self.register_buffer(name, values)
        example = manifest.example().to(self.device)
        formats = {fastest_memory_format(member, example) for member in self.members}
        self._memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
        # These are views that share the members' weights, or the members themselves.
        self._cut = trunk and trunk[0]
        self._trunk = self._cut and self._cut.trunk(self.members[0])
        self._bodies = nn.ModuleList(self.method.body(x, manifest.sampled_head) for x in networks)
        self.eval()

    @staticmethod
    def from_members(
        models: Iterable[nn.Module],
        validation_data: Any,
        train_data: Any = None,
        device: str | torch.device = "auto",
    ) -> Ensemble:
        """Calibrate networks that were trained elsewhere, as one ensemble. Nothing is trained.

        Args:
            models: They are copied, and may differ in anything but their inputs and outputs.
            validation_data: A Dataset or an (x, y) pair that none of them was trained on.
            train_data: What `unfamiliar` compares inputs with. By default, the validation data.
            device: "auto", "cpu", "cuda" or "cuda:N".

        Example:
            >>> x = torch.randn(200, 4)
            >>> len(Ensemble.from_members([nn.Linear(4, 2), nn.Linear(4, 2)], (x, x[:, 0] > 0)))
            2
        """
        from hatchrun.experiment.from_members import from_members  # the one import that points up

        return from_members(models, validation_data, train_data, device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def draws(self) -> Tensors:
        return {name: self.get_buffer(name) for name in self._draws}

    def __len__(self) -> int:
        return len(self.members)

    @property
    def classes(self) -> list[str] | None:
        return self.manifest.classes

    @cached_property
    def calibration(self) -> Calibration | None:
        """None for a regression."""
        stored = self.manifest.calibration
        return None if stored is None else Calibration.from_json(stored)

    @cached_property
    def regression(self) -> RegressionCalibration:
        if stored := self.manifest.regression:
            return RegressionCalibration.from_json(stored)
        return RegressionCalibration.fit(None, None)

    @property
    def batch_size(self) -> int:
        return pooling.batch_size(self._model_info, self.device)

    @cached_property
    def _model_info(self) -> ModelInfo:
        return inspect_model(self.members[0], self.manifest.example().to(self.device))

    def member_outputs(self, x: Tensor) -> Tensor:
        """[members, N, ...] of logits or values. A sample counts as a member."""
        return self.run(x, [])[0]

    def forward(self, x: Tensor, temperature: float = 1.0) -> tuple[Tensor, ...]:
        """Probabilities, entropy and mutual information; or the members' mean and variance."""
        return self._pool(self.member_outputs(x), temperature)

    def outputs(
        self, x: Tensor, calibrated: bool = True, runner: MemberRunner = PLAIN
    ) -> dict[str, Tensor]:
        """What `predict` computes on the device, by name. The ONNX file is made of this."""
        members, features = self.run(x, self.manifest.feature_layers, runner)
        if self.calibration:
            pooled = self._pool(members, self.calibration.temperature if calibrated else 1.0)
            found = dict(zip(("probs", "entropy", "mutual_information"), pooled, strict=True))
        else:
            mean, disagreement = self._pool(members, 1.0)
            noise = mean.new_tensor((self.regression.noise * calibrated).tolist())
            found = {"mean": mean, "variance": disagreement + noise, "disagreement": disagreement}
        return found | ({"distance": self.distance(features)} if self.distance else {})

    def run(
        self, x: Tensor, layers: list[str], runner: MemberRunner = PLAIN
    ) -> tuple[Tensor, list[Tensor]]:
        """The members' outputs, and the inputs of these layers of the first member."""
        count, name, bodies = x.shape[0], self.manifest.sampled_head, list(self._bodies)
        if self.manifest.scaling:
            x = self.manifest.scaling(x)
        if not torch.compiler.is_exporting():
            x = x.contiguous(memory_format=self._memory_format)
        if self._trunk and list(x.shape[1:]) == self.manifest.input_shape:
            x = runner.form(self._trunk, x)(x)
        elif self._trunk:  # the tops were made for one input size
            bodies = [self.method.body(member, name) for member in self.members]
        first, *others = (runner.form(body, x) for body in bodies)
        features: list[Tensor] = []

        def with_features() -> Tensor:
            with tapped(first, layers, count) as found:
                outputs = first(x)
            features.extend(found)
            return outputs

        outputs = torch.stack(
            runner.each([with_features, *(partial(body, x) for body in others)], x)
        )
        head = None if name is None else self.members[0].get_submodule(name)
        outputs = self.method.member_outputs(outputs, head, self.draws)
        # A model that ends in `squeeze()` drops the batch axis of a lone input.
        return outputs.reshape(outputs.shape[0], count, *self.manifest.output_shape), features

    def _pool(self, members: Tensor, temperature: float) -> tuple[Tensor, ...]:
        if self.calibration is None:
            return members.mean(0), members.var(0, correction=0)
        pooled, disagreement = pooling.pool(members)
        log_probs = (pooled / temperature).log_softmax(-1)
        entropy = pooling.entropy(log_probs)
        return log_probs.exp(), entropy, torch.minimum(disagreement, entropy)

    def predict(
        self,
        x: Any,
        *,
        coverage: float | None = None,
        max_error: float | None = None,
        calibrated: bool = True,
        batch_size: int | None = None,
    ) -> Prediction | Estimate:
        """Predict on a tensor, an array or a Dataset.

        An ensemble from the command line takes image files and folders or uint8 [N, H, W, C], and
        applies its own preprocessing; or float [N, C, H, W] between 0 and 1, already at its size.

        Args:
            x: The inputs. A DataLoader works too.
            coverage: Also give sets of classes, or a regression's intervals, that hold the truth
                this often.
            max_error: Also decide on each input. With 90 % confidence, at most this share of those
                that are accepted is wrong.
            calibrated: False gives the plain mean of the members' probabilities.
            batch_size: By default it follows the model's size.

        Example:
            >>> p = ensemble.predict(x, coverage=0.9)  # doctest: +SKIP
            >>> p.label, p.confidence, p.sets  # doctest: +SKIP
        """
        self.check(coverage, max_error, calibrated)
        x = in_columns(x, self.manifest.columns, "x")
        manifest, size = self.manifest, batch_size or self.batch_size
        arguments = max(1, len(manifest.adapter.inputs)) if manifest.adapter else 1
        runner = FastMemberRunner(self.batch_size, self._model_info)
        with evaluating(self), runner:
            batches = inputs.batches(x, size, manifest.geometry, arguments, manifest.input_dtype)
            parts = [self._predict_batch(batch, calibrated, runner) for batch in batches]
        if not parts:
            raise HatchrunError("There is nothing to predict on.")
        found: dict[str, Any] = {name: torch.cat([x[name] for x in parts]) for name in parts[0]}
        distance = found["distance"].numpy() if self.distance else None
        if (unfamiliar := (self.calibration or self.regression).unfamiliar(distance)) is not None:
            found["unfamiliar"] = torch.from_numpy(unfamiliar)
        if self.calibration is None:
            if coverage is not None:
                factor = torch.as_tensor(self.regression.half_width(coverage)).to(found["mean"])
                half = factor * found["variance"].sqrt()
                found |= {"lower": found["mean"] - half, "upper": found["mean"] + half}
            return Estimate(**found)
        probs = found["probs"].numpy()
        if coverage is not None:
            found["sets"] = torch.from_numpy(self.calibration.sets(probs, coverage))
        if max_error is not None:
            found["decision"] = self.calibration.decide(probs.max(1), distance, max_error)
        return Prediction(**found)

    def check(
        self, coverage: float | None, max_error: float | None, calibrated: bool = True
    ) -> None:
        """Raise unless `predict` can promise these."""
        if not calibrated and (coverage, max_error) != (None, None):
            raise HatchrunError("coverage and max_error need the calibrated predictions.")
        if coverage is not None:
            (self.calibration.check if self.calibration else self.regression.half_width)(coverage)
        if max_error is not None:
            if self.calibration is None:
                raise HatchrunError("max_error is for classifiers. A regression takes a coverage.")
            self.calibration.accept_from(max_error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder `path`, which `hatchrun.load` opens. Only an ensemble is replaced."""
        split = self._cut.split if self._cut else lambda weights: ({}, weights)
        members = (checksummed.detached(split(x.state_dict())[1]) for x in self.members)
        parts = {"draws": self.draws, "trunk": split(self.members[0].state_dict())[0]}
        parts["distance"] = self.distance.state_dict() if self.distance else {}
        manifest = self.manifest.with_mark(self.members)
        if manifest.needs_code:
            manifest = copy.replace(manifest, method_mark=self.method_mark().tolist())
        saving.write_ensemble(Path(path).expanduser(), manifest, members, parts)

    def method_mark(self) -> Tensor:
        """A user's method is not saved, so this lets `load` check the one that it is given."""
        with evaluating(self):
            outputs = self.member_outputs(self.manifest.example().to(self.device)).flatten()
        return outputs[torch.linspace(0, len(outputs) - 1, 64).long()].float().cpu()

    def _predict_batch(
        self, batch: Tensor, calibrated: bool, runner: MemberRunner
    ) -> dict[str, Tensor]:
        manifest, shape = self.manifest, self.manifest.input_shape
        batch = batch.to(self.device)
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
            with matmul_settings(self._model_info, batch.device):
                outputs = self.outputs(
                    batch.to(getattr(torch, manifest.input_dtype)), calibrated, runner
                )
        except (RuntimeError, IndexError) as error:
            if hint := index_hint(self.members[0], error):
                raise HatchrunError(f"x has an index that is out of range.{hint}") from error
            if list(batch.shape[1:]) == shape:
                raise
            raise HatchrunError(f"{expected} {error}") from error
        return {name: values.cpu() for name, values in outputs.items()}
