"""Members that share a frozen trunk: where to cut, and the task that their tops then have."""

import os
import shutil
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hatchrun.data.batches import ArraySource, BatchSource, is_augmented
from hatchrun.data.images.cache import CACHE_FOLDER
from hatchrun.inference.pooling import batch_size
from hatchrun.methods.planner import TaskInfo
from hatchrun.methods.widths import Layer
from hatchrun.models.cut import Cut, find_cuts
from hatchrun.models.inspection import evaluating
from hatchrun.models.reinit import clone, copy_of
from hatchrun.models.trace import trace_digest
from hatchrun.settings import Settings
from hatchrun.tasks.task import Task, Trunk
from hatchrun.tasks.trunk.activations import CachingSource, TrunkSource
from hatchrun.tasks.trunk.runner import TrunkRunner
from hatchrun.train.job import uses_bf16
from hatchrun.train.problem import Problem
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError, setting
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate

TOP_SHARE = 1 / 16  # under `auto`, the top has at least this share of the multiply-adds
MIN_TRUNK = 100_000  # multiply-adds; a smaller trunk saves no time, and only makes members alike
DISK_SHARE = 0.8  # of the free space, that the cache may take


@dataclass(frozen=True, eq=False)
class Sharing:
    """A task whose model is cut."""

    task: Task
    cut: Cut
    settings: Settings

    @cached_property
    def top(self) -> Problem:
        """The top's architecture, for planning. `top_task` gives it its data."""
        whole = self.task.problem
        with evaluating(trunk := self.cut.trunk(whole.template)):
            example = trunk(whole.example.clone()).contiguous()
        template = self.cut.top(whole.template)
        return replace(whole, template=template, build=partial(copy_of, template), example=example)

    @cached_property
    def info(self) -> TaskInfo:
        names = self.settings.task.layers

        def layers() -> dict[str, Layer]:
            found = self.top.layers(names)
            return found if self.task.splits else {name: found[name] for name in names or found}

        per_batch = self._is_augmented or not self._cache_fits
        return replace(
            self.task.info,
            layers=layers,
            model=self.top.model_info,
            share=self.cut.name,
            per_batch=per_batch,
            parameters=self.top.trained_parameters,
        )

    def top_task(self, model: nn.Module, device: torch.device) -> Task:
        """The task of the tops above the trunk of `model`, which has the trunk's final weights."""
        whole, example = self.task.problem, self.top.example[0]
        name, precision = self._trunk_digest(model), self.settings.train.precision
        size = batch_size(whole.model_info, device)
        half = self._trains_in_half
        bf16 = half and uses_bf16(precision, whole, whole.model_info.multiply_adds * size, device)

        def outputs(source: BatchSource, trunk: nn.Module, half: bool = False) -> BatchSource:
            """Of `trunk` on `source`, in float32 unless they are only trained on."""
            run = TrunkRunner(trunk, whole, half and bf16)
            if not self._cache_fits:
                return TrunkSource(source, run)
            stored = example.bfloat16() if half else example
            folder = self._folder / f"{name}-{digest([str(stored.dtype), run.bf16])[:6]}"
            return CachingSource(source, run, stored, folder, size)

        trunk = self.cut.trunk(model)
        train = outputs(self._train, trunk, half)
        if self._is_augmented:
            train = TrunkSource(self._train, TrunkRunner(trunk, whole, bf16))
        # Without a cache, each member would run the trunk on these again after every epoch.
        watched = self._cache_fits or self.settings.method.stop == "match"
        tuning = outputs(whole.tuning, trunk) if whole.tuning and watched else None
        key = digest([whole.key, self.cut.name, name, precision])
        problem = replace(self.top, key=key, train=train, tuning=tuning, trunk=name)
        if self.task.restore_units:  # what is scored comes in the user's own units
            self.task.restore_units(model := clone(model))
            trunk, name = self.cut.trunk(model), self._trunk_digest(model)
        parts = ("tuning", "conformal", "test")
        scored: dict[str, Any] = {part: outputs(getattr(self.task, part), trunk) for part in parts}
        # Shares the training cache, unless the two come in different units.
        scored["train"] = (
            outputs(self.task.train, trunk, half) if self.task.restore_units else train
        )
        shared = Trunk(self.cut, model, self.task, TrunkRunner(trunk, whole, False))
        return replace(self.task, problem=problem, trunk=shared, **scored)

    @property
    def _trains_in_half(self) -> bool:
        problem, precision = self.task.problem, self.settings.train.precision
        return precision != "fp32" and problem.classifies and problem.example.dtype != torch.float64

    def _trunk_digest(self, model: nn.Module) -> str:
        weights = model.state_dict()
        used = {key: weights[key] for key in self.cut.frozen & weights.keys()}
        calls = trace_digest(self.cut.trunk(model), self.task.problem.example)
        return digest([self.cut.name, calls, tensors_digest(used)])

    @cached_property
    def _train(self) -> BatchSource:
        """Without the shifts that a folder's images get by default."""
        source = self.task.problem.train
        if isinstance(source, ArraySource) and self.settings.task.crop == "auto":
            return replace(source, padding=0)
        return source

    @property
    def _is_augmented(self) -> bool:
        return is_augmented(self._train)

    @property
    def _folder(self) -> Path:
        return Path(self.settings.data_dir).absolute() / CACHE_FOLDER / "trunks"

    @cached_property
    def _cache_fits(self) -> bool:
        task, folder = self.task, self._folder
        trained: float = len(self._train) * (not self._is_augmented)
        trained *= 0.5 if self._trains_in_half else 1
        samples = trained + len(task.tuning) + len(task.conformal) + len(task.test)
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        # What is cached already counts as room, so that a resumed run decides as it did before.
        room = shutil.disk_usage(nearest).free + sum(x.stat().st_size for x in folder.glob("*/*"))
        fits = samples * self.top.example[0].nbytes <= DISK_SHARE * room
        return fits and os.access(nearest, os.W_OK)


def with_filled_cache(problem: Problem, device: torch.device) -> Problem:
    def filled(source: BatchSource | None) -> Any:
        return source.to(device) if isinstance(source, CachingSource) else source

    return replace(problem, train=filled(problem.train), tuning=filled(problem.tuning))


def sharing_of(task: Task, settings: Settings) -> Sharing | None:
    """What `method.share` stands for on this task."""
    share, recipe, problem = settings.method.share, settings.recipe, task.problem
    start = recipe.scratch if task.info.weights == "scratch" else recipe.trained
    if share == "none" or (share == "auto" and not start.share):
        return None
    cuts = find_cuts(problem.template, problem.example)
    named = [*(settings.task.layers or ()), *(settings.widening.widths or ())]

    def works(cut: Cut) -> bool:
        return cut.keeps_function(problem.template, problem.example)

    def in_trunk(cut: Cut) -> list[str]:
        return [name for name in named if f"{name}.weight" in cut.frozen]

    if share == "auto":
        work = problem.model_info.multiply_adds
        for cut in reversed(cuts.values()):
            large = cut.top_fraction >= TOP_SHARE and (1 - cut.top_fraction) * work >= MIN_TRUNK
            if large and works(cut):
                sharing = Sharing(task, cut, settings)
                if in_trunk(cut):
                    return None
                if sharing.info.layers():  # or hatching would have nothing to widen
                    return sharing
        return None
    key = setting("method.share")
    if share not in cuts or not works(cuts[share]):
        # Of several cuts with the same weights below them, only the last is listed.
        distinct = {cut.frozen: cut for cut in cuts.values()}
        possible = [cut.name for cut in distinct.values() if works(cut)]
        raise HatchrunError(
            f"{key}={share} cannot be shared: it must name a module whose output is all that the "
            "rest of the model reads, with weights on both sides. Possible: "
            f"{abbreviate(['none', *possible], 60)}."
        )
    if below := in_trunk(cuts[share]):
        raise HatchrunError(
            f"{key}={share} freezes {abbreviate(below)}, so that cannot be widened. Share less, "
            f"or name later layers in {setting('task.layers')}."
        )
    return Sharing(task, cuts[share], settings)
