"""A last layer for pretrained weights, good enough that a few dozen steps can finish the job."""

import torch
from torch import nn

from hatchrun.data.batches import ArraySource
from hatchrun.models.inspection import head_of, outputs_on, without_head
from hatchrun.models.reinit import clone

IMAGES = 1000  # the most that are looked at
MARGIN = 4.0  # the logit of an image that lies along its class's mean


@torch.no_grad()
def with_fitted_head(
    template: nn.Module, head: str | None, source: ArraySource, seed: int
) -> nn.Module:
    """A copy whose head points at each class's mean features, in a seeded sample of the images."""
    model = clone(template)
    if head is None:
        return model
    trunk, layer = without_head(model, head), head_of(model, head)
    sample = torch.randperm(len(source), generator=torch.Generator().manual_seed(seed))[:IMAGES]
    features, labels = outputs_on(trunk, torch.contiguous_format, source.batches(sample, 32))
    centre = features.mean(0)
    sums = torch.zeros_like(layer.weight).index_add_(0, labels, features - centre)
    directions = nn.functional.normalize(sums)
    along = ((features - centre) * directions[labels]).sum(1).mean()
    layer.weight.copy_(directions * MARGIN / along.clamp(min=1e-6))
    if layer.bias is not None:
        layer.bias.copy_(-layer.weight @ centre)
    return model
