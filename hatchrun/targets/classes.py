"""Each sample is in exactly one of K classes. The members give a logit for each class."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hatchrun import metrics
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import Outputs
from hatchrun.calibration.rule import decision_codes
from hatchrun.metrics import ImageScores
from hatchrun.targets.base import Columns, Target, flag_columns, numbers, with_named_decisions


@dataclass(frozen=True)
class Prediction:
    """Of a classifier, on the CPU. Entropy and mutual information are in nats."""

    probs: Tensor  # [N, K]
    entropy: Tensor  # [N]: all of the uncertainty
    mutual_information: Tensor  # [N]: how much of that is the members' disagreement
    sets: Tensor | None = None  # [N, K] of bool, if a coverage was asked for
    # How far each input lies from the training set, and whether that is further than 95 % of the
    # held-out inputs. Both are None if nothing was held out.
    distance: Tensor | None = None
    unfamiliar: Tensor | None = None
    decision: np.ndarray | None = None  # [N] of "accept", "review" or "unfamiliar", given max_error

    @property
    def label(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def confidence(self) -> Tensor:
        return self.probs.amax(-1)


@dataclass(frozen=True)
class Classes(Target):
    name, classifies, manifest_field = "classes", True, "calibration"
    loss = staticmethod(cross_entropy)
    onnx_outputs = call_outputs = "probs", "entropy", "mutual_information"
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def for_training(cls, targets: np.ndarray, trained: bool) -> tuple[Self, Callable[..., Tensor]]:
        return cls(), cross_entropy

    def probe_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_probs, labels = outputs.log_softmax(1), targets.expand(len(outputs), 1, -1)
        losses, probs = -log_probs.gather(1, labels), log_probs.exp_()
        curvatures = 1 - probs.square().sum(1, keepdim=True)
        return losses, probs.scatter_(1, labels, -1, reduce="add"), curvatures

    def probe_loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> float:
        smoothing *= outputs.shape[1] / max(outputs.shape[1] - 1, 1)  # PyTorch's includes the label
        return float(cross_entropy(outputs, targets, label_smoothing=smoothing))

    def member(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(-1)

    def pool(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """The log of the mean probabilities, and the mutual information."""
        members = self.member(members)
        pooled = members.logsumexp(0) - math.log(members.shape[0])
        return pooled, (_entropy(pooled) - _entropy(members).mean(0)).clamp(min=0)

    def summary(self, pooled: Tensor, disagreement: Tensor, calibrated: bool) -> dict[str, Tensor]:
        if calibrated:
            pooled = pooled / self.calibration.temperature
            if self.calibration.bias:
                pooled = pooled + pooled.new_tensor(self.calibration.bias)
        log_probs = pooled.log_softmax(-1)
        found = {"probs": log_probs.exp(), "entropy": _entropy(log_probs)}
        # Disagreement is included in the entropy, which calibration may have lowered.
        return found | {"mutual_information": torch.minimum(disagreement, found["entropy"])}

    def check(self, coverage: float | None, max_error: float | None) -> float | None:
        if coverage is not None:
            self.calibration.check(coverage)
        return None if max_error is None else self.calibration.accept_from(max_error)

    def decisions(self, found: dict[str, Tensor], accept_from: float) -> Tensor:
        return decision_codes(found["probs"].amax(1).float(), found.get("unfamiliar"), accept_from)

    def prediction(self, found: dict[str, Tensor], coverage: float | None) -> Prediction:
        if coverage is not None:
            found["sets"] = torch.tensor(self.calibration.sets(found["probs"].numpy(), coverage))
        return Prediction(**with_named_decisions(found))

    def columns(
        self, prediction: Prediction, names: Sequence[str], with_probs: bool = False
    ) -> Columns:
        probs = prediction.probs.numpy()
        table = {
            "label": self.text(probs.argmax(1), names),
            "confidence": numbers(prediction.confidence),
            "entropy": numbers(prediction.entropy),
            "mutual_information": numbers(prediction.mutual_information),
        } | flag_columns(prediction)
        if prediction.sets is not None:
            chosen = map(np.flatnonzero, prediction.sets.numpy())
            ranked = (k[np.argsort(-probs[i, k], kind="stable")] for i, k in enumerate(chosen))
            table["set"] = [json.dumps(self.text(k, names), ensure_ascii=False) for k in ranked]
        if with_probs:
            table |= {f"p_{name}": numbers(p) for name, p in zip(names, probs.T, strict=True)}
        if prediction.distance is not None:
            table["distance"] = numbers(prediction.distance)
        return table

    def plain(self, pooled: np.ndarray) -> np.ndarray:
        return np.exp(pooled, dtype=np.float64)

    def answers(self, plain: np.ndarray) -> np.ndarray:
        return plain.argmax(1)

    def text(self, values: np.ndarray, names: Sequence[str]) -> list[str]:
        return [names[label] for label in values.tolist()]

    def image_scores(self, outputs: Outputs, calibrated: bool) -> ImageScores:
        log_probs = self.calibration.apply(outputs.pooled) if calibrated else outputs.pooled
        return metrics.image_scores(log_probs, outputs.targets)

    def guessed(self, targets: np.ndarray) -> ImageScores:
        frequencies, count = np.bincount(targets) / len(targets), len(targets)
        best, of_label = frequencies.argmax(), frequencies[targets]
        brier = frequencies @ frequencies - 2 * of_label + 1
        confidence = np.full(count, frequencies[best])
        return ImageScores(
            np.full(count, best), targets == best, confidence, -np.log(of_label), brier
        )

    def covered(self, outputs: Outputs, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        sets = self.calibration.sets(np.exp(self.calibration.apply(outputs.pooled)), coverage)
        return sets[np.arange(len(sets)), outputs.targets], sets.sum(1)

    def has(self, values: np.ndarray, label: int) -> np.ndarray:
        return values == label

    def doubts(self, outputs: Outputs, calibrated: bool) -> tuple[np.ndarray, np.ndarray]:
        scores = self.image_scores(outputs, calibrated)
        return -np.expm1(-scores.nll), ~scores.right

    def margins(self, outputs: Outputs) -> np.ndarray:
        second, first = np.exp(np.partition(self.calibration.apply(outputs.pooled), -2)[:, -2:]).T
        return first - second

    def evidence(self, pooled: Tensor) -> Tensor:
        """The log-odds of the predicted class."""
        label = self.summary(pooled, pooled[:, 0], True)["probs"].argmax(1, keepdim=True)
        return pooled.gather(1, label)[:, 0] - pooled.scatter(1, label, -1e9).logsumexp(1)

    def as_vectors(self, values: np.ndarray, size: int) -> np.ndarray:
        return (values[:, None] == np.arange(size)).astype(float)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)
