"""How far an input lies from the training set, in a network's features."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from hatchrun.models.inspection import ModelInfo
from hatchrun.utils.checksummed import Tensors

MAX_REFERENCES = 4096


def feature_layers(model: ModelInfo, example: Tensor) -> list[str]:
    """The layers whose inputs are the features."""
    return model.layers[-1:]


@contextmanager
def tapped(network: nn.Module, layers: list[str]) -> Iterator[list[Tensor]]:
    """Yields a list that a forward pass fills with each layer's input, as [N, features]."""
    found, thread = [torch.empty(0)] * len(layers), threading.get_ident()

    def keep(index: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # another may be predicting with the same network
            x = inputs[0].float()
            channels_first = isinstance(layer, nn.modules.conv._ConvNd)
            x = (
                x
                if x.ndim == 2
                else x.flatten(2).mean(2)
                if channels_first
                else x.flatten(1, -2).mean(1)
            )
            found[index] = x

    with ExitStack() as hooks:
        for index, name in enumerate(layers):
            layer = network.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep, index), prepend=True))
        yield found


class FeatureDistance(nn.Module):
    def __init__(self, state: Tensors) -> None:
        super().__init__()
        for name, values in state.items():
            self.register_buffer(name, values)

    @classmethod
    def fit(cls, features: Sequence[Tensor]) -> Self:
        return cls({"references": nn.functional.normalize(features[-1]).half()})

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return 1 - (
            nn.functional.normalize(features[-1]) @ self.get_buffer("references").float().T
        ).amax(1)
