"""What a training step of a user's own method really costs."""

import torch
from torch import Tensor, nn

from hatchrun.models.inspection import count_multiply_adds
from hatchrun.models.joint import networks_in
from hatchrun.models.reinit import clone
from hatchrun.train.step import TrainStep


@torch.enable_grad()
def step_cost(model: nn.Module, step: TrainStep, x: Tensor, y: Tensor) -> float:
    """The multiply-adds of the method's step on this batch, where a plain step's are 1.

    A plain step is a forward and a backward pass of one network. `model` has the true widths.
    """
    model, y = clone(model).to(step.device), step.targets(y)
    for module in model.modules():
        module.training = isinstance(module, nn.RNNBase)  # cuDNN's has no gradient in eval mode
    with step.autocast():
        plain = count_multiply_adds(lambda: model(x).sum().backward()) / len(networks_in(model))
        model.train()
        own = count_multiply_adds(lambda: step.method.loss(model, step.loss, x, y).backward())
    return round(own / plain, 3) if plain else 1.0
