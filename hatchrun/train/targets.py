"""Label smoothing (Szegedy et al. 2016) and mixup (Zhang et al. 2018): both make targets soft."""

import numpy as np
import torch
from torch import Tensor

from hatchrun.data.batches import Batch
from hatchrun.methods.spec import Training
from hatchrun.models.inspection import embeddings
from hatchrun.train.problem import Problem
from hatchrun.utils.errors import HatchrunError


def mixup_weights(training: Training, seed: int, steps: int) -> np.ndarray:
    """For each step, mixup's weight of the original input. The input mixed in gets the rest."""
    alpha = training.mixup
    return np.random.default_rng(seed).beta(alpha, alpha, steps) if alpha else np.ones(steps)


def softened(x: Tensor, y: Tensor, weight: Tensor, training: Training, problem: Problem) -> Batch:
    """The batch after label smoothing and mixup. Mixup pairs the batch with its own reverse."""
    if not (training.mixup or training.label_smoothing):
        return x, y
    if not y.is_floating_point():
        classes = torch.arange(problem.model_info.output_size, device=y.device)
        y = (y[:, None] == classes).to(_dtype(problem))
    if training.label_smoothing:
        y = y * (1 - training.label_smoothing) + training.label_smoothing / y.shape[1]
    if training.mixup:
        x, y = (each.flip(0).lerp(each, weight.to(each.dtype)) for each in (x, y))
    return x, y


def check_softening(training: Training, problem: Problem) -> None:
    if training.label_smoothing and not problem.classifies:
        raise HatchrunError("train.label_smoothing is for classifiers.")
    if training.mixup and (not problem.example.is_floating_point() or embeddings(problem.template)):
        raise HatchrunError("train.mixup cannot mix inputs that are an embedding's indices.")
    soft = training.mixup or training.label_smoothing
    if soft and problem.classifies and not _takes_probabilities(problem):
        raise HatchrunError(
            "train.label_smoothing and train.mixup need a loss that takes class probabilities as "
            "its targets, as the default cross-entropy does."
        )


def _takes_probabilities(problem: Problem) -> bool:
    classes = problem.model_info.output_size
    logits, soft = torch.linspace(-1, 1, 2 * classes).view(2, -1), torch.eye(2, classes)
    try:
        found = problem.loss(logits.to(_dtype(problem)), soft.to(_dtype(problem)))
    except Exception:  # the user's own code may raise anything
        return False
    return bool(found.isfinite())


def _dtype(problem: Problem) -> torch.dtype:
    return torch.promote_types(problem.example.dtype, torch.float32)
