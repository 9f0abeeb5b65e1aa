"""Ensembles' outputs and scores, from their networks' logits, which are computed once and kept."""

import copy
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from hatchrun import metrics
from hatchrun.data import Images, Shift
from hatchrun.data.batches import ArraySource, in_order
from hatchrun.experiment.image_task import Task
from hatchrun.experiment.runs import Run
from hatchrun.inference import pooling
from hatchrun.inference.calibration import HeldOut
from hatchrun.methods.spec import NetworkSpec
from hatchrun.metrics import METRICS
from hatchrun.models.inspection import fastest_memory_format, head_of, outputs_on, without_head
from hatchrun.runfolder.result import NetworkSummary, Outputs, Result
from hatchrun.train.initial import load_network
from hatchrun.train.store import Record, Store
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

Row = dict[str, object]

TSNE_IMAGES = 2000


class Evaluator:
    """Serves the runs of one task, which share many of their networks."""

    def __init__(self, task: Task, store: Store, device: torch.device) -> None:
        self.task, self.store, self.device = task, store, device
        self.problem = task.problem
        self._models: dict[str, tuple[nn.Module, torch.memory_format]] = {}

    def result(self, run: Run, shift: list[Row]) -> Result:
        settings, plan, splits = run.settings, run.plan, self.task.splits
        self._models.clear()  # the last run's, which a long sweep would pile up
        networks = [self._summary(run, name, network) for name, network in plan.networks.items()]
        single = next(iter(plan.networks.values()))
        multiply_adds = sum(network.multiply_adds for network in networks if network.is_member)
        if plan.samples:
            multiply_adds += (plan.samples - 1) * self._head(single).weight.numel()
        logits = self._stored(single, splits.test)
        if single.dropout:
            with torch.no_grad():
                logits = self._head(single)(logits)
        show_images = settings.report.images
        if show_images is None:  # the report gets sent around, and a folder's images are private
            show_images = not settings.task.path
        return Result(
            task=settings.task.name,
            method=settings.method.name,
            recipe=settings.recipe.name,
            ensemble_size=run.size,
            seed=settings.seed,
            settings=run.identity,
            changed=list(run.changed),
            shortened=run.shortened,
            classes=splits.classes,
            labels=splits.test.labels,
            test=self._outputs(run, lambda network: self._stored(network, splits.test)),
            single_log_probs=logits.double().log_softmax(1).numpy(),
            networks=networks,
            unit_epochs=run.planner.unit,
            unit_multiply_adds=self.problem.model_info.multiply_adds,
            train_images=len(splits.train),
            prediction_multiply_adds=multiply_adds,
            ece_bins=settings.report.ece_bins,
            coverage=settings.report.coverage,
            tuning=self._held_out(run, splits.tuning),
            conformal=self._held_out(run, splits.conformal),
            test_images=splits.test if show_images else None,
            shift=shift,
            ood=self._foreign(run),
            features=self._features(run) if settings.report.tsne else None,
        )

    def masks(self, run: Run) -> Tensor | None:
        """MC-Dropout's; other methods have none."""
        network, samples = run.plan.members[0], run.plan.samples
        return pooling.dropout_masks(network, samples, self._head(network)) if samples else None

    def shift_rows(self, runs: list[Run]) -> tuple[dict[Run, list[Row]], dict[str, str]]:
        """Each slice is loaded once for all runs, and each network sees it once.

        Also returns why any run failed, by name.
        """
        rows: dict[Run, list[Row]] = {run: [] for run in runs}
        failures: dict[str, str] = {}
        shifts = {shift.digest: shift for run in runs for shift in run.shifts}
        for shift in tqdm(shifts.values(), "Shift", leave=False, disable=None if shifts else True):
            load, logits = cache(shift.load), dict[str, Tensor]()
            for run in runs:
                if run.name not in failures and any(x.digest == shift.digest for x in run.shifts):
                    try:
                        rows[run].append(self._shift_row(run, shift, load, logits))
                    except HatchrunError as error:
                        failures[run.name] = str(error)
        return rows, failures

    def _shift_row(
        self, run: Run, shift: Shift, load: Callable[[], Images], logits: dict[str, Tensor]
    ) -> Row:
        def raw(network: NetworkSpec) -> Tensor:
            if network.key not in logits:
                logits[network.key] = self._forward(network, load(), bool(network.dropout))
            return logits[network.key]

        # Only the scores are kept: the logits of 95 slices would outweigh the networks. A network
        # that was trained anew has the same key, but not the same seconds.
        members, bins = run.plan.members, run.settings.report.ece_bins
        trained = [(member.key, self._record(member).seconds) for member in members]
        name = digest([trained, run.plan.samples, bins, shift.digest])
        kept = self.store.cached(members[-1], name)
        if kept is None:
            scores = metrics.summary(self._outputs(run, raw).log_probs, load().labels, bins)
            tensors = {key: torch.tensor(scores[key], dtype=torch.float64) for key in METRICS}
            kept = self.store.cache(members[-1], name, tensors)
        row = {"corruption": shift.corruption, "severity": shift.severity, "source": shift.source}
        return row | {key: kept[key].item() for key in METRICS}

    @torch.no_grad()
    def _outputs(self, run: Run, raw: Callable[[NetworkSpec], Tensor]) -> Outputs:
        members, masks = run.plan.members, self.masks(run)
        if masks is None:
            batches = iter(torch.stack([raw(member) for member in members]).split(4096, dim=1))
        else:
            head = self._head(members[0])
            batches = (pooling.sample_head(head, x, masks) for x in raw(members[0]).split(32))
        parts = [
            (*pooling.pool(logits.double()), logits[: run.size].log_softmax(-1).transpose(0, 1))
            for logits in batches
        ]
        pooled, disagreement, each = (torch.cat(part) for part in zip(*parts, strict=True))
        return Outputs(pooled.numpy(), each.transpose(0, 1).numpy(), disagreement.numpy())

    def _held_out(self, run: Run, images: Images) -> HeldOut | None:
        if not len(images):
            return None
        outputs = self._outputs(run, lambda network: self._stored(network, images))
        return outputs.log_probs, images.labels

    def _foreign(self, run: Run) -> tuple[str, Outputs] | None:
        if (images := run.foreign) is None:
            return None
        return str(run.settings.ood), self._outputs(run, lambda net: self._stored(net, images))

    def _features(self, run: Run) -> list[np.ndarray]:
        test = self.task.splits.test
        first = Images(test.pixels, test.rows[:TSNE_IMAGES], test.labels[:TSNE_IMAGES], "")
        features = [self._forward(member, first, True) for member in run.plan.members]
        if (masks := self.masks(run)) is not None:
            features = [features[0] * mask for mask in masks[: run.size]]
        return [each.numpy() for each in features]

    def _stored(self, network: NetworkSpec, images: Images) -> Tensor:
        """Logits; or for MC-Dropout, the features from which its head is sampled."""
        kept = self.store.cached(network, images.digest)
        if kept is None:
            outputs = self._forward(network, images, bool(network.dropout))
            kept = self.store.cache(network, images.digest, {"outputs": outputs})
        return kept["outputs"]

    def _forward(self, network: NetworkSpec, images: Images, features: bool) -> Tensor:
        model, memory_format = self.model(network)
        if features:
            model = without_head(model, self.problem.model_info.head)
        source = ArraySource.of(images, self.task.scaling).to(self.device)
        size = pooling.batch_size(self.problem.model_info, self.device)
        joined = outputs_on(model, memory_format, in_order(source, size))[0].cpu().contiguous()
        if not joined.isfinite().all():
            raise HatchrunError("A network's outputs are NaN or infinite. Lower train.lr.")
        return joined

    def model(self, network: NetworkSpec) -> tuple[nn.Module, torch.memory_format]:
        if network.key not in self._models:
            model = load_network(self.problem, network, self.store.weights(network))
            memory_format = fastest_memory_format(model, self.problem.example)
            self._models[network.key] = model.to(self.device), memory_format
        return self._models[network.key]

    def _head(self, network: NetworkSpec) -> nn.Linear:
        return copy.deepcopy(head_of(self.model(network)[0], self.problem.model_info.head)).cpu()

    def _record(self, network: NetworkSpec) -> Record:
        record = self.store.record(network)
        assert record
        return record

    def _summary(self, run: Run, name: str, network: NetworkSpec) -> NetworkSummary:
        record, is_member = self._record(network), network in run.plan.members
        return NetworkSummary(
            name=name,
            key=network.key,
            is_member=is_member,
            existed=network.training is None or (run.plan.existed and not is_member),
            widths=network.widths,
            epochs=record.epochs,
            seconds=record.seconds,
            parameters=record.parameters,
            multiply_adds=record.multiply_adds,
            history=record.history,
        )
