"""Scoring a user's checkpoint before anything is trained from it.

A checkpoint records neither its class order nor its pixel scaling. With the wrong ones it scores
badly, and every ensemble that is trained from it would look like a great gain.
"""

import logging

import numpy as np
import torch
from torch import nn

from hatchrun.data import Splits
from hatchrun.data.batches import ArraySource
from hatchrun.data.images.scaling import Scaling
from hatchrun.data.splitting import draws
from hatchrun.models.forward import outputs_on
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

# The checkpoint is scored on IMAGES images or PER_CLASS a class, whichever is more, if there are
# that many.
IMAGES, PER_CLASS = 300, 6
GOOD = 0.85  # above this accuracy no other scaling is tried
CLEAR_GAIN = 0.15  # the accuracy that another scaling must gain to count as the right one
NEAR_CHANCE = 0.1  # up to this fraction of the way from chance accuracy to 1 counts as guessing
USUAL_SCALINGS = [
    Scaling((0.0,), (1.0,)),  # pixels from 0 to 1
    Scaling((0.5,), (0.5,)),  # from -1 to 1
    Scaling((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
    Scaling((0.0,), (0.00392157,)),  # from 0 to 255
]


def check_checkpoint(model: nn.Module, splits: Splits, scaling: Scaling) -> None:
    """Refuse a checkpoint that does better with another class order or scaling, or only guesses."""
    classes, channels = splits.classes, len(scaling.mean)
    sets = [images for images in (splits.tuning, splits.conformal) if len(images)]
    where = "held-out"
    if sum(map(len, sets)) < max(PER_CLASS * len(classes), 40):
        sets, where = [*sets, splits.train], "held-out and training" if sets else "training"
    most = max(IMAGES, PER_CLASS * len(classes)) // len(sets)
    chosen = [(images, draws.sample(images.labels, most)) for images in sets]
    labels = np.concatenate([images.labels[rows] for images, rows in chosen])

    def predict(scaling: Scaling) -> np.ndarray:
        batches = (
            batch
            for images, rows in chosen
            for batch in ArraySource.of(images, scaling).batches(torch.from_numpy(rows), 32)
        )
        return outputs_on(model, torch.contiguous_format, batches)[0].argmax(1).numpy()

    predicted = predict(scaling)
    right = predicted == labels
    accuracy = right.mean()
    score = f"task.checkpoint gets {accuracy:.0%} of {len(labels):,} {where} images right"
    best, fixes = _best_order(predicted, labels, classes)
    others = [*USUAL_SCALINGS, Scaling(splits.mean, splits.std)]
    for other in others if best.mean() < GOOD else []:
        if len(other.mean) <= channels and other != scaling:
            found, order = _best_order(predict(other), labels, classes)
            margin = 0 if fixes else CLEAR_GAIN
            if found.mean() > best.mean() + margin and _is_better(found, right):
                mean, std = (",".join(f"{x:.6g}" for x in each) for each in (other.mean, other.std))
                scaled = f"with another scaling: pass task.mean=[{mean}] task.std=[{std}]"
                best, fixes = found, [scaled, *order]
    if fixes:
        raise HatchrunError(f"{score}, but about {best.mean():.0%} {'; and '.join(fixes)}.")

    # The accuracy of the same predictions, if they were dealt out to the images at random.
    frequencies = [np.bincount(x, minlength=len(classes)) / len(x) for x in (predicted, labels)]
    chance = frequencies[0] @ frequencies[1]
    if accuracy < chance + min(NEAR_CHANCE * (1 - chance), 2 * chance + 1e-9):
        raise HatchrunError(
            f"{score}, which is no better than guessing, and no class order or usual scaling "
            "helps. Check that it was trained on these classes, and give the task.image_size, "
            "task.mean and task.std that it was trained with."
        )
    log.info(f"{score}.")


def _best_order(
    predicted: np.ndarray, labels: np.ndarray, classes: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Which predictions are right in the best class order, with advice if that order is new."""
    right = predicted == labels
    if right.all():
        return right, []
    # An order scores too well on the images that it was fitted to. So each half of the images is
    # scored with the order that was fitted to the other half.
    half = np.argsort(np.argsort(labels, kind="stable")) % 2 == 0
    reordered = right.copy()
    for rows in (half, ~half):
        order = _matching(predicted[~rows], labels[~rows], len(classes))
        reordered[rows] = order[predicted[rows]] == labels[rows]
    if not _is_better(reordered, right):
        return right, []
    names = ", ".join(classes[label] for label in _matching(predicted, labels, len(classes)))
    return reordered, [
        f"if its outputs are the classes in the order {names}. Rename the class folders so that "
        "they sort in that order, for example with a prefix such as 01_"
    ]


def _matching(predicted: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The class for each output that makes most predictions right.

    Ties favour the present order.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    confusion = np.eye(count) / 2
    np.add.at(confusion, (predicted, labels), 1)
    return linear_sum_assignment(confusion, maximize=True)[1]


def _is_better(new: np.ndarray, old: np.ndarray) -> bool:
    """McNemar's test at three standard deviations, on which predictions are right."""
    gained, lost = (new & ~old).sum(), (old & ~new).sum()
    return bool(gained - lost > 3 * np.sqrt(gained + lost) and gained > 2 * lost)
