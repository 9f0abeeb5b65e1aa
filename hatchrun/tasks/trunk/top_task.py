"""The task of the tops: the layers that members train above a shared, frozen trunk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data import Images
from hatchrun.data.batches import ArraySource, BatchSource, is_augmented
from hatchrun.methods import Plan
from hatchrun.methods.planner import Weights
from hatchrun.methods.widths import Layer
from hatchrun.models.cut import Cut
from hatchrun.models.forward import prediction_batch_size
from hatchrun.models.inspection import evaluating
from hatchrun.models.reinit import clone, copy_of
from hatchrun.runfolder.result import NetworkSummary
from hatchrun.settings import MAX_WIDTH, Settings
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk import cache
from hatchrun.tasks.trunk.activations import CachedTrunk, CachingSource, TrunkSource
from hatchrun.tasks.trunk.cache import trunk_digest
from hatchrun.tasks.trunk.runner import TrunkRunner
from hatchrun.train.initial import load_network
from hatchrun.train.job import uses_bf16
from hatchrun.train.store import MemoryStore
from hatchrun.utils.errors import setting

TOP_STEP = 12  # the most units that a trained top's layers gain from one member to the next


@dataclass(frozen=True, eq=False)
class Sharing:
    """A task whose model is cut into a trunk and a top, and how the trunk's outputs are made."""

    task: Task
    cut: Cut
    settings: Settings

    def top_task(self) -> TopTask:
        """For planning. `with_data` completes it."""
        task, whole, names = self.task, self.task.problem, self.settings.task.layers
        template, key = self.cut.top(whole.template), f"{whole.key}/{self.cut.name}"
        build = partial(copy_of, template)
        top = replace(whole, key=key, template=template, build=build, example=self._example)

        def layers() -> dict[str, Layer]:
            found = top.layers(names)
            step = MAX_WIDTH if task.info.weights == Weights.SCRATCH else TOP_STEP
            order = found if task.splits else names or found
            return {name: replace(found[name], max_step=step) for name in order}

        per_batch = self._is_augmented or not self._cache_fits
        info = replace(task.info, fine_tuning=key, layers=layers, common_batches=per_batch)
        info = replace(info, model=top.model_info, parameters=top.trained_parameters)
        how = "for each batch" if per_batch else "once for each input"
        if per_batch and info.folds:
            how += f" of each member, which {setting('validation')}=N would avoid"
        changes: dict[str, Any] = {"problem": top, "info": info, "sharing": self}
        changes["manifest"] = task.manifest.model_copy(update={"share": self.cut.name})
        changes["remarks"] = [f"{'trunk':<11}up to {self.cut.name}, shared and run {how}"]
        return TopTask(**vars(task) | changes)

    def with_data(self, top: TopTask, model: nn.Module, device: torch.device) -> TopTask:
        """`top` on the outputs of the trunk of `model`, which has the trunk's final weights."""
        whole, example = self.task.problem, self._example[0]
        name, precision = (
            trunk_digest(self.cut, model, whole.example),
            self.settings.train.precision,
        )
        size = prediction_batch_size(whole.model_info, device)
        data_dir, work = self.settings.data_dir, whole.model_info.multiply_adds * size
        bf16 = self._may_round and uses_bf16(precision, whole, work, device)
        half = bf16 or self._stores_half

        def runner(trunk: nn.Module, bf16: bool) -> TrunkRunner:
            return TrunkRunner(trunk, whole.example, whole.model_info, bf16)

        def outputs(source: BatchSource, trunk: nn.Module, half: bool = False) -> BatchSource:
            """The outputs of `trunk` on `source`. `half` allows bfloat16, for training only."""
            stored = example.bfloat16() if half else example
            folders = [cache.outputs_folder(data_dir, name, stored.dtype, half and bf16)]
            folders += [cache.outputs_folder(data_dir, name, example.dtype)] if half else []
            run = CachedTrunk(runner(trunk, half and bf16), stored, folders)
            if self._cache_fits:
                return CachingSource(source, run, size, cache.room_for_networks(model))
            return TrunkSource(source, run)

        trunk = self.cut.trunk(model)
        train = outputs(self._train, trunk, half)
        if self._is_augmented:
            train = TrunkSource(self._train, runner(trunk, bf16))
        # Without a cache, each member would run the trunk on these again after every epoch.
        watched = self._cache_fits or self.settings.method.stop == "match"
        tuning = outputs(whole.tuning, trunk) if whole.tuning and watched else None
        problem = replace(top.problem, train=train, tuning=tuning, inputs_digest=name)
        if self.task.restore_units:  # what is scored comes in the user's own units
            self.task.restore_units(model := clone(model))
            trunk, name = self.cut.trunk(model), trunk_digest(self.cut, model, whole.example)
        splits = "tuning", "conformal", "test"
        data: dict[str, Any] = {x: outputs(getattr(self.task, x), trunk) for x in splits}
        # The training samples' outputs are cached once, unless they are needed in two units.
        data["train"] = outputs(self.task.train, trunk, half) if self.task.restore_units else train
        data |= {"trunk": (self.cut, model), "run_trunk": runner(trunk, False)}
        return replace(top, problem=problem, **data)

    @cached_property
    def _example(self) -> Tensor:
        """One of the trunk's outputs."""
        with evaluating(trunk := self.cut.trunk(self.task.problem.template)):
            return trunk(self.task.problem.example.clone()).contiguous()

    @property
    def _stores_half(self) -> bool:
        """A pretrained trunk's outputs are usually there in float32, from the search for shots."""
        return self._may_round and self.task.info.weights != Weights.PRETRAINED

    @property
    def _may_round(self) -> bool:
        problem, precision = self.task.problem, self.settings.train.precision
        return precision != "fp32" and problem.classifies and problem.example.dtype != torch.float64

    @cached_property
    def _train(self) -> BatchSource:
        """The training data, without the random shifts that a folder's images get by default."""
        source = self.task.problem.train
        if isinstance(source, ArraySource) and self.settings.task.crop == "auto":
            return replace(source, padding=0)
        return source

    @property
    def _is_augmented(self) -> bool:
        return is_augmented(self._train)

    @cached_property
    def _cache_fits(self) -> bool:
        """Whether the outputs that the cache lacks can be added to it."""
        task, size = self.task, self._example[0].nbytes
        sizes = [(source, size) for source in (task.tuning, task.conformal, task.test)]
        if not self._is_augmented:
            sizes.append((self._train, size // 2 if self._stores_half else size))
        total = sum(len(source) * size for source, size in sizes)
        root = cache.trunks_folder(self.settings.data_dir)
        model, example = task.problem.template, task.problem.example
        reserved = cache.room_for_networks(model)
        if cache.has_room([root, *root.glob("*/")], total, 0, reserved):
            return True
        # A SeedNet's trunk has no digest until it is trained, so any of the trunks may be that one.
        from_scratch = task.info.weights == Weights.SCRATCH
        name = "" if from_scratch else trunk_digest(self.cut, model, example)
        held = cache.ActivationCache(folders := list(root.glob(f"{name}*/")))
        cached = sum(held.count(source) * size for source, size in sizes)
        return cache.has_room(folders or [root], total - cached, cached, reserved)


@dataclass(frozen=True, eq=False, kw_only=True)
class TopTask(Task):
    """Its model is the top, and its inputs are the trunk's outputs.

    It can be planned at once. It gets its data in `prepared`, since the trunk may be a SeedNet's.
    """

    sharing: Sharing
    run_trunk: TrunkRunner | None = None

    @property
    def whole(self) -> Task:
        return self.sharing.task

    def prepared(self, plans: Sequence[Plan], store: MemoryStore, device: torch.device) -> Task:
        whole, root = self.whole.problem, plans[0].members[0].lineage[0]
        trained = root.problem == whole.key
        model = load_network(whole, root, store.weights(root)) if trained else whole.template
        task = self.sharing.with_data(self, model, device)
        specs = [x for plan in plans for x in plan.networks.values() if x.problem != whole.key]
        for spec in specs:
            # A SeedNet that was trained again on another machine has other weights.
            record = store.record(spec)
            if record and record.inputs and record.inputs.digest != task.problem.inputs_digest:
                store.forget(spec)
        if all(map(store.record, specs)):
            return task

        def filled(source: BatchSource | None) -> Any:
            return source.to(device) if isinstance(source, CachingSource) else source

        # The cache is filled here, once and on all cores, and the workers only read it.
        train, tuning = filled(task.problem.train), filled(task.problem.tuning)
        return replace(task, problem=replace(task.problem, train=train, tuning=tuning))

    def source(self, images: Images) -> BatchSource:
        assert self.run_trunk
        return TrunkSource(super().source(images), self.run_trunk)

    def overhead(self, plan: Plan, store: MemoryStore) -> list[NetworkSummary]:
        whole, top = self.whole.problem.model_info, self.problem.model_info
        records = [x for spec in plan.members[-1].lineage if (x := store.record(spec))]
        passes = sum(x.epochs for x in records[1:]) if self.info.common_batches else 1
        if self.info.common_batches and self.info.folds:  # each member then has its own batches
            passes *= len(plan.members)
        trunk = records[-1].inputs
        assert trunk
        cost = passes / 3, trunk.seconds  # a forward pass is a third of an epoch's work
        sizes = whole.parameters - top.parameters, whole.multiply_adds - top.multiply_adds
        return [NetworkSummary("trunk", trunk.digest, False, False, {}, *cost, *sizes, [], True)]
