"""One optimiser step, on a copy of the network that is optimised for the device."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn

from hatchrun.data.batches import Batch
from hatchrun.kernels.determinism import deterministic, lacks_deterministic_kernel
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.kernels.optimise import optimised
from hatchrun.methods.base import Loss, Method
from hatchrun.models.inspection import fastest_memory_format
from hatchrun.models.joint import networks_in
from hatchrun.models.reinit import clone, is_frozen
from hatchrun.train.job import Execution, Job
from hatchrun.train.margins import TrainingMargins
from hatchrun.train.optim import Optimiser
from hatchrun.train.output_units import InOutputUnits
from hatchrun.train.targets import softened
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError, is_out_of_memory, warn_once
from hatchrun.utils.machine import has_bf16
from hatchrun.widening import unpad

log = logging.getLogger(__name__)


class TrainStep:
    def __init__(
        self, model: nn.Module, job: Job, method: Method, execution: Execution, device: torch.device
    ) -> None:
        problem, self.device, self.bf16 = job.problem, device, execution.bf16
        self.model = optimised(model, problem.example, execution).to(device).train()
        for module in self.model.modules():
            statistics_frozen = job.training.frozen_statistics or is_frozen(module)
            if statistics_frozen and getattr(module, "track_running_stats", False):
                module.eval()
        loss = problem.loss
        self.loss = clone(loss).to(device) if isinstance(loss, nn.Module) else loss
        if method.source and problem.output_units:
            self.loss = InOutputUnits(self.loss, problem).to(device)
        self.memory_format = fastest_memory_format(self.model, problem.example.to(device))
        low = has_bf16(device) and job.training.precision != "fp32"
        names = [x + name for x in networks_in(model) for name in problem.model_info.layers[1:-1]]
        hidden = {name: cast(Tensor, model.get_submodule(name).weight).shape for name in names}
        dtype = torch.bfloat16 if low else torch.float32
        self.optimiser = Optimiser(self.model, job.training, hidden, dtype)
        self._model_info = problem.model_info if execution.products else None
        self._tf32 = job.training.precision != "fp32" and problem.classifies
        self._strict = True  # until an operation turns out to have no deterministic kernel
        self.margins = None
        plain = not (method.overrides("loss") or job.training.mixup or job.only_collects)
        if problem.tracks_margins and plain:
            self.margins = TrainingMargins(len(problem.train), device)
        self.outputs = torch.empty(0)  # the last step's outputs, if margins are tracked
        self.total_loss = torch.zeros((), device=device)
        self.job, self.method = job, method
        self.mixup_weight = torch.ones((), device=device)
        self.forward = _compiled_forward() if execution.compiled else _forward

    def __call__(self, x: Tensor, y: Tensor) -> None:
        x, y = softened(x, self.targets(y), self.mixup_weight, self.job.training, self.job.problem)
        x = x.contiguous(memory_format=self.memory_format)
        with self._matmul_settings():
            loss, outputs = self._gradients(x, y)
            self.optimiser.step()
        self.total_loss += loss
        # Always copy into the same tensor, since a CUDA graph writes to a fixed address.
        if self.margins:
            self.outputs = self.outputs.copy_(outputs) if len(self.outputs) else outputs.clone()

    def targets(self, y: Tensor) -> Tensor:
        """As the method gets them."""
        return self.loss.convert(y) if isinstance(self.loss, InOutputUnits) else y

    def _gradients(self, x: Tensor, y: Tensor) -> Batch:
        for parameter in self.optimiser.parameters:
            parameter.grad = None
        try:
            with deterministic(self.device, self._strict):
                with self.autocast():
                    loss, outputs = self.forward(self.method, self.model, self.loss, x, y)
                loss.backward()
        # Torch.compile fails without a C++ compiler, or on code that it does not support.
        except Exception as error:
            if self._strict and lacks_deterministic_kernel(error):
                self._strict = False  # PyTorch now warns of that operation instead
                return self._gradients(x, y)
            if self.forward is _forward or is_out_of_memory(error):
                raise
            self.forward, cause = _forward, str(error).strip().partition("\n")[0]
            result = self._gradients(x, y)  # this raises if the model itself is at fault
            warn_once(log, f"Training without torch.compile, which failed: {cause}")
            return result
        return loss.detach(), outputs

    def _matmul_settings(self) -> AbstractContextManager[None]:
        return matmul_settings(self._model_info, self.device, self._tf32)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    @contextmanager
    def validating(self) -> Iterator[None]:
        with self.autocast(), self._matmul_settings():
            yield

    def written(self) -> list[Tensor]:
        """Every tensor that a step writes to and a later one reads."""
        weights = [x.detach() for x in (*self.model.parameters(), *self.model.buffers())]
        return [*weights, *self.optimiser.state, self.total_loss]

    @torch.no_grad()
    def run_hook(self, hook: Callable[..., None], batches: Iterable[Batch], *others: float) -> None:
        """Call the method's `collect` or `tune`."""
        ready = (
            (x.contiguous(memory_format=self.memory_format), self.targets(y)) for x, y in batches
        )
        with self._matmul_settings():
            hook(self.model, ready, *others)

    def python_objects(self) -> list[Any]:
        return [self.model, self.loss, self.method]

    def state(self) -> Tensors:
        """The model's tensors and the optimiser's."""
        weights = {f"model.{key}": value for key, value in self.model.state_dict().items()}
        weights |= self.margins.state if self.margins else {}
        return weights | {f"optimiser.{i}": x for i, x in enumerate(self.optimiser.state)}

    @torch.no_grad()
    def load(self, state: Tensors) -> None:
        for key, tensor in self.state().items():
            tensor.copy_(state[key])

    def copy_to(self, model: nn.Module) -> None:
        unpad(self.model, model)


def _forward(method: Method, model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Batch:
    """The loss, and the model's outputs.

    If the method's loss never calls the task's, there are no outputs and `y` is returned instead.
    """
    seen = []

    def checked_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        if not isinstance(outputs, Tensor):
            raise HatchrunError(
                f"In training the model returns a {type(outputs).__name__}, not a tensor. "
                "Build it without auxiliary outputs."
            )
        seen.append(outputs.detach())
        return loss(outputs, targets)

    return method.loss(model, checked_loss, x, y), seen[0] if seen else y


@cache
def _compiled_forward() -> Callable[..., Batch]:
    """One compiled function for the process, so that members of one shape share its code."""
    import torch._dynamo

    config = torch._dynamo.config
    # Raise the limit: at it PyTorch stops compiling, and a network's result would then depend on
    # which networks were trained before it.
    config.recompile_limit = config.accumulated_recompile_limit
    config.skip_nnmodule_hook_guards = False  # a method may add hooks to a network
    # Without `deterministic`, the compiler times several kernels for a sum and takes the fastest.
    # They round differently, so results would vary.
    return torch.compile(_forward, dynamic=False, options={"deterministic": True})
