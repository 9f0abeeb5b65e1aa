"""A task: the model, the data and the loss. The command line and the library each make one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from hatchrun.data import Images, Splits
from hatchrun.data.batches import ArraySource, BatchSource
from hatchrun.inference.manifest import TaskManifest
from hatchrun.methods import Plan
from hatchrun.methods.planner import TaskInfo
from hatchrun.models.cut import Cut
from hatchrun.runfolder.result import NetworkSummary
from hatchrun.targets import Target
from hatchrun.train.problem import Problem
from hatchrun.train.store import MemoryStore


@dataclass(frozen=True, eq=False)
class Task:
    """A task may be derived from another: see `TopTask`, which overrides most of the methods."""

    problem: Problem  # what training needs
    info: TaskInfo  # what planning needs
    manifest: TaskManifest  # what a saved ensemble needs
    target: Target
    # The data that is scored, as `predict` would get it. Any of it may be empty.
    train: BatchSource
    tuning: BatchSource  # held out: may stop training, and calibrates
    conformal: BatchSource  # held out: calibrates, and alone sets conformal thresholds
    test: BatchSource
    # By the name of the split: a number for each sample, which is equal within a cluster.
    clusters: Mapping[str, np.ndarray | None]
    splits: Splits | None = None  # the images, if the data is a folder or a built-in set
    # Rewrites a trained network in place, if it was trained in other units than the user's.
    restore_units: Callable[[nn.Module], None] | None = None
    model_name: str | None = None  # what `task.model=auto` chose
    trunk: tuple[Cut, nn.Module] | None = None  # as `inference.parts.Part` takes it
    one_shape: bool = True  # of all inputs. A trunk's outputs can be cached only then.
    remarks: Sequence[str] = ()  # further lines for the printed plan

    @property
    def classes(self) -> list[str]:
        return [str(label) for label in self.manifest.classes or []]

    @property
    def is_folder(self) -> bool:
        """Whether the data is a user's image files."""
        return bool(self.splits and self.splits.record)

    @property
    def whole(self) -> Task:
        """The task on the user's own inputs: this one, unless it is derived from another."""
        return self

    def prepared(self, plans: Sequence[Plan], store: MemoryStore, device: torch.device) -> Task:
        """This task ready for training, once the plans' networks on the `whole` task are stored."""
        return self

    def source(self, images: Images) -> BatchSource:
        """Images from elsewhere, as this task's networks take them."""
        assert self.manifest.scaling
        return ArraySource.of(images, self.manifest.scaling)

    def overhead(self, plan: Plan, store: MemoryStore) -> list[NetworkSummary]:
        """What the ensemble costs beyond the networks in its plan."""
        return []
