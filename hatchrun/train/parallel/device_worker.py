"""The trainers on one device, which train for one time slice at a time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import safetensors.torch
import torch

from hatchrun.kernels.determinism import deterministic
from hatchrun.train.failure import explain
from hatchrun.train.job import JobRequest
from hatchrun.train.problem import Problem
from hatchrun.train.store import Record
from hatchrun.train.trainer import Trainer
from hatchrun.utils.errors import ARGUMENTS, is_out_of_memory, setting
from hatchrun.utils.random_state import restoring_random_state

TIME_SLICE = 0.25  # seconds


@dataclass(frozen=True)
class JobStatus:
    """Where a network stands after a time slice."""

    key: str
    step: int = 0
    seconds: float = 0.0
    result: tuple[bytes, Record] | None = None  # its weights are in the safetensors format
    margins: bytes | None = None  # likewise
    error: str | None = None
    out_of_memory: bool = False  # the error may pass if fewer networks train at once
    history: list[dict[str, float]] = field(default_factory=list)


class DeviceWorker:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.trainers: dict[str, Trainer] = {}
        self.problems: dict[str, Problem] = {}

    def run_slice(self, requests: list[JobRequest]) -> list[JobStatus]:
        """Take on new networks, then step them all in rotation for a moment."""
        ended: list[JobStatus] = []
        gpu = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with gpu, deterministic(self.device, strict=False), torch.enable_grad():
            for request in requests:
                with self._catching(request.job.network.key, ended):
                    self._start(request)
            clock = time.perf_counter()
            deadline = clock + TIME_SLICE
            while self.trainers and not ended and clock < deadline:
                running = list(self.trainers.items())
                fractions = _fractions([trainer for _, trainer in running])
                for key, trainer in running:
                    with self._catching(key, ended):
                        trainer.advance()
                elapsed = time.perf_counter() - clock
                clock += elapsed
                for (key, trainer), fraction in zip(running, fractions, strict=True):
                    trainer.charge(elapsed, fraction)
                    if trainer.finished and key in self.trainers:  # its last step may have failed
                        with self._catching(key, ended):
                            ended.append(self._finish(key))
        if ended:
            self._drop_unused_data()
        return ended + [
            JobStatus(key, x.step, x.seconds, history=x.history) for key, x in self.trainers.items()
        ]

    def _start(self, request: JobRequest) -> None:
        ARGUMENTS.set(request.arguments)  # a spawned process does not inherit them
        problem = self.problems.setdefault(request.job.problem.key, request.job.problem)
        request = replace(request, job=replace(request.job, problem=problem))
        self.trainers[request.job.network.key] = Trainer(request, self.device)

    def _finish(self, key: str) -> JobStatus:
        trainer = self.trainers.pop(key)
        weights, record = trainer.result()
        result = safetensors.torch.save(weights), record
        margins = trainer.train_step.margins
        saved = safetensors.torch.save(margins.result()) if margins else None
        return JobStatus(key, trainer.step, record.seconds, result, saved, history=record.history)

    def _drop_unused_data(self) -> None:
        for key in self.problems.keys() - {x.job.problem.key for x in self.trainers.values()}:
            self.problems.pop(key).release()

    @contextmanager
    def _catching(self, key: str, ended: list[JobStatus]) -> Iterator[None]:
        """One network's failure is reported, and the others go on."""
        try:
            yield
        except Exception as error:
            self.trainers.pop(key, None)
            message = explain(error)
            if out_of_memory := is_out_of_memory(error):
                message = (
                    f"It ran out of memory. Lower {setting('train.batch_size')}, or the input size."
                )
            ended.append(JobStatus(key, error=message, out_of_memory=out_of_memory))


def _fractions(trainers: list[Trainer]) -> list[float]:
    """Each trainer's fraction of the time, by its step's size. Any that are compiling take all."""
    warming = any(trainer.runner.warming_up for trainer in trainers)
    weights = [x.job.step_work * (x.runner.warming_up or not warming) for x in trainers]
    return [weight / sum(weights) for weight in weights]


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Put back what a trainer changes, when it trains in its caller's own process."""
    threads = torch.get_num_threads()
    try:
        with restoring_random_state():
            yield
    finally:
        torch.set_num_threads(threads)
