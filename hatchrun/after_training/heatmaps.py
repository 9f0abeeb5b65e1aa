"""Heat maps: which parts of an image raise the evidence for the ensemble's prediction.

A position counts by how much that evidence would fall, to first order, if it held the image's mean
instead of its own values. The positions are those of a shared trunk's output, so that no gradient
has to pass through the trunk. Without a trunk, or if its output is too coarse, they are the pixels.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from hatchrun.inference.predictor import Predictor
from hatchrun.kernels.side_by_side import MemberRunner
from hatchrun.utils.errors import HatchrunError

FEWEST_POSITIONS = 7  # along a side of the trunk's output
MOST_POSITIONS = 56  # a finer map is averaged down to this
BLUR = 1 / 16  # a pixel's share is noisy, so it is averaged over this fraction of a side each way


def with_heat_maps(
    ensemble: Predictor, x: Tensor, runner: MemberRunner
) -> tuple[Tensor, list[Tensor], Tensor]:
    """What the ensemble's `run` gives, and a coarse map for each image, which is 0 or more."""
    tap, target = _TrunkTap(ensemble, runner), ensemble.target
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        members, features = ensemble.run(x.clone(), tap)  # a model may write to its input
        evidence = target.evidence(target.pool(members)[0]).sum()
        inputs = [x, *tap.outputs.values()]
        gradients = torch.autograd.grad(evidence, inputs, allow_unused=True)
    maps = [
        _shares(*(_as_grid(each, member) for each in (values, gradient)))
        for (member, values), gradient in zip(tap.outputs.items(), gradients[1:], strict=True)
    ]
    if gradients[0] is not None:
        reach = int(BLUR * min(x.shape[2:]))
        maps.append(avg_pool2d(_shares(x, gradients[0]), 2 * reach + 1, 1, reach))
    if not maps:
        raise HatchrunError("A heat map needs gradients, which this model does not have.")
    size = [min(max(each.shape[axis] for each in maps), MOST_POSITIONS) for axis in (1, 2)]
    total = torch.stack([resized(each, *size) * each[0].numel() for each in maps]).sum(0)
    return members.detach(), [each.detach() for each in features], total.relu()


def resized(maps: Tensor, height: int, width: int) -> Tensor:
    maps = maps[:, None].float()
    return interpolate(maps, (height, width), mode="bilinear", antialias=True)[:, 0]


def _shares(values: Tensor, gradient: Tensor) -> Tensor:
    values = values.detach()
    return torch.linalg.vecdot(values - values.mean((2, 3), keepdim=True), gradient, dim=1)


def _as_grid(x: Tensor, model: nn.Module) -> Tensor:
    """[N, features, height, width], from a convolution's map or a transformer's tokens."""
    if x.ndim == 4:
        return x.movedim(3, 1) if x.shape[1] == x.shape[2] != x.shape[3] else x
    if x.ndim != 3:
        return x.reshape(len(x), -1, 1, 1)
    x = x[:, : getattr(model, "tokens", None)]  # it may carry other rows after them
    side = math.isqrt(x.shape[1])
    return x[:, -side * side :].mT.unflatten(2, (side, side))  # a class token comes first


class _TrunkTap(MemberRunner):
    """Cuts the gradient at each trunk's output, unless that is too coarse for a map."""

    def __init__(self, ensemble: Predictor, runner: MemberRunner) -> None:
        self.runner = runner
        self.members = {part.trunk: part.members[0] for part in ensemble.parts}
        self.outputs: dict[nn.Module, Tensor] = {}  # by a member that has the trunk

    def trunk(self, model: nn.Module, x: Tensor) -> Tensor:
        with torch.no_grad():
            outputs, member = self.runner.trunk(model, x.detach()), self.members[model]
        if min(_as_grid(outputs, member).shape[2:]) < FEWEST_POSITIONS:
            return model(x)
        return self.outputs.setdefault(member, outputs.detach().requires_grad_())
