"""Where a network's steps run: directly on a CPU, or as a CUDA graph on a stream of its own."""

import logging
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from hatchrun.train.feeds import seed_process

log = logging.getLogger(__name__)

Step = Callable[[Tensor, Tensor], None]

WARM_UP = 3  # real steps before capture, in which kernels are chosen and compiled


class Lane:
    """A CPU's lane. Its process trains one network at a time, which owns the random state."""

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def seed(self, seed: int) -> None:
        seed_process(seed)

    def run(self, step: Step, x: Tensor, y: Tensor) -> None:
        step(x, y)


class CudaLane(Lane):
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.stream.wait_stream(torch.cuda.default_stream(device))  # which brought the data
        self.shared = torch.cuda.default_generators[device.index]
        self.generator = self.shared.clone_state()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: tuple[Tensor, ...] = ()
        self.steps = 0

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
        before = _host_random_state() if self.steps == WARM_UP else None
        with self._own_generator():
            step(x, y)
            # A draw made in Python would be frozen into the graph.
            if before and before == _host_random_state():
                self._capture(step, x, y)

    def _capture(self, step: Step, x: Tensor, y: Tensor) -> None:
        """Record a step without running it. A network that cannot be recorded runs without."""
        graph, self.inputs = torch.cuda.CUDAGraph(), (x.clone(), y.clone())
        torch.cuda.synchronize(self.stream.device)
        torch.cuda.empty_cache()  # a capture cannot, and needs the room that the warm-up took
        mode = torch.cuda.get_sync_debug_mode()
        # Reading a value back then fails in Python, before it can spoil the capture.
        torch.cuda.set_sync_debug_mode("error")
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
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        """Dropout draws from this lane's state, and so will a graph that is captured meanwhile."""
        others = self.shared.graphsafe_get_state()
        self.shared.graphsafe_set_state(self.generator)
        try:
            yield
        finally:
            self.shared.graphsafe_set_state(others)


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def lane_for(device: torch.device) -> Lane:
    return CudaLane(device) if device.type == "cuda" else Lane()
