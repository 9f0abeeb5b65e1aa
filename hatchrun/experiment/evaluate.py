"""Ensembles' outputs, from their networks' outputs, which are computed once and stored."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.calibration.outputs import UNMEASURED, OutOfFold, Outputs, joined
from hatchrun.data.batches import BatchSource, SomeRows
from hatchrun.data.tensors.samples import spread
from hatchrun.inference.distance import (
    MAX_REFERENCES,
    FeatureDistance,
    feature_layers,
    is_table,
    tapped,
)
from hatchrun.inference.parts import in_turn
from hatchrun.kernels.inference import for_inference
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.kernels.side_by_side import FastMemberRunner
from hatchrun.methods import NetworkSpec, Plan
from hatchrun.models.forward import over_batches, prediction_batch_size
from hatchrun.models.inspection import fastest_memory_format, without_head
from hatchrun.models.reinit import seeded
from hatchrun.tasks.task import Task
from hatchrun.train.initial import load_network
from hatchrun.train.store import MemoryStore
from hatchrun.utils.checksummed import Tensors, detached
from hatchrun.utils.errors import HatchrunError, setting
from hatchrun.utils.lazy import LazyRows

type Step = Callable[[Tensor], list[Tensor]]

TSNE_IMAGES = 2000
POOLED_AT_ONCE = 2**21  # of the members' outputs


def pooled_outputs(
    parts: Sequence[TrainedPart],
    data: Callable[[Task], BatchSource],
    store: MemoryStore | None = None,
) -> Outputs:
    """The outputs of all the parts' members together, on the samples that `data` gives for a task.

    With another `store` for the networks' outputs, the distances are left out.
    """
    first, sources = parts[0], [data(part.task) for part in parts]
    target, count = first.task.target, len(sources[0])
    distances = None if store else first.distances(sources[0])
    stored = in_turn(x.body_outputs(y, store) for x, y in zip(parts, sources, strict=True))
    size = max(first.task.problem.model_info.output_size, stored[0].shape[1])
    step, chunks = max(1, POOLED_AT_ONCE // (size * (first.plan.samples or len(stored)))), []
    # Only a run of one part can sample its members, so the first part's method serves for all.
    for rows in torch.arange(count).split(step):
        members = first.member_outputs(torch.stack([each[rows] for each in stored]))
        shown = members[: first.size if first.plan.samples else 0].transpose(0, 1)
        chunks.append((*target.pool(members.double()), shown.to(torch.float32, copy=True)))
    pooled, disagreement, sampled = map(torch.cat, zip(*chunks, strict=True))
    shape = count, *first.task.manifest.output_shape
    each = [
        LazyRows(lambda rows: target.member(rows).numpy(), outputs.reshape(shape))
        for outputs in sampled.unbind(1) or stored
    ]
    return Outputs(
        pooled.numpy(), sources[0].targets.numpy(), distances, disagreement.numpy(), each
    )


def out_of_fold(part: TrainedPart) -> OutOfFold | None:
    """Under cross-fitting, each training sample's outputs from a member that left it out.

    The distance is measured in the first member, so only the fold that it left out has distances.
    """
    if (folds := part.task.problem.folds) is None:
        return None
    members = {x.fold: x for x in reversed(part.plan.members) if x.fold in folds}
    rows = {fold: np.flatnonzero(folds == fold) for fold in members}

    def outputs_on(fold: int | None) -> Outputs:
        source = SomeRows(part.task.train, torch.from_numpy(rows[fold]))
        alone = [replace(part, plan=Plan([members[fold]]))]
        if members[fold] is part.plan.members[0]:
            return pooled_outputs(alone, lambda _: source)
        unmeasured = np.full(len(source), UNMEASURED, np.float32)
        return pooled_outputs(alone, lambda _: source, part.store)._replace(distances=unmeasured)

    if (outputs := joined(*map(outputs_on, members))) is None:
        return None
    clusters, left_out = part.task.clusters["train"], np.concatenate([*rows.values()])
    clusters = None if clusters is None else clusters[left_out]
    return OutOfFold(outputs._replace(clusters=clusters), left_out, len(part.plan.members))


@dataclass(frozen=True)
class TrainedPart:
    """A part of a run whose networks are all in the store."""

    task: Task
    plan: Plan
    size: int
    store: MemoryStore
    device: torch.device
    models: dict[str, tuple[nn.Module, torch.memory_format]]  # loaded so far, by any run

    def body_outputs(
        self,
        source: BatchSource,
        store: MemoryStore | None = None,
        specs: Sequence[NetworkSpec] = (),
    ) -> list[Tensor]:
        """[N, values] for each member's network, or for `specs`. They are computed if need be."""
        store, specs = store or self.store, specs or self.plan.members
        found = {spec.key: store.cached(spec, source.digest) or {} for spec in specs}
        if missing := [spec for spec in specs if not found[spec.key]]:
            steps = [self._step(spec, self._body(spec)) for spec in missing]
            for spec, outputs in zip(missing, self._forward(steps, source), strict=True):
                found[spec.key] = store.cache(spec, source.digest, {"outputs": outputs})
        return [each["outputs"] for each in found.values()]

    def member_outputs(self, bodies: Tensor) -> Tensor:
        """[members, N, ...], from the bodies' outputs."""
        members = self.plan.method.member_outputs(bodies, self.head, self.draws)
        return members.reshape(-1, bodies.shape[1], *self.task.manifest.output_shape)

    def single(self, source: BatchSource) -> np.ndarray:
        """The outputs of `Plan.single`, in the form of the ensemble's pooled ones."""
        (stored,) = self.body_outputs(source, specs=[spec := self.plan.single])
        outputs = spec.method.member_outputs(stored[None], self.head, {})[0]
        outputs = outputs.reshape(len(source), *self.task.manifest.output_shape)
        return self.task.target.member(outputs.double()).numpy()

    @property
    def feature_layers(self) -> list[str]:
        """The layers whose inputs give the distance. That needs held-out data, or a folder."""
        task, problem = self.task, self.task.problem
        is_used = task.tuning or task.conformal or problem.folds is not None or task.is_folder
        return feature_layers(problem.model_info, problem.example) if is_used else []

    def distance(self) -> FeatureDistance | None:
        """The module that measures the distance to the training set, in the first member."""
        if not self.feature_layers:
            return None
        if (state := self.store.cached(spec := self.plan.members[0], "references")) is None:
            seen = SomeRows(self.task.train, torch.from_numpy(self.task.problem.rows(spec)))
            rows, run = spread(seen, MAX_REFERENCES).sort().values, self._tapped(spec)
            features = self._forward([lambda x: run(x)[1:]], seen, rows)
            fitted, _ = FeatureDistance.fit(features, is_table(self.task.whole.problem.example))
            state = self.store.cache(spec, "references", detached(fitted.state_dict()))
        return FeatureDistance(state)

    def distances(self, source: BatchSource) -> np.ndarray | None:
        spec, name = self.plan.members[0], f"distances-{source.digest}"
        if (found := self.store.cached(spec, name)) is None:
            if (distance := self.distance()) is None:
                return None
            run, measure = self._tapped(spec), distance.to(self.device)

            def step(x: Tensor) -> list[Tensor]:
                outputs, *features = run(x)
                return [outputs, measure(features)]

            outputs, distances = self._forward([step], source)
            self.store.cache(spec, source.digest, {"outputs": outputs})  # which saves a pass
            found = self.store.cache(spec, name, {"distances": distances})
        return found["distances"].numpy()

    def last_features(self, source: BatchSource) -> Tensor:
        """The input of the last of the `feature_layers`, in the first member."""
        run = self._tapped(self.plan.members[0])
        return self._forward([lambda x: run(x)[-1:]], source)[0]

    def features(self) -> list[np.ndarray]:
        """What each member's last layer reads, on the first test images."""
        name, test = self.task.problem.model_info.head, self.task.test
        steps = [self._step(x, without_head(self.model(x), name)) for x in self.plan.members]
        features = self._forward(steps, test, torch.arange(len(test))[:TSNE_IMAGES])
        draws = {name: rows[: self.size] for name, rows in self.draws.items()}
        each = [self.plan.method.member_features(x, draws) for x in features]
        return [member.numpy() for members in each for member in members]

    @cached_property
    def draws(self) -> Tensors:
        spec, head = self.plan.members[0], self.head
        with seeded(spec.stream("draws")):
            return self.plan.method.draw(spec, self.plan.samples, head)

    @cached_property
    def head(self) -> Any:
        """The first member's last layer on the CPU. Only a method that samples needs it."""
        if not self.plan.samples or (name := self.task.problem.model_info.head) is None:
            return None
        head = self.model(self.plan.members[0]).get_submodule(name)
        return copy.deepcopy(head).cpu().requires_grad_(False)

    def model(self, spec: NetworkSpec) -> nn.Module:
        """A trained network, on the device and in the user's own units."""
        if spec.key not in self.models:
            model = load_network(self.task.problem, spec, self.store.weights(spec))
            if self.task.restore_units:
                self.task.restore_units(model)
            memory_format = fastest_memory_format(model, self.task.problem.example)
            self.models[spec.key] = model.to(self.device), memory_format
        return self.models[spec.key][0]

    def _body(self, spec: NetworkSpec) -> nn.Module:
        body = spec.method.body(self.model(spec), self.task.problem.model_info.head)
        return for_inference(body, self.task.problem.example.to(self.device))

    def _step(self, spec: NetworkSpec, module: nn.Module) -> Step:
        memory_format = self.models[spec.key][1]
        module.eval()
        return lambda x: [module(x.contiguous(memory_format=memory_format)).reshape(len(x), -1)]

    def _tapped(self, spec: NetworkSpec) -> Step:
        """A step that gives the body's outputs, and then the inputs of the `feature_layers`."""
        body, layers = self._body(spec), self.feature_layers
        forward = self._step(spec, body)

        def step(x: Tensor) -> list[Tensor]:
            with tapped(body, layers, len(x)) as features:
                return forward(x) + features

        return step

    def _forward(
        self, steps: list[Step], source: BatchSource, rows: Tensor | None = None
    ) -> list[Tensor]:
        """All the steps' results. The data is read once."""
        info = self.task.problem.model_info
        size = prediction_batch_size(info, self.device)

        def all_steps(x: Tensor, _: Tensor) -> list[Tensor]:
            with matmul_settings(info, self.device):
                found = runner.each([partial(step, x) for step in steps], x)
            return [result.cpu() for results in found for result in results]

        rows = torch.arange(len(source)) if rows is None else rows
        with FastMemberRunner(size, info) as runner:
            results = over_batches(all_steps, source.to(self.device).batches(rows, size))
        if not all(torch.stack(result.aminmax()).isfinite().all() for result in results):
            raise HatchrunError(
                f"A network's outputs are NaN or infinite. Lower {setting('train.lr')}."
            )
        return results
