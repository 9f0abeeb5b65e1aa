"""The training loop: one network, advanced a step at a time so that several can take turns."""

import logging
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hatchrun.data.batches import Batch, in_order
from hatchrun.kernels.cuda_graph import runner_for
from hatchrun.methods.spec import NetworkSpec
from hatchrun.models.forward import outputs_on
from hatchrun.models.inspection import evaluating, inspect_model
from hatchrun.models.joint import networks_in
from hatchrun.train.divergence import advice, has_collapsed
from hatchrun.train.initial import load_network, starting_model
from hatchrun.train.job import JobRequest
from hatchrun.train.optim import DROPS, rate_at
from hatchrun.train.step import TrainStep
from hatchrun.train.step_cost import step_cost
from hatchrun.train.store import Record
from hatchrun.train.targets import mixup_weights
from hatchrun.utils import checksummed
from hatchrun.utils.checksummed import read_or_discard
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

TIGHTER = 10  # a HatchNet that diverges starts again with its clipping norm divided by this
SAVE_EVERY = 4.0  # seconds of training that may go unsaved, where epochs are shorter than that


class Trainer:
    def __init__(self, request: JobRequest, device: torch.device) -> None:
        self.job, self.checkpoint = request.job, request.checkpoint
        network, problem = self.job.network, self.job.problem
        self.train_source, self.tuning_source = problem.sources(device)
        self.step = 0
        self.seconds = 0.0  # its fraction of the device's time
        self.history: list[dict[str, float]] = []
        self.finished = False
        self.clip, self.lost_epochs = self.job.training.clip, 0.0  # see `_restart`
        self.target: float | None = None  # the held-out accuracy at which it may stop
        self._waited = self._waited_at_epoch = self._waited_at_save = 0.0
        self._batches: Iterator[tuple[Tensor, Batch]] | None = None
        self._saver, self._saving = ThreadPoolExecutor(1), Future[None]()
        self._saving.set_result(None)

        saved = read_or_discard(self.checkpoint) if self.checkpoint else None
        self.execution = request.execution
        torch.set_num_threads(self.execution.threads)

        def load(spec: NetworkSpec) -> nn.Module:
            return load_network(problem, spec, safetensors.torch.load(request.weights[spec.key]))

        self.runner, self._graphs = runner_for(device, request.graphs), request.graphs
        with self.runner.active():
            if network.match and network.parent:
                seednet = load(network.parent).to(device)
                self.target = self._validate(seednet, torch.contiguous_format)["val_acc"]
            self.model = starting_model(problem, network, load)
            teachers = [load(x).to(device).eval().requires_grad_(False) for x in network.teachers]
            self.method = replace(network.method, teachers=teachers) if teachers else network.method
            self.train_step = TrainStep(self.model, self.job, self.method, self.execution, device)
            if saved:
                self._resume(*saved)

    def advance(self) -> None:
        """Take one step. Nothing is read back from the device until the epoch ends."""
        with self.runner.active():
            if self.job.only_collects:
                self.step, self.finished = self.job.steps, True
                self.runner.seed(self.job.network.stream("layers"))
                self._collect()
                return
            if self._batches is None:
                self._batches = self._begin_epoch()
            (rate, weight), self._batch = next(self._batches)
            if self.job.network.common_batches:  # other members also draw random numbers here
                self.runner.seed(self.job.network.stream("step", self.step))
            self.train_step.optimiser.rate.copy_(rate)
            if self.job.training.mixup:
                self.train_step.mixup_weight.copy_(weight)
            self.runner.run(self.train_step, *self._batch)
            if margins := self.train_step.margins:
                rows = self._rows[self.step % self.job.epoch_steps]
                margins.add(rows, self.train_step.outputs, self._batch[1])
            self.step += 1
            count, steps = self.method.collections, self.job.steps
            if self.step * count // steps > (self.step - 1) * count // steps:
                self._collect()
            if self.step % self.job.epoch_steps == 0 or self.step == self.job.steps:
                self._end_epoch()

    def charge(self, seconds: float, fraction: float) -> None:
        """Count elapsed time, of which this network used `fraction` of the device."""
        self.seconds += seconds * fraction
        self._waited += seconds

    def result(self) -> tuple[checksummed.Tensors, Record]:
        """The weights at their true widths, and how training went."""
        self._saving.result()
        self._saver.shutdown()
        with self.runner.active():
            if self.tuning_source:
                held_out = in_order(self.tuning_source, self.job.batch_size)
                with evaluating(self.train_step.model):  # or BatchNorm would learn from them
                    self.train_step.run_hook(self.method.tune, held_out)
            self.train_step.copy_to(self.model)
            # The built-in methods' steps are known to cost what a plain one does.
            is_plain = self.job.only_collects or not self.method.source
            cost = 1.0 if is_plain else step_cost(self.model, self.train_step, *self._batch)
        weights = checksummed.detached(self.model.state_dict())
        if not all(value.isfinite().all() for _, value in self.model.named_parameters()):
            raise self._diverged()
        measured = inspect_model(self.model, self.job.problem.example)
        is_whole = self.step == self.job.steps
        epochs = self.job.training.epochs if is_whole else self.step / self.job.epoch_steps
        used = len(self.job.rows) / len(self.train_source)  # a fold that it left out cost nothing
        return weights, Record(
            epochs=(epochs + self.lost_epochs) * used * cost,
            seconds=self.seconds,
            parameters=measured.parameters,
            multiply_adds=measured.multiply_adds // len(networks_in(self.model)),
            history=self.history,
            execution=asdict(self.execution),
            inputs=self.job.problem.inputs,
        )

    def _begin_epoch(self) -> Iterator[tuple[Tensor, Batch]]:
        """The epoch's batches, each with its rate and its mixup weight."""
        # Every draw follows from the network and the epoch, so a checkpoint needs no random state.
        network, epoch = self.job.network, self.step // self.job.epoch_steps
        self.runner.seed(network.stream("layers", epoch))
        self.runner.begin_epoch(self.train_step)
        if network.common_batches:
            network = replace(network, index=0)
        order = np.random.default_rng(network.stream("order", epoch)).permutation(self.job.rows)
        size = self.job.batch_size
        order = np.resize(order, size * self.job.epoch_steps)  # the last batch is topped up
        self._rows = torch.tensor(order, device=self.train_step.device).view(-1, size)
        self.train_step.total_loss.zero_()
        steps = range(self.step, self.step + self.job.epoch_steps)
        rates = [rate_at(self.job.training, step, self.job.steps) for step in steps]
        batches = self.train_source.batches(
            torch.tensor(order), size, network.stream("crop", epoch)
        )
        weights = mixup_weights(self.job.training, network.stream("mixup", epoch), len(rates))
        pairs = torch.tensor([rates, weights.tolist()], device=self.train_step.device).T
        return zip(pairs, batches, strict=True)

    def _end_epoch(self) -> None:
        self._batches = None
        steps = (self.step - 1) % self.job.epoch_steps + 1
        loss = self.train_step.total_loss.item() / steps
        may_restart = self.job.network.noise > 0 and (self.clip or 0) >= TIGHTER
        if may_restart and (not math.isfinite(loss) or self._has_collapsed()):
            self._restart()
            return
        if not math.isfinite(loss):
            raise self._diverged()
        row = {"epoch": self.step / self.job.epoch_steps, "loss": loss, "seconds": self.seconds}
        with self.train_step.validating():
            self.history.append(
                row | self._validate(self.train_step.model, self.train_step.memory_format)
            )
        may_stop = self.target is not None and self.step >= DROPS[0] * self.job.steps
        matched = may_stop and self.history[-1]["val_acc"] >= (self.target or 0)
        self.finished = matched or self.step == self.job.steps
        if self.finished and self._has_collapsed():
            raise self._diverged("It collapsed, and gives every input the same output")
        if not self.method.collections:
            self._collect()
        # Save now if the end of the next epoch would be too late.
        epoch_time, self._waited_at_epoch = self._waited - self._waited_at_epoch, self._waited
        if not self.finished and self._waited + epoch_time - self._waited_at_save >= SAVE_EVERY:
            self._save()

    def _restart(self) -> None:
        """The large first steps that set a HatchNet apart sometimes ruin it. Take smaller ones."""
        assert self.clip
        self.lost_epochs += self.step / self.job.epoch_steps
        self.clip, self.step, self.history = self.clip / TIGHTER, 0, []
        log.info(
            f"{self.job.label} diverged. It starts again, its gradient clipped at {self.clip:g}."
        )
        device = self.train_step.device
        self.runner = runner_for(device, self._graphs)
        with self.runner.active():  # `model` still has the weights that it started from
            self.train_step = TrainStep(self.model, self.job, self.method, self.execution, device)
        self.train_step.optimiser.clip = self.clip

    def _collect(self) -> None:
        def batches() -> Iterator[Batch]:
            seed = self.job.network.stream("collect", self.step)
            order = torch.tensor(np.random.default_rng(seed).permutation(self.job.rows))
            for rows in order.tensor_split(self.job.epoch_steps):  # so that none is a lone input
                yield from self.train_source.batches(rows, len(rows))

        progress = 1.0 if self.finished else self.step / self.job.steps
        self.train_step.run_hook(self.method.collect, batches(), progress)

    def _validate(self, model: nn.Module, memory_format: torch.memory_format) -> dict[str, float]:
        if not self.tuning_source or not self.job.problem.classifies:
            return {}
        logits, labels = outputs_on(
            model, memory_format, in_order(self.tuning_source, self.job.batch_size)
        )
        return {
            "val_acc": (logits.argmax(1) == labels).double().mean().item(),
            "val_nll": torch.nn.functional.cross_entropy(logits.double(), labels).item(),
        }

    def _has_collapsed(self) -> bool:
        return has_collapsed(self.train_step, self.train_source, self._batch, self.step)

    def _diverged(self, symptom: str | None = None) -> HatchrunError:
        if self.checkpoint:
            self._saving.result()
            self.checkpoint.unlink(missing_ok=True)
        epoch = math.ceil(self.step / self.job.epoch_steps)
        symptom = symptom or f"The loss became NaN or infinite in epoch {epoch}"
        return HatchrunError(f"{symptom}. {advice(self.job, self.train_source)}")

    def _save(self) -> None:
        if self.checkpoint is None:
            return
        self._saving.result()  # raises if the last one met a full disk
        self._waited_at_save = self._waited
        progress = {
            "step": self.step,
            "seconds": self.seconds,
            "history": list(self.history),
            "restarts": [self.clip, self.lost_epochs],
            "execution": asdict(self.execution),
        }
        # Training waits only for the copy. Hashing and writing run in the background.
        state = checksummed.detached(self.train_step.state())
        self._saving = self._saver.submit(checksummed.write, self.checkpoint, state, progress)

    def _resume(self, state: dict[str, Tensor], progress: dict[str, Any]) -> None:
        self.train_step.load(state)
        self.step, self.seconds = progress["step"], progress["seconds"]
        self.history = progress["history"]
        self.clip, self.lost_epochs = progress["restarts"]
        self.train_step.optimiser.clip = self.clip
