"""When a training step may be replayed from a recording, and the checks that it still may.

A recording holds only the work on the device. Whatever Python did during the step, such as counting
or drawing a number, is frozen into it. The code that needs a GPU is in `cuda_graph.py`.
"""

import gc
import io
import logging
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hatchrun.data.batches import seed_process
from hatchrun.utils import pickling
from hatchrun.utils.errors import is_out_of_memory, warn_once
from hatchrun.utils.files import digest

log = logging.getLogger(__name__)

WARM_UP = 3  # eager steps before capture, in which kernels are chosen and compiled
CHECKS = 2  # the number of later steps that are both replayed and run eagerly, for comparison
TOLERANCE = 1e-3  # a fraction of the step's size, since some kernels add in an order that varies


class Step(Protocol):
    def __call__(self, x: Tensor, y: Tensor) -> None: ...

    def written(self) -> list[Tensor]: ...

    def python_objects(self) -> list[Any]:
        """The user's objects whose code a step runs."""


class StepRunner:
    """Runs each step eagerly.

    It uses the process's random generators, since a CPU worker trains only one network at a time.
    """

    @property
    def warming_up(self) -> bool:
        return False

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def seed(self, seed: int) -> None:
        seed_process(seed)

    def begin_epoch(self, step: Step) -> None:
        """Called before each epoch's first step."""

    def run(self, step: Step, x: Tensor, y: Tensor) -> None:
        step(x, y)


class GraphRunner(StepRunner):
    """Warms up, captures a step and checks the replay. If any of that fails, it runs eagerly."""

    generator: torch.Generator  # the step draws its random numbers from this

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.steps = enabled, 0
        self.replay: Callable[[], None] | None = None
        self.inputs: tuple[Tensor, ...] = ()
        self._python_state = ""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Record the step without running it, and return what replays it."""
        raise NotImplementedError

    def synchronises(self, step: Callable[[], None]) -> bool:
        """Take the step, and say whether the host waited for the device."""
        raise NotImplementedError

    @property
    def warming_up(self) -> bool:
        return self.steps <= WARM_UP

    def begin_epoch(self, step: Step) -> None:
        if self.replay and _python_state(step, self.generator.device) != self._python_state:
            self.go_eager("the model's Python attributes change between epochs.")

    def run(self, step: Step, x: Tensor, y: Tensor) -> None:
        self.steps += 1
        if not self.enabled or self.steps < WARM_UP:
            step(x, y)
        elif self.steps == WARM_UP:
            self._watch(step, x, y)
        elif self.inputs and x.shape != self.inputs[0].shape:  # sequences of another length
            step(x, y)
        elif self.replay and self.steps <= WARM_UP + 1 + CHECKS:
            self._check(step, x, y)
        elif not self._replayed(step, x, y):
            step(x, y)

    def go_eager(self, reason: object) -> None:
        self.enabled, self.replay, self.inputs = False, None, ()
        warn_once(log, f"Training without a CUDA graph, which is slower: {reason}")

    def _watch(self, step: Step, x: Tensor, y: Tensor) -> None:
        """Take an eager step, and see whether it does anything that a replay would leave out."""
        self._python_state, draws = _python_state(step, x.device), _host_draws(x.device)
        if self.synchronises(lambda: step(x, y)):
            self.go_eager("the model or the loss waits for the GPU, as reading a value does.")
        elif draws != _host_draws(x.device):
            self.go_eager("the model draws random numbers on the CPU.")
        elif not self._python_state or self._python_state != _python_state(step, x.device):
            self.go_eager("the model or the loss keeps state in Python.")

    def _replayed(self, step: Step, x: Tensor, y: Tensor) -> bool:
        """Run the step by replaying the graph, capturing it first if needed.

        False if that fails.
        """
        try:
            if self.replay is None:
                self.inputs = x.clone(), y.clone()
                with _no_garbage_collection():
                    self.replay = self.capture(lambda: step(*self.inputs))
            self.inputs[0].copy_(x)
            self.inputs[1].copy_(y)
            self.replay()
        # Even out of memory: a graph needs extra, so an eager step may still fit.
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self.go_eager("it does not fit in memory." if is_out_of_memory(error) else first_line)
        return self.enabled

    def _check(self, step: Step, x: Tensor, y: Tensor) -> None:
        """Replay the step, undo it, run it eagerly, and compare. Training uses the eager result."""
        before, draws = _copies(step), self.generator.get_state()
        self._replayed(step, x, y)
        replayed = _copies(step)
        for tensor, value in zip(step.written(), before, strict=True):
            tensor.copy_(value)
        self.generator.set_state(draws)
        step(x, y)
        eager = step.written()
        gap, size = (_distance(eager, other) for other in (replayed, before))
        if self.enabled and gap > TOLERANCE * size:
            self.go_eager("its replay differs from an eager step.")


def _copies(step: Step) -> list[Tensor]:
    return [tensor.clone() for tensor in step.written()]


def _distance(ones: list[Tensor], others: list[Tensor]) -> float:
    gaps = [(x - y).norm() for x, y in zip(ones, others, strict=True) if x.is_floating_point()]
    return float(torch.stack(gaps).norm())


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another network's graph or tensors during a capture would make it fail."""
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _host_draws(device: torch.device) -> bytes:
    torchs = None if device.type == "cpu" else torch.get_rng_state().numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), torchs))


def _python_state(step: Step, device: torch.device) -> str:
    """The digest is empty if the objects cannot be pickled, and so cannot be compared.

    Empty if they cannot be pickled, and so cannot be compared.
    """
    found: list[object] = []

    class Pickler(pickling.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Tensor):  # the id reveals an attribute that was given a new tensor
                return id(value), value.device != device and value._version
            if isinstance(value, torch.Generator):
                return value.get_state().numpy().tobytes()
            if isinstance(value, type) and not value.__module__.startswith(("torch", "builtins")):
                # A class is pickled only by name, so also record the numbers among its class
                # attributes and its module's globals.
                scopes = vars(value), getattr(sys.modules.get(value.__module__), "__dict__", {})
                found.extend(x for each in scopes for x in each.values() if type(x) in (int, float))
            return None

    try:
        pickler = Pickler(file := io.BytesIO())
        pickler.dump(step.python_objects())
    except Exception:  # the user's own objects may raise anything
        return ""
    return digest([file.getvalue().hex(), repr(found)])
