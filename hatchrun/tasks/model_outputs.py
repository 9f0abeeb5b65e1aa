"""What a user's model returns: which tensor is the main one, and what its last operation is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.models.adapter import Adapter, adapter_of, tensors_in
from hatchrun.models.inspection import run_model
from hatchrun.models.reinit import clone, seeded
from hatchrun.models.trace import record
from hatchrun.targets import Target
from hatchrun.utils.errors import HatchrunError
from hatchrun.widening.rules import RESHAPES

ENDINGS = {"softmax": "softmax", "log_softmax": "log_softmax", "sigmoid": "sigmoid"}
ENDINGS |= {"special_expit": "sigmoid", "special_softmax": "softmax"}
LOOKED_THROUGH = RESHAPES | {"getitem", "clone", "clamp", "clip", "dropout"}


@dataclass(frozen=True)
class ModelOutputs:
    shape: tuple[int, ...]  # the main tensor's shape for one input
    ending: str  # "softmax", "log_softmax", "sigmoid", or else "logits"
    adapter: Adapter  # picks the main tensor

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def is_vector(self) -> bool:
        return self.size == max(self.shape, default=1)

    def as_logits(self) -> Adapter:
        """The adapter that gives a logit for each class."""
        function: Any = None
        if self.ending in ("softmax", "sigmoid"):
            function = "log" if self.ending == "softmax" and self.size > 1 else "logit"
        logits = None if self.shape == (self.size,) != (1,) else self.size
        return replace(self.adapter, function=function, logits=logits)


def read_outputs(model: nn.Module, example: Tensor, sizes: Sequence[int]) -> ModelOutputs:
    """Run the model to find its main output, and the operation that ends it.

    If it returns several tensors, the main one is called "logits", or else has the earliest of
    `sizes` as its number of values for one input.
    """
    model, adapter = clone(model), adapter_of(model) or Adapter()
    pair = torch.cat([example[:1]] * 2)
    with seeded(0), torch.no_grad():
        output = run_model(model.eval(), pair)
        # BatchNorm stays in eval mode: two inputs may be too few for it.
        for module in model.modules():
            module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)
        in_training = run_model(model, pair)
    if isinstance(output, Tensor):
        sizes = [output.numel() // 2]
    several = in_training if isinstance(output, Tensor) else output
    if not isinstance(several, Tensor):
        tensors = tensors_in(several)
        fitting = [name for size in sizes for name, x in tensors.items() if x.numel() == 2 * size]
        fitting = ["logits"] if "logits" in tensors else fitting
        main = next(iter(fitting or tensors), None)
        output = output if isinstance(output, Tensor) or main is None else tensors[main]
        adapter = replace(adapter, part=main)
    if not isinstance(output, Tensor) or output.shape[:1] != (2,):
        found = [*output.shape] if isinstance(output, Tensor) else type(output).__name__
        raise HatchrunError(
            f"The model must return a tensor with a row for each input. For two, it gives {found}."
        )
    ending, training_ending = (_ending(adapter.install(model), pair, x) for x in (False, True))
    if output.ndim == 2 and output.min() >= 0 and (output.sum(1) - 1).abs().max() < 1e-5:
        if output.shape[1] == 1 and ending == "softmax":
            raise HatchrunError("The model's softmax over one output is always 1. Remove it.")
        if output.shape[1] > 1 and ending == "logits":  # a softmax that was written by hand
            ending = training_ending = "softmax"
    adapter = replace(adapter, eval_only=ending != training_ending == "logits")
    return ModelOutputs(tuple(output.shape[1:]), ending, adapter)


def with_plain_outputs(
    model: nn.Module, example: Tensor, kind: type[Target], size: int
) -> nn.Module:
    """The model, with any hooks that it needs to give `size` logits, or a regression's values."""
    try:
        outputs = read_outputs(model, example, [size, 1] if size == 2 else [size])
    except HatchrunError:  # the caller's own checks will say what is wrong
        return model
    if not outputs.is_vector:
        return model
    if kind.classifies:
        return outputs.as_logits().install(model)
    if outputs.ending in ("softmax", "log_softmax"):
        raise HatchrunError("The model's softmax chooses one class, which these labels are not.")
    if outputs.ending == "sigmoid" and not kind.has_probabilities:
        raise HatchrunError("A regression learns standardised values. Remove the model's sigmoid.")
    function: Any = "logit" if outputs.ending == "sigmoid" else None
    return replace(outputs.adapter, function=function).install(model)


def _ending(model: nn.Module, x: Tensor, training: bool) -> str:
    node = list(record(model, (x,), training=training).graph.nodes)[-1]
    while node.meta["op"] in LOOKED_THROUGH | {"output"} and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return ENDINGS.get(node.meta["op"], "logits")
