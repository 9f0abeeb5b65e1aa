"""From members' logits to one prediction, and MC-Dropout's samples."""

import math

import torch
from torch import Tensor, nn

from hatchrun.methods.spec import NetworkSpec
from hatchrun.models.inspection import ModelInfo


def pool(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean probabilities of [members, N, K], and the mutual information."""
    members = logits.log_softmax(-1)
    pooled = members.logsumexp(0) - math.log(members.shape[0])
    return pooled, (entropy(pooled) - entropy(members).mean(0)).clamp(min=0)


def entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)


def dropout_masks(network: NetworkSpec, samples: int, head: nn.Linear) -> Tensor:
    """One mask for each of MC-Dropout's samples, shared by all images.

    Each sample is then a network of its own, and no prediction depends on the rest of its batch.
    """
    generator = torch.Generator().manual_seed(network.stream("masks"))
    kept = torch.rand(samples, head.in_features, generator=generator) >= network.dropout
    return kept / (1 - network.dropout)


def sample_head(head: nn.Module, features: Tensor, masks: Tensor) -> Tensor:
    """[samples, N, K] from the trunk's [N, features]: only the last layer runs more than once."""
    return head(features.reshape(-1, masks.shape[1]) * masks[:, None])


def batch_size(probe: ModelInfo, device: torch.device) -> int:
    """How many inputs to predict at once. On a CPU, few enough that a layer stays in cache."""
    values = 2**25 if device.type == "cpu" else 2**29
    return max(8, min(256, values // max(1, probe.activations)))
