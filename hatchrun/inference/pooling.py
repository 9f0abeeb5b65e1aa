"""From members' logits to one prediction."""

import math

import torch
from torch import Tensor

from hatchrun.models.inspection import ModelInfo


def pool(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean probabilities of [members, N, K], and the mutual information."""
    members = logits.log_softmax(-1)
    pooled = members.logsumexp(0) - math.log(members.shape[0])
    return pooled, (entropy(pooled) - entropy(members).mean(0)).clamp(min=0)


def entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)


def batch_size(model: ModelInfo, device: torch.device) -> int:
    """How many inputs to predict at once.

    On a CPU, few enough that a layer stays in cache. But each batch transforms the convolutions'
    weights for Winograd's method, so a network with many of those needs more.
    """
    values = min(2**28, max(2**25, 16 * model.kernel_weights)) if device.type == "cpu" else 2**29
    return max(8, min(256, values // max(1, model.activations)))
