"""One optimiser step, on a copy of the network that is optimised for the device."""

from collections.abc import Callable
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn

from hatchrun.data.batches import Batch
from hatchrun.methods.base import Loss, Method
from hatchrun.models.inspection import fastest_memory_format
from hatchrun.models.reinit import clone, is_frozen
from hatchrun.train.job import Execution, Job
from hatchrun.train.kernels.optimise import optimised
from hatchrun.train.margins import TrainingMargins
from hatchrun.train.optim import Optimiser, muon_factor
from hatchrun.utils.checksummed import Tensors
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.machine import has_bf16
from hatchrun.widening import unpad


class TrainStep:
    def __init__(
        self, model: nn.Module, job: Job, execution: Execution, device: torch.device
    ) -> None:
        problem, self.device, self.bf16 = job.problem, device, execution.bf16
        self.model = optimised(model, problem.example, execution).to(device).train()
        for module in self.model.modules():
            keeps_statistics = job.training.frozen_statistics or is_frozen(module)
            if keeps_statistics and getattr(module, "track_running_stats", False):
                module.eval()
        loss = problem.loss
        self.loss = clone(loss).to(device) if isinstance(loss, nn.Module) else loss
        self.memory_format = fastest_memory_format(self.model, problem.example.to(device))
        low = has_bf16(device) and job.training.precision != "fp32"
        # From the true shapes, so that padding does not change the step.
        layers = {name: model.get_submodule(name) for name in problem.model_info.layers[1:-1]}
        hidden = {name: muon_factor(cast(Tensor, x.weight)) for name, x in layers.items()}
        dtype = torch.bfloat16 if low else torch.float32
        self.optimiser = Optimiser(self.model, job.training, hidden, dtype)
        self.margins = None
        if problem.tracks_margins and type(job.network.method).loss is Method.loss:
            self.margins = TrainingMargins(len(problem.train), device)
        self.outputs = torch.empty(0)  # of the last step; a CUDA graph writes to the same tensor
        self.total_loss = torch.zeros((), device=device)
        self.method = job.network.method
        self.forward = _compiled_forward() if execution.compiled else _forward

    def __call__(self, x: Tensor, y: Tensor) -> None:
        for parameter in self.optimiser.parameters:
            parameter.grad = None
        x = x.contiguous(memory_format=self.memory_format)
        with self.autocast():
            loss, self.outputs = self.forward(self.method, self.model, self.loss, x, y)
        loss.backward()
        self.optimiser.step()
        self.total_loss += loss.detach()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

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
    """The loss, and the outputs that it was computed from."""
    seen = []

    def checked_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        if not isinstance(outputs, Tensor):
            raise HatchrunError(
                f"In training the model returns a {type(outputs).__name__}, not a tensor. "
                "Build it without auxiliary outputs."
            )
        seen.append(outputs.detach())
        return loss(outputs, targets)

    return method.loss(model, checked_loss, x, y), seen[0]


@cache
def _compiled_forward() -> Callable[..., Batch]:
    """One compiled function for the process, so that members of one shape share its code."""
    import torch._dynamo

    config = torch._dynamo.config
    # At the limit PyTorch would stop compiling, and a result would depend on what came before.
    config.recompile_limit = config.accumulated_recompile_limit
    config.skip_nnmodule_hook_guards = False  # a method may add hooks to a network
    config.suppress_errors = True  # without a compiler, or on code it cannot take, run uncompiled
    return torch.compile(_forward, dynamic=False)
