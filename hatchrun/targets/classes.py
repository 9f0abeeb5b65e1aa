"""Each sample is in exactly one of K classes. The members give a logit for each class."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hatchrun import metrics
from hatchrun.calibration.classes import DECISIONS, Calibration, decision_codes
from hatchrun.calibration.outputs import OutOfFold, Outputs
from hatchrun.targets.base import Target
from hatchrun.utils.files import escape_formula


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
    classifies = True
    loss = staticmethod(torch.nn.functional.cross_entropy)
    manifest_field = "calibration"
    onnx_outputs = call_outputs = "probs", "entropy", "mutual_information"
    calibration: Calibration = field(default_factory=Calibration)

    def member(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(-1)

    def pool(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """The log of the mean probabilities, and the mutual information."""
        members = self.member(members)
        pooled = members.logsumexp(0) - math.log(members.shape[0])
        return pooled, (_entropy(pooled) - _entropy(members).mean(0)).clamp(min=0)

    def calibrated(
        self, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        return type(self)(Calibration.fit(tuning, conformal, folds))

    def summarise(self, members: Tensor, calibrated: bool) -> dict[str, Tensor]:
        pooled, disagreement = self.pool(members)
        if calibrated:
            pooled = pooled / self.calibration.temperature
            if self.calibration.bias:
                pooled = pooled + pooled.new_tensor(self.calibration.bias)
        log_probs = pooled.log_softmax(-1)
        found = {"probs": log_probs.exp(), "entropy": _entropy(log_probs)}
        return found | {"mutual_information": torch.minimum(disagreement, found["entropy"])}

    def check(self, coverage: float | None, max_error: float | None) -> float | None:
        if coverage is not None:
            self.calibration.check(coverage)
        return None if max_error is None else self.calibration.accept_from(max_error)

    def decisions(self, found: dict[str, Tensor], accept_from: float) -> Tensor:
        return decision_codes(found["probs"].amax(1).float(), found.get("unfamiliar"), accept_from)

    def prediction(self, found: dict[str, Any], coverage: float | None) -> Prediction:
        if coverage is not None:
            found["sets"] = torch.tensor(self.calibration.sets(found["probs"].numpy(), coverage))
        if "decision" in found:
            found["decision"] = np.array(DECISIONS)[found["decision"].numpy()]
        return Prediction(**found)

    def scores(self, outputs: Outputs, bins: int = 15) -> dict[str, float]:
        return metrics.summary(outputs.pooled, outputs.targets, bins)

    @staticmethod
    def columns(
        paths: Sequence[object],
        classes: Sequence[str],
        probs: np.ndarray,
        mutual_information: np.ndarray,
        *,
        sets: np.ndarray | None = None,
        unfamiliar: np.ndarray | None = None,
        decision: Sequence[str] | np.ndarray | None = None,
        with_probs: bool = False,
    ) -> dict[str, list[str]]:
        """The CSV cells of `hatchrun predict` and of predictions.csv, by heading.

        An argument that is None has no column.
        """
        entropy = metrics.entropy(probs) + 0.0  # adding 0 turns -0 into 0
        table = {
            "path": [escape_formula(str(path)) for path in paths],
            "label": [escape_formula(classes[k]) for k in probs.argmax(1)],
            "confidence": _numbers(probs.max(1)),
            "entropy": _numbers(entropy),
            # Disagreement is included in the entropy, which calibration may have lowered.
            "mutual_information": _numbers(np.minimum(mutual_information, entropy)),
        }
        if unfamiliar is not None:
            table["unfamiliar"] = [str(bool(flag)) for flag in unfamiliar]
        if decision is not None:
            table["decision"] = list(map(str, decision))
        if sets is not None:
            chosen = map(np.flatnonzero, sets)
            ranked = (k[np.argsort(-probs[i, k], kind="stable")] for i, k in enumerate(chosen))
            table["set"] = [json.dumps([classes[k] for k in s], ensure_ascii=False) for s in ranked]
        if with_probs:
            table |= {f"p_{name}": _numbers(p) for name, p in zip(classes, probs.T, strict=True)}
        return table


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)


def _numbers(values: np.ndarray) -> list[str]:
    return [f"{value:.6g}" for value in values.tolist()]
