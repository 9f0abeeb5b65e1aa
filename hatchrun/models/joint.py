"""Several networks that are trained as one."""

import torch
from torch import Tensor, nn


class Joint(nn.ModuleList):
    """A list of networks. Calling it gives the mean of their outputs."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([network(x) for network in self]).mean(0)


def networks_in(model: nn.Module) -> dict[str, nn.Module]:
    """A `Joint`'s networks, or else the model itself, each by the prefix of its modules' names."""
    if isinstance(model, Joint):
        return {f"{name}.": network for name, network in model.named_children()}
    return {"": model}
