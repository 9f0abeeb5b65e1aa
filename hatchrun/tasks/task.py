"""A task: the model, the data and the loss. The command line and the library each make one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hatchrun.data import Splits
from hatchrun.data.batches import BatchSource
from hatchrun.methods.planner import TaskInfo
from hatchrun.models.cut import Cut
from hatchrun.train.problem import Problem


@dataclass(frozen=True)
class Trunk:
    """What lies below a task whose networks are only tops."""

    cut: Cut
    model: nn.Module  # a whole model with the trunk's weights, in the user's own units
    whole: Task
    run: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Task:
    problem: Problem  # what training needs
    info: TaskInfo  # what planning needs
    # The data that is scored, as `predict` would get it. Any of it may be empty.
    train: BatchSource
    tuning: BatchSource  # held out: may stop training, and sets the temperature
    conformal: BatchSource  # held out: sets conformal thresholds and nothing else
    test: BatchSource
    manifest: dict[str, Any]  # the fields of a saved ensemble's manifest that the task decides
    splits: Splits | None = None  # the images, if the data is a folder or a built-in set
    # Rewrites a trained network in place, if it was trained in other units than the user's.
    restore_units: Callable[[nn.Module], None] | None = None
    trunk: Trunk | None = None
    model_name: str | None = None  # what `task.model=auto` chose

    @property
    def classes(self) -> list[str]:
        count = self.problem.model_info.output_shape[0] if self.problem.classifies else 0
        return self.manifest.get("classes") or [str(label) for label in range(count)]
