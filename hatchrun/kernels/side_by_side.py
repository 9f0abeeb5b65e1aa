"""How an ensemble's members are run on a batch."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor, nn

from hatchrun.kernels.inference import for_inference
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.models.inspection import ModelInfo

SIDE_BY_SIDE_FROM = 5e9  # multiply-adds, of one member on one batch


class MemberRunner:
    """Runs the members unchanged, one after another, which can be differentiated and exported."""

    def form(self, model: nn.Module, x: Tensor) -> nn.Module:
        """What to call in place of `model`, on this batch."""
        return model

    def trunk(self, model: nn.Module, x: Tensor) -> Tensor:
        """The output of a trunk that the members share."""
        return self.form(model, x)(x)

    def each[T](self, calls: Sequence[Callable[[], T]], x: Tensor) -> list[T]:
        """Make one call for each member, on this batch."""
        return [call() for call in calls]


class FastMemberRunner(MemberRunner):
    """Runs the members without gradients, in their inference form, and on a CPU in parallel.

    The faster kernels consist of many small operations, which parallelise poorly. So the threads
    are divided among the members instead. Small batches are faster in the plain way.
    """

    def __init__(self, batch_size: int, model: ModelInfo) -> None:
        self.min_inputs, self.threads = batch_size // 4, torch.get_num_threads()
        self.model = model  # describes one member
        self._views: dict[nn.Module, nn.Module] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by their number of workers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
            # Each worker's call also changed the default for new threads.
            torch.set_num_threads(self.threads)

    def form(self, model: nn.Module, x: Tensor) -> nn.Module:
        if model not in self._views and len(x) >= self.min_inputs:
            self._views[model] = for_inference(model, x)
        return self._views.get(model, model)

    def each[T](self, calls: Sequence[Callable[[], T]], x: Tensor) -> list[T]:
        workers = min(len(calls), self.threads)
        if workers == 1 or not x.is_cpu or len(x) * self.model.multiply_adds < SIDE_BY_SIDE_FROM:
            return super().each(calls, x)
        if workers not in self._pools:
            threads = (self.threads // workers,)
            self._pools[workers] = ThreadPoolExecutor(workers, "member", _start_worker, threads)
        # The remaining calls would leave workers idle, so they run afterwards on all threads.
        even = len(calls) - len(calls) % workers

        def in_worker(call: Callable[[], T]) -> T:
            with matmul_settings(self.model, x.device):
                return call()

        found = list(self._pools[workers].map(in_worker, calls[:even]))
        return found + super().each(calls[even:], x)


def _start_worker(threads: int) -> None:
    # A thread adopts the default count on its first call, which must not come after the next line.
    torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)


PLAIN = MemberRunner()
