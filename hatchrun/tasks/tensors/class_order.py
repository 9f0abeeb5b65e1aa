"""Checking that the data's classes are those of a model that is already trained."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from hatchrun.data.tensors.samples import Samples, spread
from hatchrun.models.forward import outputs_on
from hatchrun.tasks.tensors.objective import Objective
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

SCORED = 512
SIGMAS = 4  # by which another order of the classes must win, in a sign test
REMEDY = (
    "Give the labels as the numbers of the model's outputs, from 0, or as a pandas Categorical "
    "with all of the model's classes in their order."
)


def check_class_order(
    models: Sequence[nn.Module], data: dict[str, Samples], objective: Objective
) -> None:
    """Refuse labels that would give the models' outputs the wrong names.

    Labels that are names were numbered from the data alone. So were numbers, where the data lacks
    some: 1 and 2 could be the last two of three classes, or the first two.
    """
    name, first = next(iter(data.items()))
    if not (objective.classes and objective.target.classifies) or objective.soft:
        return
    count, names = len(objective.classes), [*map(str, first.classes or [])]
    if names and len(names) < count:
        raise HatchrunError(
            f"The model has {count} classes, but {name} has only {abbreviate(names)}, so it is "
            f"unknown which outputs those are. {REMEDY}"
        )
    if not names and len(first.source.targets.unique()) == count:
        return
    rows = spread(first.source, SCORED)
    for model in models:
        outputs, labels = outputs_on(model, torch.contiguous_format, first.source.batches(rows, 32))
        predicted, present = outputs.argmax(1), labels.unique()
        usual = torch.arange(count)  # for each label, the output that most of its samples get
        usual[present] = torch.stack([predicted[labels == x].mode().values for x in present])
        moved = [int(x) for x in present if usual[x] != x]
        gains = (predicted == usual[labels]).int() - (predicted == labels).int()
        clear = gains.sum() > SIGMAS * math.sqrt(gains.abs().sum())
        # A weak model merges classes. Only another order moves several and keeps them all apart.
        if clear and len(moved) > 1 and len(usual[present].unique()) == len(present):
            found = (f"{objective.classes[x]} is its output {int(usual[x])}" for x in moved)
            raise HatchrunError(
                f"The model has the classes in another order than {name}: "
                f"{abbreviate([*found])}. {REMEDY}"
            )
