"""Widening schedules: the widths that each member's layers get."""

import math
from dataclasses import dataclass

from hatchrun.settings import MAX_WIDTH, Widening
from hatchrun.utils.errors import HatchrunError


@dataclass(frozen=True)
class Layer:
    """A layer that a schedule may widen."""

    width: int
    unit: int = 1  # a grouped convolution grows only in multiples of this
    chosen: bool = True  # false for a hidden linear layer, which only `widening.linear` widens
    max_step: int = MAX_WIDTH


def member_widths(
    widening: Widening, layers: dict[str, Layer], index: int, gradual: bool = False
) -> dict[str, int]:
    """The widths of member `index` of a HatchEnsemble B. They do not depend on the ensemble size.

    With `gradual`, as in a chain, the lift comes in equal steps, and is whole at the fifth member.
    """
    if widening.widths:
        for name, widths in widening.widths.items():
            if index >= len(widths):
                raise HatchrunError(
                    f"widening.widths lists {len(widths)} widths for {name}, too few for this "
                    "ensemble. Add more, or lower ensemble_size."
                )
        return {name: widths[index] for name, widths in widening.widths.items()}
    first, step = (_paper_step(layers) if n is None else n for n in (widening.first, widening.step))
    return _grown(widening, layers, first + step * index, min(1, (index + 1) / 5) if gradual else 1)


def shared_widths(widening: Widening, layers: dict[str, Layer]) -> dict[str, int]:
    """The widths of every member of a HatchEnsemble A: those of the third of the paper's five."""
    if widening.widths:
        return {name: widths[len(widths) // 2] for name, widths in widening.widths.items()}
    return _grown(widening, layers, 3 * _paper_step(layers))


def _paper_step(layers: dict[str, Layer]) -> int:
    """How many channels each member adds.

    The paper adds 1 to LeNet's 6, and 2 to VGG's and ResNet's 64.
    """
    if not layers:
        raise HatchrunError("No layer of this model can be widened. Use method deep_ens instead.")
    first = next(iter(layers.values()))
    return max(1, min(first.width // 32, first.max_step))


def _grown(
    widening: Widening, layers: dict[str, Layer], extra: int, lifted: float = 1
) -> dict[str, int]:
    widths = {}
    for name, layer in layers.items():
        lift = math.ceil(lifted * (-(layer.width + 5 * _paper_step(layers)) % widening.lift))
        width = layer.width + lift + extra if layer.chosen else layer.width * widening.linear
        widths[name] = round_up(round_up(width, widening.multiple), layer.unit)
        if widths[name] > MAX_WIDTH:
            raise HatchrunError(
                f"The widening would make {name} {widths[name]} wide, and the limit is "
                f"{MAX_WIDTH}. Lower widening.step or ensemble_size."
            )
    return widths


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
