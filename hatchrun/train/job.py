"""A network to train, and how to run it, which depends only on that network and the machine."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from hatchrun.kernels.execution import Execution
from hatchrun.kernels.layers import products_pay
from hatchrun.methods.spec import NO_OPTIMIZER, NetworkSpec, Training
from hatchrun.train.problem import Problem
from hatchrun.utils.errors import ARGUMENTS
from hatchrun.utils.machine import cores, has_bf16

# Each of these pays off from this many multiply-adds in a forward pass on one batch.
BF16_FROM = {"cpu": 2e7, "cuda": 1e9}
THREADS_FROM = 2e9
SECOND_THREAD_FROM = 5e7  # if the core would otherwise be idle
COMPILE_FROM = 5e14  # over a whole run: about 20 CIFAR epochs of ResNet-18
MAX_THREADS = 16
# How many networks of these roles train at the same time. Of other roles it is usually five.
AT_ONCE = {"snapshot": 1, "chain": 1, "branch": 2}


@dataclass(frozen=True)
class Job:
    network: NetworkSpec
    problem: Problem
    label: str  # what messages call it

    @property
    def training(self) -> Training:
        assert self.network.training
        return self.network.training

    @cached_property
    def rows(self) -> np.ndarray:
        return self.problem.rows(self.network)

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.rows) / self.training.batch_size)

    @property
    def batch_size(self) -> int:
        """All batches are the same size, so none is a lone image and one CUDA graph serves."""
        return math.ceil(len(self.rows) / self.epoch_steps)

    @property
    def steps(self) -> int:
        return max(self.network.method.min_steps, round(self.training.epochs * self.epoch_steps))

    @property
    def only_collects(self) -> bool:
        return self.training.optimizer == NO_OPTIMIZER

    @property
    def step_work(self) -> int:
        return max(1, self.problem.model_info.multiply_adds) * self.batch_size * self._copies

    @property
    def memory(self) -> int:
        """Roughly the bytes that training it takes: activations, four sets of weights, PyTorch."""
        probe = self.problem.model_info
        each = 6 * probe.activations * self.batch_size + 24 * probe.parameters
        return each * self._copies + 2**28

    @property
    def _copies(self) -> int:
        """How many networks a step trains."""
        return len(self.network.peers) or 1

    def has_batches_of(self, other: Job) -> bool:
        """Whether the two get the same batches, which one worker then makes once for both."""
        same = self.problem.key == other.problem.key and self.network.seed == other.network.seed
        return same and self.network.common_batches and other.network.common_batches

    @property
    def _threads(self) -> int:
        """The number of threads changes rounding, so it cannot depend on what else is waiting."""
        network = self.network
        if self.step_work < THREADS_FROM:
            is_helped = network.role == "chain" and self.step_work >= SECOND_THREAD_FROM
            return min(cores(), 2 if is_helped else 1)
        first = network.index == 0 and network.role != "hatchnet" and not self.problem.inputs
        at_once = 1 if first or network.common_batches else AT_ONCE.get(network.role, 5)
        return min(MAX_THREADS, max(1, cores() // at_once))

    def execution(self, device: torch.device, compiled: bool | None) -> Execution:
        gpu = device.type == "cuda"
        bf16 = uses_bf16(self.training.precision, self.problem, self.step_work, device)
        threads = 1 if gpu else self._threads
        if compiled is None:
            compiled = gpu and self.step_work * self.steps >= COMPILE_FROM
        products = products_pay(device, bf16) and not compiled
        # What a method collects has the shapes of the true weights, so those must not be padded.
        pad_to = (
            1 if self.network.method.overrides("collect", "tune") else 16 if gpu and bf16 else 8
        )
        return Execution(threads, bf16, compiled, pad_to, gpu, products)


@dataclass(frozen=True)
class JobRequest:
    """A job as a worker receives it."""

    job: Job
    execution: Execution
    weights: dict[str, bytes]  # by key, those of the networks that it `needs`, as safetensors
    checkpoint: Path | None
    graphs: bool = True  # whether its steps may be replayed as a CUDA graph
    arguments: dict[str, str] | None = field(default_factory=ARGUMENTS.get)  # for its messages


def uses_bf16(precision: str, problem: Problem, work: int, device: torch.device) -> bool:
    """`work` is the multiply-adds of a forward pass on one batch."""
    if precision != "auto":
        return precision == "bf16" and (device.type == "cpu" or has_bf16(device))
    # A regression's outputs need more than bfloat16's three digits.
    helps = work >= BF16_FROM[device.type] and problem.classifies
    return helps and has_bf16(device) and problem.example.dtype != torch.float64
