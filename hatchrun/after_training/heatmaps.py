"""Heat maps: which parts of an image raise the evidence for the ensemble's prediction.

A map is taken at the last layer that still has a position for each part of the image. A position
counts by how much the evidence would fall, to first order, if it held the image's mean features
instead of its own. This is Grad-CAM's idea, with a gradient for each position as in HiResCAM.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from hatchrun.inference.parts import Part
from hatchrun.inference.predictor import Predictor
from hatchrun.kernels.side_by_side import MemberRunner
from hatchrun.models.cut import find_cuts
from hatchrun.utils.errors import HatchrunError

FEWEST_POSITIONS = 7  # along a side, or else a quarter of the image's pixels
MOST_POSITIONS = 56  # a finer map is averaged down to this
TRUNK, INPUT = "<trunk>", "<input>"  # in place of a layer's name


class HeatMapper:
    """Runs an ensemble as its `run` does, and gives a map for each image too."""

    def __init__(self, ensemble: Predictor) -> None:
        self.ensemble = ensemble
        self._layers: dict[Part, str] = {}  # chosen on the first batch

    def __call__(self, x: Tensor, runner: MemberRunner) -> tuple[Tensor, list[Tensor], Tensor]:
        """The members' outputs, the features, and [N, side, side] with a maximum of 1."""
        for part in self.ensemble.parts:
            if part not in self._layers:
                self._layers[part] = self._choose_layer(part, x[:2], runner)
        members, features, maps = self._attributed(x, runner, self._layers, self.ensemble.run)
        side = min(max(each.shape[-1] for each in maps), MOST_POSITIONS)
        total = torch.stack([resized(each, side, side) for each in maps]).sum(0).clamp(min=0)
        return members, features, total / total.amax((1, 2), keepdim=True).clamp(min=1e-30)

    def _choose_layer(self, part: Part, x: Tensor, runner: MemberRunner) -> str:
        """The last whose map is fine enough. A class token's last block leaves all maps empty."""
        fewest = min(FEWEST_POSITIONS, min(x.shape[2:]) // 4)
        for name in _candidates(part):
            maps = self._attributed(x, runner, {part: name}, part)[2]
            if maps and min(maps[0].shape[1:]) >= fewest and (maps[0].any() or name == INPUT):
                return name
        raise HatchrunError("A heat map needs gradients, which this model does not have.")

    @torch.enable_grad()
    def _attributed(
        self,
        x: Tensor,
        runner: MemberRunner,
        layers: dict[Part, str],
        run: Callable[[Tensor, MemberRunner], tuple[Tensor, list[Tensor]]],
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """What `run` gives, and a map for each time that one of the `layers` ran."""
        x, target = x.detach().requires_grad_(), self.ensemble.target
        taps = [(part, x) for part, name in layers.items() if name == INPUT]
        with _tapping(layers, taps):
            members, features = run(x.clone(), _TrunkTap(runner, layers, taps))
        taps = [(part, values) for part, values in taps if values.requires_grad]
        evidence, maps = target.evidence(target.pool(members)[0]).sum(), []
        tapped = [values for _, values in taps]
        gradients = torch.autograd.grad(evidence, tapped, allow_unused=True) if taps else ()
        for (part, values), gradient in zip(taps, gradients, strict=True):
            grids = [_as_grid(each, part, len(x)) for each in (values.detach(), gradient)]
            if grids[0] is not None and grids[1] is not None:
                maps.append(((grids[0] - grids[0].mean((2, 3), keepdim=True)) * grids[1]).sum(1))
        return members.detach(), [each.detach() for each in features], maps


def resized(maps: Tensor, height: int, width: int) -> Tensor:
    return interpolate(maps[:, None].float(), (height, width), mode="bilinear", antialias=True)[
        :, 0
    ]


def _candidates(part: Part) -> Iterator[str]:
    """The layers that all of the image passes through, last first. A trunk's end is cheapest."""
    if part.trunk:
        yield TRUNK
    member = part.members[0]
    yield from reversed(find_cuts(member, part.manifest.example().to(next(member.parameters()))))
    yield INPUT


def _as_grid(x: Tensor | None, part: Part, count: int) -> Tensor | None:
    """[N, features, height, width], from a convolution's map or a transformer's tokens."""
    if x is None or len(x) != count or x.ndim not in (3, 4):
        return None
    if x.ndim == 4:
        return x.movedim(3, 1) if x.shape[1] == x.shape[2] != x.shape[3] else x
    x = x[:, : getattr(part.members[0], "tokens", None)]  # it may carry other rows after them
    side = math.isqrt(x.shape[1])
    return x[:, -side * side :].mT.unflatten(2, (side, side))  # a class token comes first


class _TrunkTap(MemberRunner):
    """Takes a trunk's output from the usual runner, unless a gradient must pass through it."""

    def __init__(
        self, runner: MemberRunner, layers: dict[Part, str], taps: list[tuple[Part, Tensor]]
    ) -> None:
        self.runner, self.taps = runner, taps
        self.parts = {part.trunk: part for part, name in layers.items() if name == TRUNK}

    def trunk(self, model: nn.Module, x: Tensor) -> Tensor:
        if model not in self.parts:
            return model(x)
        with torch.no_grad():
            outputs = self.runner.trunk(model, x.detach())
        self.taps.append((self.parts[model], outputs.detach().requires_grad_()))
        return self.taps[-1][1]


@contextmanager
def _tapping(layers: dict[Part, str], taps: list[tuple[Part, Tensor]]) -> Iterator[None]:
    """Add each output of these layers, in any member, to `taps`."""

    def hook(part: Part) -> Callable[[nn.Module, Sequence[Tensor], Tensor], Tensor]:
        def note(_: nn.Module, __: Sequence[Tensor], output: Tensor) -> Tensor:
            taps.append((part, output))
            return output.clone()  # the next layer may write to it

        return note

    with ExitStack() as hooks:
        for part, name in layers.items():
            found = (dict(member.named_modules()).get(name) for member in part.members)
            for module in {each for each in found if each is not None}:
                hooks.enter_context(module.register_forward_hook(hook(part)))
        yield
