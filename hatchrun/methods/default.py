"""What `method=auto` stands for."""

import math
from collections.abc import Iterable

from hatchrun.methods.planner import TaskInfo, Weights
from hatchrun.settings import Settings

AUTO = "auto"
USUAL = "hatch_b"  # it serves every task, so it also stands in until the task is known


def choose(settings: Settings, tasks: Iterable[TaskInfo]) -> str:
    """A chain where that is better, unless a setting asks for one SeedNet or lists widths."""
    method, scratch = settings.method, settings.recipe.scratch
    shares = method.share != "none" and (scratch.share or method.share != "auto")
    needs_seednet = shares or method.seednet != "new" or method.stop != "budget"
    if needs_seednet or settings.widening.widths:  # a chain's widths may not fall
        return USUAL
    fewest = scratch.chain_from or math.inf

    def chain_wins(task: TaskInfo) -> bool:
        """On little data, and for a network without convolutions, it only ties."""
        is_large = task.train_size >= fewest and task.model.kernel_weights > 0
        return is_large and task.weights == Weights.SCRATCH and not task.folds

    return "hatch_chain" if all(map(chain_wins, tasks)) else USUAL
