"""Where a network's steps run: directly on a CPU, or as a CUDA graph on a stream of its own."""

import logging
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from hatchrun.data.batches import seed_process

log = logging.getLogger(__name__)

Step = Callable[[Tensor, Tensor], None]

WARM_UP = 3  # real steps before capture, in which kernels are chosen and compiled
POOL = 32  # the streams that PyTorch has on each GPU


class StepRunner:
    """Runs each step directly, on a CPU. Its process trains only one network at a time."""

    @property
    def warming_up(self) -> bool:
        return False

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def seed(self, seed: int) -> None:
        seed_process(seed)

    def run(self, step: Step, x: Tensor, y: Tensor) -> None:
        step(x, y)


class CudaGraphRunner(StepRunner):
    stream: torch.cuda.Stream
    _instances: ClassVar[WeakSet["CudaGraphRunner"]] = WeakSet()

    def __init__(self, device: torch.device) -> None:
        # PyTorch reuses its streams, and graphs on one stream would share cuBLAS's workspace.
        taken = [runner.stream for runner in self._instances]
        offered = (torch.cuda.Stream(device) for _ in range(POOL))
        self.stream = next((x for x in offered if x not in taken), torch.cuda.Stream(device))
        self._instances.add(self)
        self.stream.wait_stream(torch.cuda.default_stream(device))  # which brought the data
        self.shared = torch.cuda.default_generators[device.index]
        self.generator = self.shared.clone_state()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: tuple[Tensor, ...] = ()
        self.steps = 0

    @property
    def warming_up(self) -> bool:
        return self.steps < WARM_UP

    def active(self) -> AbstractContextManager[None]:
        return torch.cuda.stream(self.stream)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.generator.manual_seed(seed)

    def run(self, step: Step, x: Tensor, y: Tensor) -> None:
        if self.graph and x.shape == self.inputs[0].shape:
            self.inputs[0].copy_(x)
            self.inputs[1].copy_(y)
            self.graph.replay()
            return
        self.steps += 1
        with self._own_generator():
            if self.steps != WARM_UP:
                step(x, y)
            elif obstacle := _capture_obstacle(step, x, y):
                log.warning(f"Training without a CUDA graph, which is slower: {obstacle}")
            else:
                self._capture(step, x, y)

    def _capture(self, step: Step, x: Tensor, y: Tensor) -> None:
        """Record a step without running it. A network that cannot be recorded runs without."""
        graph, self.inputs = torch.cuda.CUDAGraph(), (x.clone(), y.clone())
        torch.cuda.synchronize(self.stream.device)
        torch.cuda.empty_cache()  # free the warm-up's memory, which a capture cannot do
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                step(*self.inputs)
            finally:
                graph.capture_end()
            self.graph = graph
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning(f"Training without a CUDA graph, which is slower: {error}")

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        """Give dropout this network's own generator, also in a graph that is captured here."""
        others = self.shared.graphsafe_get_state()
        self.shared.graphsafe_set_state(self.generator)
        try:
            yield
        finally:
            self.shared.graphsafe_set_state(others)


def _capture_obstacle(step: Step, x: Tensor, y: Tensor) -> str | None:
    """Take a step, and say if it did something that a graph cannot replay."""
    draws, mode = _host_random_state(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step(x, y)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        return "the model or the loss waits for the GPU, as reading a value does."
    return None if draws == _host_random_state() else "the model draws random numbers on the CPU."


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def runner_for(device: torch.device) -> StepRunner:
    return CudaGraphRunner(device) if device.type == "cuda" else StepRunner()
