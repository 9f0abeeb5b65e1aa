"""The learners on one device, which train when they are given a turn."""

import random
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import safetensors.torch
import torch

from hatchrun.errors import HatchrunError, is_out_of_memory
from hatchrun.store import Record
from hatchrun.train.job import Order
from hatchrun.train.learner import Learner
from hatchrun.train.problem import Problem

TURN = 0.25  # seconds


@dataclass(frozen=True)
class Report:
    """Where a network stands after a turn."""

    key: str
    step: int = 0
    seconds: float = 0.0
    result: tuple[bytes, Record] | None = None  # its weights are in the safetensors format
    error: str | None = None
    starved: bool = False  # the error may pass if fewer networks train at once


class Host:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.learners: dict[str, Learner] = {}
        self.problems: dict[str, Problem] = {}

    def turn(self, orders: list[Order]) -> list[Report]:
        """Take on new networks, then step them all in rotation for a moment."""
        ended: list[Report] = []
        gpu = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with gpu, _repeatable(), torch.enable_grad():
            for order in orders:
                with self._reporting(order.job.network.key, ended):
                    self._start(order)
            clock = time.perf_counter()
            deadline = clock + TURN
            while self.learners and not ended and clock < deadline:
                sharing = list(self.learners.items())
                shares = _shares([learner for _, learner in sharing])
                for key, learner in sharing:
                    with self._reporting(key, ended):
                        learner.advance()
                elapsed = time.perf_counter() - clock
                clock += elapsed
                for (key, learner), share in zip(sharing, shares, strict=True):
                    learner.charge(elapsed, share)
                    if learner.finished:
                        with self._reporting(key, ended):
                            ended.append(self._finish(key))
        if ended:
            self._drop_unused_data()
        return ended + [Report(key, x.step, x.seconds) for key, x in self.learners.items()]

    def _start(self, order: Order) -> None:
        problem = self.problems.setdefault(order.job.problem.key, order.job.problem)
        order = replace(order, job=replace(order.job, problem=problem))
        self.learners[order.job.network.key] = Learner(order, self.device)

    def _finish(self, key: str) -> Report:
        learner = self.learners.pop(key)
        weights, record = learner.result()
        return Report(key, learner.step, record.seconds, (safetensors.torch.save(weights), record))

    def _drop_unused_data(self) -> None:
        for key in self.problems.keys() - {x.job.problem.key for x in self.learners.values()}:
            self.problems.pop(key).release()

    @contextmanager
    def _reporting(self, key: str, ended: list[Report]) -> Iterator[None]:
        """One network's failure is reported, and the others go on."""
        try:
            yield
        except Exception as error:
            self.learners.pop(key, None)
            message = str(error)
            if starved := is_out_of_memory(error):
                message = "It ran out of memory. Lower train.batch_size or task.image_size."
            elif isinstance(error, OSError):
                message += ". Mend that and repeat the command: it will carry on."
            elif not isinstance(error, HatchrunError):
                place = traceback.extract_tb(error.__traceback__)[-1]
                message = f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
            ended.append(Report(key, error=message, starved=starved))


def _shares(learners: list[Learner]) -> list[float]:
    """Of a round's time: by the size of their steps, or all to those that are still compiling."""
    warming = any(learner.lane.warming_up for learner in learners)
    weights = [x.job.step_work * (x.lane.warming_up or not warming) for x in learners]
    return [weight / sum(weights) for weight in weights]


@contextmanager
def _repeatable() -> Iterator[None]:
    """cuDNN's autotuner may choose another algorithm each run, and so another result."""
    cudnn = torch.backends.cudnn  # its `flags` would also reset the caller's choice of TF32
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Put back what a learner changes, when it trains in its caller's own process."""
    threads, python, numpy = torch.get_num_threads(), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python)
        np.random.set_state(numpy)
