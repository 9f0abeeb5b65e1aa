"""Running a network's training steps on a separate CUDA stream, replayed as a CUDA graph."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from hatchrun.kernels.graphs import GraphRunner, Step, StepRunner
from hatchrun.utils.errors import warn_once

log = logging.getLogger(__name__)

POOL = 32  # the number of streams in PyTorch's pool for each GPU


class CudaGraphRunner(GraphRunner):
    stream: torch.cuda.Stream | None = None  # None is the default stream
    _instances: ClassVar[WeakSet[CudaGraphRunner]] = WeakSet()

    def __init__(self, device: torch.device, enabled: bool) -> None:
        super().__init__(enabled)
        self.device_generator = torch.cuda.default_generators[device.index]
        self.generator = self.device_generator.clone_state()
        try:
            self.stream = self._free_stream(device)
        except RuntimeError as error:
            self.enabled = False  # the default stream cannot be captured
            warn_once(log, f"Training without CUDA streams or graphs, which is slower: {error}")
        self._instances.add(self)

    def _free_stream(self, device: torch.device) -> torch.cuda.Stream:
        # PyTorch reuses its streams, and graphs on one stream would share cuBLAS's workspace.
        taken = [runner.stream for runner in self._instances if runner.stream is not None]
        offered = (torch.cuda.Stream(device) for _ in range(POOL))
        stream = next((x for x in offered if x not in taken), torch.cuda.Stream(device))
        # The data was copied to the GPU on the default stream.
        stream.wait_stream(torch.cuda.default_stream(device))
        return stream

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.generator.manual_seed(seed)

    def run(self, step: Step, x: Tensor, y: Tensor) -> None:
        with self._network_generator():
            super().run(step, x, y)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # free the warm-up's memory, which a capture cannot do
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
        return graph.replay

    def synchronises(self, step: Callable[[], None]) -> bool:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return any("called a synchronizing" in str(warning.message) for warning in caught)

    @contextmanager
    def _network_generator(self) -> Iterator[None]:
        """Make dropout draw from this network's generator, also in a graph captured here."""
        others = self.device_generator.graphsafe_get_state()
        self.device_generator.graphsafe_set_state(self.generator)
        try:
            yield
        finally:
            self.device_generator.graphsafe_set_state(others)


def runner_for(device: torch.device, graphs: bool) -> StepRunner:
    return CudaGraphRunner(device, graphs) if device.type == "cuda" else StepRunner()
