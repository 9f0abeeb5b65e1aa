"""Each sample has any number of labels, or a mask: every output is a separate yes or no.

The members give a logit for each output. Pooling makes each a pair of classes, no and yes.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from hatchrun.calibration.labels import LabelCalibration
from hatchrun.calibration.outputs import Outputs
from hatchrun.calibration.rule import decision_codes
from hatchrun.metrics import ImageScores
from hatchrun.targets.base import Columns, Target, flag_columns, numbers, with_named_decisions
from hatchrun.utils.errors import HatchrunError


@dataclass(frozen=True)
class Labels:
    """A multi-label prediction, on the CPU."""

    probs: Tensor  # of yes, shaped like the model's output
    disagreement: Tensor  # the variance of the members' probabilities
    confidence: Tensor  # [N]: the probability that every label is right, if they are independent
    distance: Tensor | None = None  # these three are as for a classifier
    unfamiliar: Tensor | None = None
    decision: np.ndarray | None = None

    @property
    def labels(self) -> Tensor:
        """Of bool, like `probs`."""
        return self.probs > 0.5

    @property
    def mean(self) -> Tensor:
        """Of each target, which is 0 or 1."""
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)


@dataclass(frozen=True)
class MultiLabel(Target):
    name = manifest_field = "multilabel"
    loss = staticmethod(binary_cross_entropy_with_logits)
    onnx_outputs, call_outputs = ("probs", "confidence"), ("probs", "disagreement")
    calibration: LabelCalibration = field(default_factory=LabelCalibration)

    @classmethod
    def for_training(cls, targets: np.ndarray, trained: bool) -> tuple[Self, Callable[..., Tensor]]:
        return cls(), binary_cross_entropy_with_logits

    def probe_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        targets, probs = targets.T.expand_as(outputs), outputs.sigmoid()
        losses = binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        curvatures = (probs * (1 - probs)).sum(1, keepdim=True)
        return losses.sum(1, keepdim=True), probs.sub_(targets), curvatures

    def probe_loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> float:
        smoothed = targets.lerp(1 - targets, smoothing)
        return float(binary_cross_entropy_with_logits(outputs, smoothed))

    def member(self, outputs: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(outputs), outputs], -1).log_softmax(-1)

    def pool(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """The log of the mean probabilities of no and yes, and the variance of those of yes."""
        pooled = self.member(members).logsumexp(0) - math.log(members.shape[0])
        return pooled, members.sigmoid().var(0, correction=0)

    def summary(self, pooled: Tensor, disagreement: Tensor, calibrated: bool) -> dict[str, Tensor]:
        log_odds = self._log_odds(pooled, calibrated)
        confidence = self.member(log_odds.abs())[..., 1].sum(1).exp()
        probs = log_odds.sigmoid().reshape(-1, *pooled.shape[1:-1])
        return {"probs": probs, "disagreement": disagreement, "confidence": confidence}

    def _log_odds(self, pooled: Tensor, calibrated: bool) -> Tensor:
        """[N, outputs]."""
        log_odds = (pooled[..., 1] - pooled[..., 0]).unsqueeze(-1).flatten(1)
        scaling = pooled.new_tensor([self.calibration.temperatures, self.calibration.biases])
        return log_odds / scaling[0] + scaling[1] if calibrated else log_odds

    def check(self, coverage: float | None, max_error: float | None) -> float | None:
        if coverage is not None:
            raise HatchrunError(
                "coverage is for classes or a regression. Multi-label targets take a max_error."
            )
        return None if max_error is None else self.calibration.accept_from(max_error)

    def decisions(self, found: dict[str, Tensor], accept_from: float) -> Tensor:
        return decision_codes(found["confidence"].float(), found.get("unfamiliar"), accept_from)

    def prediction(self, found: dict[str, Tensor], coverage: float | None) -> Labels:
        return Labels(**with_named_decisions(found))

    def columns(
        self, prediction: Labels, names: Sequence[str], with_probs: bool = False
    ) -> Columns:
        table = {"labels": self.text(prediction.labels.numpy(), names)}
        if with_probs:
            pairs = zip(names, prediction.probs.T, strict=True)
            table |= {f"p_{name}": numbers(probs) for name, probs in pairs}
        return table | flag_columns(prediction)

    def plain(self, pooled: np.ndarray) -> np.ndarray:
        return np.exp(pooled[..., 1], dtype=np.float64)

    def answers(self, plain: np.ndarray) -> np.ndarray:
        return _rows(plain)

    def text(self, values: np.ndarray, names: Sequence[str]) -> list[str]:
        present = ([names[k] for k in np.flatnonzero(row).tolist()] for row in _rows(values))
        return [json.dumps(each, ensure_ascii=False) for each in present]

    def _log_probs(self, pooled: np.ndarray, calibrated: bool) -> np.ndarray:
        return (self.calibration if calibrated else LabelCalibration()).apply(pooled)

    def image_scores(self, outputs: Outputs, calibrated: bool) -> ImageScores:
        """A sample is right if all its labels are. NLL and Brier score are means over those."""
        no, yes = np.moveaxis(self._log_probs(outputs.pooled, calibrated), 2, 0)
        targets = outputs.targets.reshape(yes.shape)
        return ImageScores(
            predicted=yes > no,
            right=((yes > no) == _rows(targets)).all(1),
            confidence=np.exp(np.maximum(yes, no).sum(1)),
            nll=-(targets * yes + (1 - targets) * no).mean(1),
            brier=np.square(np.exp(yes) - targets).mean(1),
        )

    def guessed(self, targets: np.ndarray) -> ImageScores:
        yes = np.broadcast_to(targets.mean(0, dtype=float).clip(1e-9, 1 - 1e-9), targets.shape)
        return self.image_scores(Outputs(np.log(np.stack([1 - yes, yes], -1)), targets), False)

    def has(self, values: np.ndarray, label: int) -> np.ndarray:
        return values.reshape(len(values), math.prod(values.shape[1:]))[:, label] > 0.5

    def doubts(self, outputs: Outputs, calibrated: bool) -> tuple[np.ndarray, np.ndarray]:
        """The chance that the most doubtful of a sample's labels is wrong."""
        probs = np.exp(self._log_probs(outputs.pooled, calibrated)[..., 1])
        worst = np.abs(probs - outputs.targets.reshape(probs.shape)).max(1)
        return worst, worst > 0.5

    def margins(self, outputs: Outputs) -> np.ndarray:
        """The log of the confidence."""
        return self.calibration.apply(outputs.pooled).max(2).sum(1)

    def evidence(self, pooled: Tensor) -> Tensor:
        """The summed log-odds of the predicted labels, or with none that of the likeliest."""
        log_odds = self._log_odds(pooled, True)
        is_shown = (log_odds > 0) | (log_odds == log_odds.amax(1, keepdim=True))
        return (log_odds * is_shown).sum(1)


def _rows(values: np.ndarray) -> np.ndarray:
    """[N, outputs] of bool."""
    return values.reshape(len(values), math.prod(values.shape[1:])) > 0.5
