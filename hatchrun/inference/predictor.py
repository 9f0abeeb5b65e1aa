"""Trained members with their calibration: all that predicting, saving and exporting need."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data.tensors.conversion import in_columns
from hatchrun.inference import inputs, saving
from hatchrun.inference.parts import Part, in_turn
from hatchrun.inference.seen import Seen
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.kernels.side_by_side import PLAIN, FastMemberRunner, MemberRunner
from hatchrun.models.forward import over_batches, prediction_batch_size
from hatchrun.models.inspection import ModelInfo, evaluating, index_hint
from hatchrun.targets import Estimate, Labels, Prediction, Target
from hatchrun.utils.errors import HatchrunError


class Predictor(nn.Module):
    """The base class of `hatchrun.Ensemble`, without what needs the training pipeline."""

    def __init__(self, parts: Sequence[Part], target: Target, seen: Seen | None = None) -> None:
        super().__init__()
        self.members = nn.ModuleList(in_turn(part.members for part in parts))
        self.parts, self.target, self.seen = list(parts), target, seen
        self._parts = nn.ModuleList(parts)  # so that `to` and `eval` reach them
        self.manifest = parts[0].manifest.with_target(target)
        if len(parts) > 1 and (geometry := self.manifest.geometry):
            # The input has the largest size that any part takes. The other parts shrink it.
            shape = [geometry.channels, geometry.size, geometry.size]
            widths = in_turn(part.manifest.widths for part in parts)
            changes = {"mixed": len(parts), "widths": widths, "input_shape": shape, "mark": None}
            self.manifest = self.manifest.model_copy(update=changes)
        self.classes, self.calibration = self.manifest.classes, target.calibration
        self.eval()

    def __len__(self) -> int:
        return len(self.members)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def batch_size(self) -> int:
        return min(prediction_batch_size(part.model_info, self.device) for part in self.parts)

    @property
    def names(self) -> list[str]:
        """Of the classes or labels, as text."""
        return [str(label) for label in self.classes or []]

    @property
    def has_columns(self) -> bool:
        """Whether a prediction fits into the cells of a row, which a mask does not."""
        return bool(self.names) or math.prod(self.manifest.output_shape) == 1

    @property
    def largest(self) -> ModelInfo:
        return max((part.model_info for part in self.parts), key=lambda x: x.multiply_adds)

    def member_outputs(self, x: Tensor) -> Tensor:
        """[members, N, ...] of logits or values. A sample counts as a member."""
        return self.run(x, PLAIN)[0]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Probabilities, entropy and mutual information; or the members' mean and variance."""
        found = self.target.summarise(self.member_outputs(x), calibrated=False)
        return tuple(found[name] for name in self.target.call_outputs)

    def outputs(
        self,
        x: Tensor,
        calibrated: bool = True,
        accept_from: float | None = None,
        runner: MemberRunner = PLAIN,
    ) -> dict[str, Tensor]:
        """What `predict` and an ONNX file compute, by name. `accept_from` comes from `check`."""
        members, features = self.run(x, runner)
        found = self.target.summarise(members, calibrated)
        return self.target.flagged(found, self.distance(features), accept_from)

    def distance(self, features: list[Tensor]) -> Tensor | None:
        """To the training set, from the features that `run` gives."""
        return self.parts[0].distance(features) if self.parts[0].distance else None

    def run(self, x: Tensor, runner: MemberRunner) -> tuple[Tensor, list[Tensor]]:
        """The members' outputs, and the first member's features."""
        outputs, features = zip(*(part(x, runner) for part in self.parts), strict=True)
        if len(outputs) == 1:  # it may have thousands of samples, each of which counts as a member
            return outputs[0], features[0]
        return torch.stack(in_turn(each.unbind() for each in outputs)), features[0]

    def predict(
        self,
        x: Any,
        *,
        coverage: float | None = None,
        max_error: float | None = None,
        calibrated: bool = True,
        batch_size: int | None = None,
    ) -> Prediction | Labels | Estimate:
        """Predict on a tensor, an array or a Dataset.

        An ensemble from the command line takes image files and folders, a file's bytes, or uint8
        [N, H, W, C], and applies its own preprocessing. Or it takes float [N, C, H, W] between 0
        and 1, already at its size.

        Args:
            x: The inputs. A DataLoader works too.
            coverage: Also give sets of classes, or a regression's intervals, that hold the truth
                this often.
            max_error: Also decide on each input. With 90 % confidence, at most this share of those
                that are accepted is wrong. No class is given up to reach that rate.
            calibrated: False gives the plain mean of the members' probabilities.
            batch_size: By default it follows the model's size.

        Example:
            >>> p = ensemble.predict(x, coverage=0.9)  # doctest: +SKIP
            >>> p.label, p.confidence, p.sets  # doctest: +SKIP
        """
        accept_from = self.check(coverage, max_error, calibrated)
        runner, names = FastMemberRunner(self.batch_size, self.largest), list[str]()

        def step(batch: Tensor) -> list[Tensor]:
            with self.taking(batch) as batch:
                found = self.outputs(batch, calibrated, accept_from, runner)
            names[:] = found
            return [values.cpu() for values in found.values()]

        with evaluating(self), runner:
            if not (joined := over_batches(step, zip(self.batches(x, batch_size)))):
                raise HatchrunError("There is nothing to predict on.")
        return self.target.prediction(dict(zip(names, joined, strict=True)), coverage)

    def batches(self, x: Any, size: int | None = None) -> Iterator[Tensor]:
        """Any of the inputs that `predict` takes, as tensors."""
        manifest, x = self.manifest, in_columns(x, self.manifest.columns, "x")
        takes = self.members[0].forward, manifest.adapter.inputs if manifest.adapter else ()
        size = size or self.batch_size
        return inputs.batches(x, size, manifest.geometry, *takes, manifest.input_dtype)

    def check(
        self, coverage: float | None, max_error: float | None, calibrated: bool = True
    ) -> float | None:
        """Raise unless `predict` can promise these. Return the confidence that it accepts from."""
        if not calibrated and (coverage, max_error) != (None, None):
            raise HatchrunError("coverage and max_error need the calibrated predictions.")
        return self.target.check(coverage, max_error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder `path`, which `hatchrun.load` opens. Only an ensemble is replaced."""
        if len(self.parts) == 1:
            self.parts[0].save(Path(path).expanduser(), self.target, self.seen)
            return
        with saving.replacing(Path(path).expanduser(), self.manifest) as draft:
            for index, part in enumerate(self.parts):  # the calibration is only for all together
                part.save(draft / saving.model_folder(index), type(self.target)())
            if self.seen:
                self.seen.write(draft / saving.SEEN_FILE)

    @contextmanager
    def taking(self, batch: Tensor) -> Iterator[Tensor]:
        """Yields the batch ready for the members, and explains it if they cannot take it."""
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
            with matmul_settings(self.largest, batch.device):
                yield batch.to(getattr(torch, manifest.input_dtype))
        except (RuntimeError, IndexError) as error:
            if hint := index_hint(self.members[0], error):
                raise HatchrunError(f"x has an index that is out of range.{hint}") from error
            if list(batch.shape[1:]) == shape:
                raise
            raise HatchrunError(f"{expected} {error}") from error
