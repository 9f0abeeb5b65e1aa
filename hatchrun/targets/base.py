"""All that differs between classes, multi-label targets and regression.

`pooled` is the members' mean output, before calibration. `values` are in the form of the targets,
whether they are true or predicted.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from hatchrun.calibration.outputs import OutOfFold, Outputs
from hatchrun.calibration.rule import DECISIONS
from hatchrun.calibration.thresholds import is_beyond
from hatchrun.metrics import ImageScores, ValueScores

type Columns = dict[str, list[str]]  # CSV cells, by heading


@dataclass(frozen=True)
class Target(ABC):
    """A kind of target, with its calibration. A new instance is not calibrated yet."""

    name: ClassVar[str]  # as in `task.target`
    classifies: ClassVar[bool] = False  # each sample is in exactly one class
    has_probabilities: ClassVar[bool] = True  # `pooled` has log-probabilities on its last axis
    manifest_field: ClassVar[str]  # where a saved ensemble holds the calibration
    # The entries of `summary` that an ONNX file gives, and that calling an ensemble returns.
    onnx_outputs: ClassVar[tuple[str, ...]]
    call_outputs: ClassVar[tuple[str, ...]]
    calibration: Any = None

    # Training

    @classmethod
    @abstractmethod
    def for_training(cls, targets: np.ndarray, trained: bool) -> tuple[Self, Callable[..., Tensor]]:
        """The target and the loss for a model that is new, or else `trained` on such targets."""

    @property
    def output_units(self) -> tuple[float, float] | None:
        """The shift and the scale that turn a network's outputs into values, if they are values."""
        return None

    @abstractmethod
    def probe_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For linear probes' `outputs`, which are [fits, K, N]: the loss and its derivatives.

        The gradient is like `outputs`. The loss and the curvature are summed over the K outputs.
        """

    @abstractmethod
    def probe_loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> float:
        """The mean loss of [N, K] outputs, if a label is wrong with the chance `smoothing`."""

    # Pooling and calibrating

    @abstractmethod
    def member(self, outputs: Tensor) -> Tensor:
        """One member's outputs, in the form that `pool` gives for all of them."""

    @abstractmethod
    def pool(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the members' outputs, which are [M, N, ...], and their disagreement."""

    def running_means(self, members: np.ndarray) -> Iterator[np.ndarray]:
        """Of the first 1, 2, ... of `Outputs.members`."""
        # Probabilities are summed in log space, where they cannot underflow.
        for size, total in enumerate(np.logaddexp.accumulate(members), 1):
            yield total - math.log(size)

    def calibrated(
        self, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        """A copy that is calibrated on the two halves of the held-out samples, and on any folds."""
        return replace(self, calibration=self.calibration.fit(tuning, conformal, folds))

    # Predicting

    @abstractmethod
    def summary(self, pooled: Tensor, disagreement: Tensor, calibrated: bool) -> dict[str, Tensor]:
        """The prediction and its uncertainty, by name. This can be differentiated and exported."""

    def summarise(self, members: Tensor, calibrated: bool) -> dict[str, Tensor]:
        return self.summary(*self.pool(members), calibrated)

    def flagged(
        self, found: dict[str, Tensor], distance: Tensor | None, accept_from: float | None
    ) -> dict[str, Tensor]:
        """A `summary` with its distance, flag and decision, where there are any."""
        flags = is_beyond(distance, self.calibration.unfamiliar_above)
        found |= {k: x for k, x in [("distance", distance), ("unfamiliar", flags)] if x is not None}
        if accept_from is not None:
            found["decision"] = self.decisions(found, accept_from)
        return found

    @abstractmethod
    def check(self, coverage: float | None, max_error: float | None) -> float | None:
        """Raise unless these can be promised. Return the threshold that `max_error` needs."""

    def decisions(self, found: dict[str, Tensor], accept_from: float) -> Tensor:
        """[N] of indices into `DECISIONS`. Only a kind whose `check` gives a threshold has any."""
        raise NotImplementedError

    @abstractmethod
    def prediction(self, found: dict[str, Tensor], coverage: float | None) -> Any:
        """What `predict` returns, from the tensors that the ensemble computed."""

    def predicted(
        self, outputs: Outputs, coverage: float | None = None, max_error: float | None = None
    ) -> Any:
        """What `predict` returns for the samples with these outputs."""
        distance = None if outputs.distances is None else torch.tensor(outputs.distances)
        found = self.flagged(self._summary_of(outputs), distance, self.check(None, max_error))
        return self.prediction(found, coverage)

    def _summary_of(self, outputs: Outputs) -> dict[str, Tensor]:
        pooled, disagreement = map(torch.tensor, (outputs.pooled, outputs.disagreement))
        return self.summary(pooled.double(), disagreement.double(), calibrated=True)

    @abstractmethod
    def columns(self, prediction: Any, names: Sequence[str], with_probs: bool = False) -> Columns:
        """The cells of `hatchrun predict` and of predictions.csv. `names` are the labels'."""

    @abstractmethod
    def plain(self, pooled: np.ndarray) -> np.ndarray:
        """Uncalibrated probabilities or values, shaped like a network's outputs."""

    @abstractmethod
    def answers(self, plain: np.ndarray) -> np.ndarray:
        """The predicted values, from probabilities or values that are shaped like `plain`'s."""

    @abstractmethod
    def text(self, values: np.ndarray, names: Sequence[str]) -> list[str]:
        """Each sample's label, as a sheet gives it."""

    def suggestions(self, outputs: Outputs, names: Sequence[str]) -> list[str]:
        """Each sample's predicted label as text. It is empty if it would not fit into a cell."""
        if not names and self.plain(outputs.pooled[:1]).size > 1:
            return [""] * len(outputs.pooled)
        found = self._summary_of(outputs)
        return self.text(self.answers(found[self.call_outputs[0]].numpy()), names)

    # Judging

    @abstractmethod
    def image_scores(self, outputs: Outputs, calibrated: bool) -> ImageScores | ValueScores:
        """Each sample's scores, which do not depend on the other samples."""

    @abstractmethod
    def guessed(self, targets: np.ndarray) -> ImageScores | ValueScores:
        """The scores of the best prediction that is the same for all these samples."""

    def covered(self, outputs: Outputs, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """Whether each sample's set or interval holds its target, and how large that is."""
        raise NotImplementedError  # only for a kind whose `check` allows a coverage

    def has(self, values: np.ndarray, label: int) -> np.ndarray:
        """[N]: whether each sample has this label. Only for a kind whose outputs have names."""
        raise NotImplementedError

    @abstractmethod
    def doubts(self, outputs: Outputs, calibrated: bool) -> tuple[np.ndarray, np.ndarray]:
        """For each sample: how unlikely its target is, and whether that makes it a suspect."""

    @abstractmethod
    def margins(self, outputs: Outputs) -> np.ndarray:
        """[N]: how far each prediction is from being another. The smallest are worth labelling."""

    @abstractmethod
    def evidence(self, pooled: Tensor) -> Tensor:
        """[N]: how strongly the ensemble holds its prediction. Heat maps show what raises it."""

    def as_vectors(self, values: np.ndarray, size: int) -> np.ndarray:
        """[N, size]: the values as `plain` would give them, if the ensemble were certain."""
        return values.reshape(len(values), size).astype(float)


def numbers(values: Tensor | np.ndarray) -> list[str]:
    return [f"{value + 0.0:.6g}" for value in values.tolist()]  # adding 0 turns -0 into 0


def flag_columns(prediction: Any) -> Columns:
    """The columns `unfamiliar` and `decision`, where a prediction has them."""
    found = {name: getattr(prediction, name, None) for name in ("unfamiliar", "decision")}
    return {name: list(map(str, x.tolist())) for name, x in found.items() if x is not None}


def with_named_decisions(found: dict[str, Any]) -> dict[str, Any]:
    if "decision" in found:
        found["decision"] = np.array(DECISIONS)[found["decision"].numpy()]
    return found
