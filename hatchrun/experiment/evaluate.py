"""Ensembles' outputs, from their networks' outputs, which are computed once and stored."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.data import Images
from hatchrun.data.batches import ArraySource, BatchSource
from hatchrun.experiment.runs import Run
from hatchrun.inference import pooling
from hatchrun.inference.distance import (
    MAX_REFERENCES,
    FeatureDistance,
    feature_layers,
    is_table,
    tapped,
)
from hatchrun.inference.mixed import in_turn
from hatchrun.kernels.inference import for_inference
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.kernels.side_by_side import FastMemberRunner
from hatchrun.methods import NetworkSpec
from hatchrun.models.inspection import fastest_memory_format, without_head
from hatchrun.models.reinit import seeded
from hatchrun.runfolder.result import Outputs
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk.activations import TrunkSource
from hatchrun.train.initial import load_network
from hatchrun.train.store import MemoryStore, Record
from hatchrun.utils.checksummed import Tensors, detached
from hatchrun.utils.errors import HatchrunError, is_out_of_memory, setting

type Step = Callable[[Tensor], Tensor]

TSNE_IMAGES = 2000
POOLED_AT_ONCE = 2**21  # of the members' outputs


class Evaluator:
    """Serves the runs of one task, which share many of their networks."""

    def __init__(self, task: Task, store: MemoryStore, device: torch.device) -> None:
        self.task, self.store, self.device = task, store, device
        self.problem = task.problem
        self._models: dict[str, tuple[nn.Module, torch.memory_format]] = {}

    def outputs(self, run: Run, source: BatchSource, store: MemoryStore | None = None) -> Outputs:
        """A classifier's predictions. With a `store` of their own, they have no distances."""
        members, method = run.plan.members, run.plan.method
        distances = None if store else self.distances(run, source)
        stored, head, draws = self._stored(members, source, store), self.head(run), self.draws(run)
        count, classes = len(source), len(self.task.classes)
        mean, disagreement = torch.empty(count, classes).double(), torch.empty(count).double()
        sampled = torch.empty(run.size if run.plan.samples else 0, count, classes)
        width = max(classes, stored[0].shape[1]) * (run.plan.samples or len(members))
        for rows in torch.arange(count).split(max(1, POOLED_AT_ONCE // width)):
            logits = method.member_outputs(torch.stack([x[rows] for x in stored]), head, draws)
            mean[rows], disagreement[rows] = pooling.pool(logits.double())
            sampled[:, rows] = logits[: len(sampled)].float()
        each = _LogProbs(list(sampled) or stored)
        return Outputs(mean.numpy(), each, disagreement.numpy(), distances)

    def estimates(self, run: Run, source: BatchSource) -> tuple[np.ndarray, np.ndarray]:
        """A regression's mean, and the variance between its members."""
        stored = torch.stack(self._stored(run.plan.members, source))
        values = run.plan.method.member_outputs(stored, self.head(run), self.draws(run))
        values = values.reshape(-1, len(source), *self.problem.model_info.output_shape)
        return values.mean(0).numpy(), values.var(0, correction=0).numpy()

    def single(self, run: Run, source: BatchSource) -> np.ndarray:
        """The log-probabilities of `Plan.single`."""
        first = run.plan.single
        (stored,) = self._stored([first], source)
        logits = first.method.member_outputs(stored[None], self.head(run), {})[0]
        return logits.double().log_softmax(1).numpy()

    def distance(self, run: Run) -> FeatureDistance | None:
        """To the training set, in the first member's features. It needs held-out data."""
        spec, layers = run.plan.members[0], self.feature_layers
        if not layers:
            return None
        if (kept := self.store.cached(spec, "references")) is None:
            source = self.task.train
            rows = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))
            body, widths = self._body(spec), list[int]()
            forward = self._step(spec, body)

            def step(x: Tensor) -> Tensor:
                with tapped(body, layers, len(x)) as found:
                    forward(x)
                widths[:] = [each.shape[1] for each in found]
                return torch.cat(found, 1)

            (features,) = self._forward([step], source, rows[:MAX_REFERENCES].sort().values)
            table = is_table(
                (self.task.trunk.whole if self.task.trunk else self.task).problem.example
            )
            fitted, _ = FeatureDistance.fit(features.split(widths, 1), table)
            kept = self.store.cache(spec, "references", detached(fitted.state_dict()))
        return FeatureDistance(kept)

    def distances(self, run: Run, source: BatchSource) -> np.ndarray | None:
        spec, name = run.plan.members[0], f"distances-{source.digest}"
        if (kept := self.store.cached(spec, name)) is None:
            if (distance := self.distance(run)) is None:
                return None
            body, distance = self._body(spec), distance.to(self.device)
            forward, layers = self._step(spec, body), self.feature_layers

            def step(x: Tensor) -> Tensor:
                with tapped(body, layers, len(x)) as found:
                    outputs = forward(x)
                return torch.cat([outputs, distance(found)[:, None].to(outputs)], 1)

            # The member's outputs come from the same pass.
            (both,) = self._forward([step], source)
            self.store.cache(spec, source.digest, {"outputs": both[:, :-1].contiguous()})
            kept = self.store.cache(spec, name, {"distances": both[:, -1].float().contiguous()})
        return kept["distances"].numpy()

    @property
    def feature_layers(self) -> list[str]:
        """Whose inputs give the distance. Without held-out data there is none, so no layers."""
        if not (self.task.tuning or self.task.conformal):
            return []
        return feature_layers(self.problem.model_info, self.problem.example)

    def features(self, run: Run) -> list[np.ndarray]:
        """What each member's last layer reads, on the first test images."""
        name, test = self.problem.model_info.head, self.task.test
        steps = [self._step(x, without_head(self.model(x), name)) for x in run.plan.members]
        features = self._forward(steps, test, torch.arange(len(test))[:TSNE_IMAGES])
        draws = {name: rows[: run.size] for name, rows in self.draws(run).items()}
        each = [run.plan.method.member_features(x, draws) for x in features]
        return [member.numpy() for members in each for member in members]

    def draws(self, run: Run) -> Tensors:
        spec = run.plan.members[0]
        with seeded(spec.stream("draws")):
            return run.plan.method.draw(spec, run.plan.samples, self.head(run))

    def head(self, run: Run) -> Any:
        """The first member's last layer on the CPU. Only a method that samples needs it."""
        if not run.plan.samples or (name := self.problem.model_info.head) is None:
            return None
        head = self.model(run.plan.members[0]).get_submodule(name)
        return copy.deepcopy(head).cpu().requires_grad_(False)

    def model(self, spec: NetworkSpec) -> nn.Module:
        """A trained network, on the device and in the user's own units."""
        if spec.key not in self._models:
            model = load_network(self.problem, spec, self.store.weights(spec))
            if self.task.restore_units:
                self.task.restore_units(model)
            memory_format = fastest_memory_format(model, self.problem.example)
            self._models[spec.key] = model.to(self.device), memory_format
        return self._models[spec.key][0]

    def weights(self, spec: NetworkSpec) -> Tensors:
        """`model`'s, without building it where that can be avoided."""
        if self.task.restore_units:
            return detached(self.model(spec).state_dict())
        return self.store.weights(spec)

    def forget_models(self) -> None:
        """A long sweep would pile them up."""
        self._models.clear()

    def source(self, images: Images) -> BatchSource:
        """Other images than the task's own, as the networks take them."""
        source = ArraySource.of(images, self.task.manifest["scaling"])
        return TrunkSource(source, self.task.trunk.run) if self.task.trunk else source

    def record(self, spec: NetworkSpec) -> Record:
        record = self.store.record(spec)
        assert record
        return record

    def _stored(
        self, specs: Sequence[NetworkSpec], source: BatchSource, store: MemoryStore | None = None
    ) -> list[Tensor]:
        """Each network's body's outputs, [N, values], computed if need be."""
        store = store or self.store
        found = {spec.key: store.cached(spec, source.digest) or {} for spec in specs}
        if missing := [spec for spec in specs if not found[spec.key]]:
            steps = [self._step(spec, self._body(spec)) for spec in missing]
            for spec, outputs in zip(missing, self._forward(steps, source), strict=True):
                found[spec.key] = store.cache(spec, source.digest, {"outputs": outputs})
        return [each["outputs"] for each in found.values()]

    def _body(self, spec: NetworkSpec) -> nn.Module:
        body = spec.method.body(self.model(spec), self.problem.model_info.head)
        return for_inference(body, self.problem.example.to(self.device))

    def _step(self, spec: NetworkSpec, module: nn.Module) -> Step:
        memory_format = self._models[spec.key][1]
        module.eval()
        return lambda x: module(x.contiguous(memory_format=memory_format)).reshape(len(x), -1)

    @torch.no_grad()
    def _forward(
        self,
        steps: list[Step],
        source: BatchSource,
        rows: Tensor | None = None,
    ) -> list[Tensor]:
        """Each step's results. The data is read once, in smaller batches if memory runs out."""
        rows = torch.arange(len(source)) if rows is None else rows
        size, done = pooling.batch_size(self.problem.model_info, self.device), 0
        info, results = self.problem.model_info, list[Tensor]()
        while done < len(rows):
            try:
                with FastMemberRunner(size, info) as runner:
                    for x, _ in source.to(self.device).batches(rows[done:], size):
                        with matmul_settings(info, self.device):
                            outputs = runner.each([partial(step, x) for step in steps], x)
                        results = results or [
                            torch.empty(len(rows), y.shape[1], dtype=y.dtype) for y in outputs
                        ]
                        for result, y in zip(results, outputs, strict=True):
                            result[done : done + len(x)] = y
                        done += len(x)
            except (MemoryError, RuntimeError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                size //= 2
        if not all(torch.stack(result.aminmax()).isfinite().all() for result in results):
            raise HatchrunError(
                f"A network's outputs are NaN or infinite. Lower {setting('train.lr')}."
            )
        return results


def pooled(parts: Sequence[Outputs]) -> Outputs:
    """Of all the members of several ensembles. The distances are the first one's."""
    if len(parts) == 1:
        return parts[0]
    sizes = torch.tensor([len(part.member_log_probs) for part in parts])
    shares = (sizes.double() / sizes.sum())[:, None]
    each = torch.tensor(np.stack([part.log_probs for part in parts]))
    log_probs = (each + shares.log()[..., None]).logsumexp(0)
    # The members' mean entropy is their ensemble's, less the information between them.
    within = pooling.entropy(each) - torch.tensor(np.stack([x.mutual_information for x in parts]))
    information = (pooling.entropy(log_probs) - (shares * within).sum(0)).clamp(min=0)
    members = in_turn(part.member_log_probs for part in parts)
    return Outputs(log_probs.numpy(), members, information.numpy(), parts[0].distances)


@dataclass(frozen=True)
class _LogProbs(Sequence[np.ndarray]):
    """Each member's log-probabilities, computed only when they are read, to save memory."""

    logits: list[Tensor]

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, index: Any) -> Any:
        return self.logits[index].log_softmax(-1).numpy()
