"""Ensembles' outputs and scores, from their networks' outputs, which are computed once and kept."""

import copy
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from hatchrun import metrics
from hatchrun.data import Images, Shift
from hatchrun.data.batches import ArraySource, BatchSource
from hatchrun.experiment.runs import Run
from hatchrun.experiment.task import Task
from hatchrun.inference import pooling
from hatchrun.inference.calibration import Calibration, HeldOut
from hatchrun.inference.saving import Manifest
from hatchrun.methods import NetworkSpec
from hatchrun.metrics import METRICS
from hatchrun.models.inspection import evaluating, fastest_memory_format, without_head
from hatchrun.runfolder.result import NetworkSummary, Outputs, Result
from hatchrun.train.initial import load_network
from hatchrun.train.store import MemoryStore, Record
from hatchrun.utils.checksummed import Tensors, detached
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

Row = dict[str, object]

TSNE_IMAGES = 2000


class Evaluator:
    """Serves the runs of one task, which share many of their networks."""

    def __init__(self, task: Task, store: MemoryStore, device: torch.device) -> None:
        self.task, self.store, self.device = task, store, device
        self.problem, self.head = task.problem, task.problem.model_info.head
        self.models: dict[str, tuple[nn.Module, torch.memory_format]] = {}

    def manifest(self, run: Run) -> Manifest:
        """The description of a run's ensemble, with its calibration."""
        calibration = None
        if self.problem.classifies:
            parts = (self._held_out(run, x) for x in (self.task.tuning, self.task.conformal))
            calibration = Calibration.fit(*parts).to_json()
        manifest = self.task.manifest | {
            "method": run.settings.method.name,
            "input_shape": self.problem.example.shape[1:],
            "input_dtype": str(self.problem.example.dtype).removeprefix("torch."),
            "output_shape": self.problem.model_info.output_shape,
            "widths": [member.widths for member in run.plan.members],
            "calibration": calibration,
            "sampled_head": self.head if run.plan.samples else None,
        }
        return Manifest.model_validate(manifest).with_mark(lambda: self.model(run.plan.members[0]))

    def result(self, run: Run, shift: list[Row]) -> Result:
        settings, plan, task = run.settings, run.plan, self.task
        networks = [self._summary(run, name, spec) for name, spec in plan.networks.items()]
        multiply_adds = sum(network.multiply_adds for network in networks if network.is_member)
        test = self._outputs(run, self._stored(plan.members, task.test))
        first = next(iter(plan.networks.values()))
        single = first.method.member_outputs(self._stored([first], task.test), self._head(run), {})
        show_images = settings.report.images
        if show_images is None:  # the report gets sent around, and a folder's images are private
            show_images = not settings.task.path
        ood = None
        if run.ood is not None:
            outputs = self._stored(plan.members, self._source(run.ood))
            ood = str(settings.ood), self._outputs(run, outputs)
        return Result(
            task=settings.task.name,
            method=settings.method.name,
            recipe=settings.recipe.name,
            ensemble_size=run.size,
            seed=settings.seed,
            settings=run.identity,
            changed=list(run.changed),
            shortened=run.shortened,
            classes=task.classes,
            labels=task.test.targets.numpy(),
            test=test,
            single_log_probs=single[0].double().log_softmax(1).numpy(),
            networks=networks,
            unit_epochs=run.planner.unit,
            unit_multiply_adds=self.problem.model_info.multiply_adds,
            train_images=task.info.train_size,
            prediction_multiply_adds=multiply_adds
            + plan.method.sampling_cost(plan.samples, self._head(run)),
            ece_bins=settings.report.ece_bins,
            coverage=settings.report.coverage,
            tuning=self._held_out(run, task.tuning),
            conformal=self._held_out(run, task.conformal),
            test_images=task.splits.test if show_images and task.splits else None,
            shift=shift,
            ood=ood,
            features=self._features(run) if settings.report.tsne else None,
        )

    def regression_scores(self, run: Run) -> dict[str, float]:
        outputs, targets = self._stored(run.plan.members, self.task.test), self.task.test.targets
        mean = run.plan.method.member_outputs(outputs, self._head(run), self.draws(run)).mean(0)
        if mean.numel() != targets.numel():  # only the user's own loss can compare these
            return {}
        errors = mean.flatten() - targets.flatten()
        return {"rmse": errors.square().mean().sqrt().item(), "mae": errors.abs().mean().item()}

    def draws(self, run: Run) -> Tensors:
        return run.plan.method.draw(run.plan.members[0], run.plan.samples, self._head(run))

    def shift_rows(self, runs: list[Run]) -> tuple[dict[Run, list[Row]], dict[str, str]]:
        """Each corrupted set is loaded once for all runs, and each network sees it once.

        Also returns why any run failed, by name.
        """
        rows: dict[Run, list[Row]] = {run: [] for run in runs}
        failures: dict[str, str] = {}
        shifts = {shift.digest: shift for run in runs for shift in run.shifts}
        for shift in tqdm(shifts.values(), "Shift", leave=False, disable=None if shifts else True):
            load, outputs = cache(shift.load), MemoryStore()
            for run in runs:
                if run.name not in failures and any(x.digest == shift.digest for x in run.shifts):
                    try:
                        rows[run].append(self._shift_row(run, shift, load, outputs))
                    except HatchrunError as error:
                        failures[run.name] = str(error)
        return rows, failures

    def _shift_row(
        self, run: Run, shift: Shift, load: Callable[[], Images], outputs: MemoryStore
    ) -> Row:
        # Only the scores are stored: the logits on 95 sets would outweigh the networks. A network
        # that was trained anew has the same key, but not the same seconds.
        members, bins = run.plan.members, run.settings.report.ece_bins
        trained = [(member.key, self._record(member).seconds) for member in members]
        name = digest([trained, run.plan.samples, bins, shift.digest])
        kept = self.store.cached(members[-1], name)
        if kept is None:
            found = self._outputs(run, self._stored(members, self._source(load()), outputs))
            scores = metrics.summary(found.log_probs, load().labels, bins)
            tensors = {key: torch.tensor(scores[key], dtype=torch.float64) for key in METRICS}
            kept = self.store.cache(members[-1], name, tensors)
        row = {"corruption": shift.corruption, "severity": shift.severity, "source": shift.source}
        return row | {key: kept[key].item() for key in METRICS}

    def _outputs(self, run: Run, outputs: Tensor) -> Outputs:
        """The ensemble's predictions, from its networks' outputs."""
        head, draws, parts = self._head(run), self.draws(run), []
        for batch in outputs.split(32 if run.plan.samples else 4096, dim=1):
            logits = run.plan.method.member_outputs(batch, head, draws)
            each = logits[: run.size].log_softmax(-1).transpose(0, 1)
            parts.append((*pooling.pool(logits.double()), each))
        pooled, disagreement, each = (torch.cat(part) for part in zip(*parts, strict=True))
        return Outputs(pooled.numpy(), each.transpose(0, 1).numpy(), disagreement.numpy())

    def _held_out(self, run: Run, source: BatchSource) -> HeldOut | None:
        if not source:
            return None
        outputs = self._outputs(run, self._stored(run.plan.members, source))
        return outputs.log_probs, source.targets.numpy()

    def _features(self, run: Run) -> list[np.ndarray]:
        """What each member's last layer reads, on the first test images."""
        features = self._forward(run.plan.members, self.task.test, TSNE_IMAGES, features=True)
        draws = {name: rows[: run.size] for name, rows in self.draws(run).items()}
        each = [run.plan.method.member_outputs(x[None], nn.Identity(), draws) for x in features]
        return [member.numpy() for members in each for member in members]

    def _stored(
        self, specs: Sequence[NetworkSpec], source: BatchSource, store: MemoryStore | None = None
    ) -> Tensor:
        """[networks, N, values]: the outputs of the networks' bodies, computed if need be."""
        store = store or self.store
        found = {spec.key: store.cached(spec, source.digest) or {} for spec in specs}
        if missing := [spec for spec in specs if not found[spec.key]]:
            for spec, outputs in zip(missing, self._forward(missing, source), strict=True):
                found[spec.key] = store.cache(spec, source.digest, {"outputs": outputs})
        return torch.stack([each["outputs"] for each in found.values()])

    def _forward(
        self,
        specs: Sequence[NetworkSpec],
        source: BatchSource,
        most: int | None = None,
        features: bool = False,
    ) -> list[Tensor]:
        """Reads the data once for all the networks."""
        bodies = nn.ModuleList(
            (without_head if features else spec.method.body)(self.model(spec), self.head)
            for spec in specs
        )
        formats = [self.models[spec.key][1] for spec in specs]
        size = pooling.batch_size(self.problem.model_info, self.device)
        parts: list[list[Tensor]] = [[] for _ in specs]
        with evaluating(bodies):
            for x, _ in source.to(self.device).batches(torch.arange(len(source))[:most], size):
                for part, body, memory_format in zip(parts, bodies, formats, strict=True):
                    part.append(body(x.contiguous(memory_format=memory_format)).reshape(len(x), -1))
        outputs = [torch.cat(part).cpu().contiguous() for part in parts]
        if not all(each.isfinite().all() for each in outputs):
            raise HatchrunError("A network's outputs are NaN or infinite. Lower train.lr.")
        return outputs

    def model(self, spec: NetworkSpec) -> nn.Module:
        """A trained network, on the device and in the user's own units."""
        if spec.key not in self.models:
            model = load_network(self.problem, spec, self.store.weights(spec))
            if self.task.restore_units:
                self.task.restore_units(model)
            memory_format = fastest_memory_format(model, self.problem.example)
            self.models[spec.key] = model.to(self.device), memory_format
        return self.models[spec.key][0]

    def weights(self, spec: NetworkSpec) -> Tensors:
        """`model`'s, without building it where that can be avoided."""
        if self.task.restore_units:
            return detached(self.model(spec).state_dict())
        return self.store.weights(spec)

    def _head(self, run: Run) -> nn.Module | None:
        """The first member's last layer on the CPU. Only a method that samples needs it."""
        if not run.plan.samples or self.head is None:
            return None
        head = self.model(run.plan.members[0]).get_submodule(self.head)
        return copy.deepcopy(head).cpu().requires_grad_(False)

    def _source(self, images: Images) -> ArraySource:
        return ArraySource.of(images, self.task.manifest["scaling"])

    def _record(self, spec: NetworkSpec) -> Record:
        record = self.store.record(spec)
        assert record
        return record

    def _summary(self, run: Run, name: str, spec: NetworkSpec) -> NetworkSummary:
        is_member = spec in run.plan.members
        existed = spec.training is None or (run.plan.existed and not is_member)
        measured = {k: x for k, x in vars(self._record(spec)).items() if k != "execution"}
        return NetworkSummary(name, spec.key, is_member, existed, spec.widths, **measured)
