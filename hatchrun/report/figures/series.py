"""Which setups a figure draws, and how each is told from the others."""

from dataclasses import dataclass
from typing import Any

from hatchrun.report.figures.canvas import distinct
from hatchrun.report.setups import Setup, family, group, ranked

MAX_SERIES = 10  # more are not legible
# Each method has a colour. Its setups differ in marker, dashes and hatching.
MARKERS = "osD^vPX*<>"
_DASHES = ["-", "--", ":", "-."]
_HATCHES = ["", "////", "....", "xxxx", "\\\\\\\\", "----", "oo", "++", "||", "**"]


@dataclass(frozen=True)
class Series:
    setup: Setup
    colour: str
    variant: int  # the position among the series of the same method

    @property
    def line(self) -> dict[str, Any]:
        dashes = _DASHES[self.variant % len(_DASHES)]
        return {"color": self.colour, "marker": MARKERS[self.variant], "linestyle": dashes}

    @property
    def fill(self) -> dict[str, Any]:
        return {"facecolor": self.colour, "hatch": _HATCHES[self.variant], "edgecolor": "white"}


def choose(setups: list[Setup], colours: dict[str, str]) -> list[Series]:
    """As many setups as are legible: each method's best, then each method's second best, and so on.

    Of setups that differ only in their ensemble size, only the largest is drawn.
    """
    families = group(setups, lambda setup: family(setup.run))
    largest = [max(sizes, key=lambda setup: setup.run.ensemble_size) for sizes in families]
    methods = group(ranked(largest), lambda s: s.run.method)
    rank = {id(setup): place for method in methods for place, setup in enumerate(method)}
    chosen = {id(s) for s in sorted(largest, key=lambda s: rank[id(s)])[:MAX_SERIES]}
    # With only one method, colours can tell its setups apart.
    by_variant = distinct(len(chosen)) if len(methods) == 1 < len(chosen) else None
    return [
        Series(setup, by_variant[variant] if by_variant else colours[setup.run.method], variant)
        for method in group((s for s in largest if id(s) in chosen), lambda s: s.run.method)
        for variant, setup in enumerate(method)
    ]
