"""Summaries of a transformer's blocks, and a linear probe that reads them.

Early blocks keep textures and colours that the last one discards, and many tasks depend on those.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

ROWS = 4  # of one block's summary


def summarise(tokens: Tensor) -> Tensor:
    """[N, ROWS, width]: the class token, and the patches' mean, deviation and maximum."""
    tokens = functional.layer_norm(tokens, tokens.shape[-1:])
    patches = tokens[:, 1:]
    mean = patches.mean(1)
    deviation = ((patches - mean[:, None]).square().mean(1) + 1e-8).sqrt()  # `std` is far slower
    return torch.stack([tokens[:, 0], mean, deviation, patches.amax(1)], 1)


class SummaryProbe(nn.Module):
    """Adds a frozen probe's logits to the features that a model's head reads.

    The head then averages those logits with its own. In training they are withheld: they already
    fit the training labels, and would leave the head nothing to learn.
    """

    def __init__(self, blocks: int, width: int, classes: int) -> None:
        super().__init__()
        size = blocks * ROWS * width

        def frozen(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape), requires_grad=False)

        self.centre, self.scale = frozen(size), frozen(size)
        self.weight, self.bias = frozen(classes, size), frozen(classes)
        self.fraction = frozen()  # its weight in the average, which is 0 until it has been fitted

    def forward(self, features: Tensor, summaries: Tensor) -> Tensor:
        if self.training:
            return functional.pad(features, (0, len(self.bias)))
        x = (summaries.flatten(1) - self.centre) * self.scale
        logits = functional.linear(x, self.weight, self.bias)
        return torch.cat([features * (1 - self.fraction), logits], 1)

    @torch.no_grad()
    def standardise(self, summaries: Tensor) -> Tensor:
        """Measure these training samples' flattened summaries, and standardise them in place."""
        self.centre.copy_(summaries.mean(0))
        deviations = summaries.sub_(self.centre).norm(dim=0) / len(summaries) ** 0.5
        # The floor keeps a nearly constant feature's noise small.
        self.scale.copy_(1 / (deviations + 0.1 * deviations.mean() + 1e-6))
        return summaries.mul_(self.scale)

    @torch.no_grad()
    def join(self, head: nn.Linear, weight: Tensor, bias: Tensor, fraction: float) -> None:
        """Take fitted weights, and have `head` give them this `fraction` of its logits."""
        self.weight.copy_(weight)
        self.bias.copy_(bias - head.bias)  # the head adds all of its own
        self.fraction.fill_(fraction)
        head.weight[:, -len(bias) :] = fraction * torch.eye(len(bias))
