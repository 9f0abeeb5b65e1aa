"""Learning-rate schedules and optimisers.

All of an optimiser's state, including the learning rate, is in tensors that exist from the start. A
step can then be captured in a CUDA graph, and a checkpoint is a flat list.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from hatchrun.methods.spec import Training
from hatchrun.models.joint import networks_in

DROPS = (0.45, 0.675, 0.9)  # the paper divides the rate by ten at these fractions of a run
SGD_RATE_FACTOR = 1.25  # with Muon, the other parameters' SGD rate as a multiple of Muon's rate
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # a step multiplies by this polynomial of the Gram matrix
NEWTON_SCHULZ_STEPS = 3  # as good on held-out images as the usual five; two are not


def rate_at(training: Training, step: int, steps: int) -> float:
    rise = min(1.0, (step + 1) / max(1.0, training.warmup * steps))
    done = step / steps
    if training.schedule == "steps":
        fall = 0.1 ** sum(done >= drop for drop in DROPS)
    elif training.schedule == "constant":
        fall = 1.0
    elif training.schedule == "cosine":
        fall = (1 + math.cos(math.pi * done)) / 2
    else:
        fall = min(1.0, (1 - done) / (1 - training.warmup))
    return training.lr * rise * fall


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring a matrix's singular values near 1 by Newton-Schulz steps (Jordan et al. 2024)."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).to(dtype)
    x = x / x.norm().clamp(min=1e-7)
    if dtype == torch.float32 and x.shape[1] >= 2 * len(x):
        # Each step multiplies x by a small square matrix. Those can be found from the Gram matrix
        # alone and combined, so that x is multiplied only once. bfloat16 is too coarse for that.
        gram = x @ x.T
        constant = NEWTON_SCHULZ[0] * torch.eye(len(x), device=x.device)
        product = factor = _higher_terms(gram) + constant
        for _ in range(NEWTON_SCHULZ_STEPS - 1):
            gram = factor @ gram @ factor
            factor = _higher_terms(gram) + constant
            product = factor @ product
        x = product @ x
    else:
        for _ in range(NEWTON_SCHULZ_STEPS):
            x = torch.addmm(x, _higher_terms(x @ x.T), x, beta=NEWTON_SCHULZ[0])
    return x.T if tall else x


def _higher_terms(gram: Tensor) -> Tensor:
    return torch.addmm(gram, gram, gram, beta=NEWTON_SCHULZ[1], alpha=NEWTON_SCHULZ[2])


class Optimiser:
    """SGD with momentum; AdamW; or Muon for the hidden weights, with SGD for the rest.

    `hidden` gives the shape of each hidden layer's weight, by the layer's name. These are the true
    shapes, so that padding does not change a step.

    `torch.optim.Muon` is the tests' reference but cannot serve here: it takes no convolutions,
    reads its rate back from the GPU at each step, and uses bfloat16 on CPUs that emulate it.
    """

    def __init__(
        self,
        model: nn.Module,
        training: Training,
        hidden: Mapping[str, torch.Size],
        dtype: torch.dtype,
    ) -> None:
        self.training, self.dtype, self.clip = training, dtype, training.clip
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.muon = training.optimizer == "muon"
        shapes = {getattr(model.get_submodule(x), "weight", None): hidden[x] for x in hidden}
        self.hidden = {p: shapes[p] for p in self.parameters if self.muon and p in shapes}
        self.momenta = {p: torch.zeros_like(p) for p in self.parameters}
        self.rate = torch.zeros((), device=self.parameters[0].device)
        adam = self.parameters if training.optimizer == "adamw" else []
        self.squares = {p: torch.zeros_like(p) for p in adam}
        self.counts = {p: torch.zeros_like(self.rate) for p in adam}
        self.factors = {  # on AdamW's rate
            parameter: factor
            for network in networks_in(model).values()
            for name, factor in getattr(network, "rate_factors", {}).items()
            for parameter in network.get_submodule(name).parameters()
        }

    @property
    def state(self) -> list[Tensor]:
        return [*self.momenta.values(), *self.squares.values(), *self.counts.values()]

    @torch.no_grad()
    def step(self) -> None:
        training = self.training
        grads = {p: p.grad for p in self.parameters if p.grad is not None}
        rest = [p for p in grads if p not in self.hidden]
        if self.clip:  # Muon's steps have a fixed size already
            nn.utils.clip_grad_norm_(rest, self.clip, foreach=True)
        if self.squares:
            groups = defaultdict(list)
            for p in rest:  # biases and norms do not decay
                groups[training.weight_decay * (p.ndim > 1), self.factors.get(p, 1.0)].append(p)
            for (decay, factor), parameters in groups.items():
                self._adamw(parameters, decay, factor)
            return
        sgd(
            list[Tensor](rest),
            [grads[p] for p in rest],
            [self.momenta[p] for p in rest],
            fused=True,
            lr=self.rate * SGD_RATE_FACTOR if self.muon else self.rate,
            momentum=training.momentum,
            weight_decay=0.0 if self.muon else training.weight_decay,
            nesterov=self.muon,
            dampening=0.0,
            maximize=False,
        )
        for parameter, grad in grads.items():
            if parameter in self.hidden:
                self._muon(parameter, grad)

    def _adamw(self, parameters: list[Any], decay: float, factor: float) -> None:
        momenta, squares, counts = (
            [state[p] for p in parameters] for state in (self.momenta, self.squares, self.counts)
        )
        adamw(
            *(parameters, [p.grad for p in parameters], momenta, squares, [], counts),
            fused=True,
            amsgrad=False,
            beta1=self.training.momentum,
            beta2=0.999,
            lr=self.rate * factor,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, weight: nn.Parameter, grad: Tensor) -> None:
        momentum = self.momenta[weight].lerp_(grad, 1 - self.training.momentum)
        # With its input channels moved last, a channels_last weight flattens without a copy.
        nesterov = grad.lerp_(momentum, self.training.momentum).movedim(1, -1)
        update = (
            orthogonalise(nesterov.flatten(1), self.dtype).reshape(nesterov.shape).movedim(-1, 1)
        )
        rows, columns = self.hidden[weight][0], self.hidden[weight][1:].numel()
        # Rescale so that rows have norm 1 on average (Jordan's airbench).
        if self.training.normalised:
            weight.mul_(math.sqrt(rows) / weight.norm().clamp(min=1e-7))
        else:
            weight.mul_(1 - self.rate * self.training.weight_decay)
        factor = math.sqrt(max(1, rows / columns))  # for a tall matrix, as in PyTorch's Muon
        weight.addcmul_(update.to(weight.dtype), self.rate, value=-factor)
