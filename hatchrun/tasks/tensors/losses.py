"""A user's loss, given outputs and targets in the form that it was written for."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hatchrun.methods.base import Loss
from hatchrun.models.adapter import apply
from hatchrun.utils.errors import HatchrunError

# The form of outputs that each of PyTorch's losses expects, named as in `ModelOutputs.ending`.
TAKES = {"cross_entropy": "logits", "nll_loss": "log_softmax", "kl_div": "log_softmax"}
TAKES |= {"binary_cross_entropy": "sigmoid", "binary_cross_entropy_with_logits": "logits"}
BINARY = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
FOR_CLASSES = {*TAKES, "softmax", "log_softmax", "logsumexp", "multi_margin_loss"}
FOR_VALUES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"}
TRANSFORMS = {"log", "exp", "sigmoid", "logit", "softmax", "log_softmax"}


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.names.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


def calls_of(loss: Loss | None, shape: tuple[int, ...], targets: Tensor) -> list[str]:
    """The torch functions that a loss calls, until one fails.

    Running it also works for a lambda.
    """
    outputs, calls = torch.full((len(targets), *shape), 0.5), _Calls()
    if loss is not None:
        with suppress(Exception), warnings.catch_warnings(action="ignore"), calls:
            loss(outputs, targets.float() if targets.is_floating_point() else targets)
    return calls.names


def form_taken(calls: list[str], ending: str) -> str:
    """The form of outputs that the loss expects: `ending`, unless `calls` show another."""
    return TAKES.get(next((x for x in calls if x in TAKES or x in TRANSFORMS), ""), ending)


class AdaptedLoss(nn.Module):
    """Converts the trainer's outputs and targets to the form that `loss` expects, and calls it.

    Args:
        form: The function to apply to the outputs, or "logits" for none.
        shape: For a loss of one logit, that logit's shape for one input.
        codes: The target that stands for each label, if the loss does not take labels.
    """

    codes: Tensor | None

    def __init__(
        self,
        loss: Loss,
        form: str,
        shape: tuple[int, ...] | None = None,
        codes: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.loss, self.form, self.shape = loss, form, shape
        self.register_buffer("codes", codes)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.shape is not None:
            outputs = (outputs[:, 1] - outputs[:, 0]).reshape(-1, *self.shape)
        if self.form in ("softmax", "log_softmax"):
            outputs = getattr(outputs, self.form)(1)
        elif self.form != "logits":
            outputs = apply(self.form, outputs)
        if self.codes is not None:
            targets = self.codes[targets].to(outputs.dtype)
        elif targets.is_floating_point():
            targets = targets.reshape(outputs.shape)
        # BCELoss refuses to run under autocast.
        with torch.autocast(outputs.device.type, enabled=False):
            return self.loss(outputs, targets)


def first_that_works(candidates: Iterable[Loss], outputs: Tensor, targets: Tensor) -> Loss:
    """The first loss that gives a number, without broadcasting the targets."""
    faults = []
    for loss in candidates:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Using a target size")
                value = loss(outputs.requires_grad_(), targets)
            if isinstance(value, Tensor) and value.numel() == 1:
                return loss
            faults.append("it must return one number, as with reduction='mean'")
        except Exception as error:  # the user's own code may raise anything
            faults.append(str(error).rstrip("."))
    raise HatchrunError(
        f"loss fails on these outputs and targets: {faults[0]}. It is given the model's main "
        "output tensor, and a batch of targets."
    )
