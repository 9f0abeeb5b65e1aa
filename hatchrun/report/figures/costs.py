"""The figures of what training cost, in multiply-adds."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from hatchrun.report.figures.canvas import Drawn, distinct, panels, wrap
from hatchrun.report.figures.series import MARKERS, MAX_SERIES, Series
from hatchrun.report.setups import METHODS, Setup, group
from hatchrun.report.tables import PARTIAL_COST

_COST, _AXIS = "relative_multiply_adds", "Training multiply-adds (one network = 1)"


def nll_against_cost(setups: list[Setup], colours: dict[str, str]) -> Drawn:
    def kind(setup: Setup) -> tuple[object, ...]:
        return setup.run.method, setup.run.recipe, setup.run.shortened

    def swept(setup: Setup) -> tuple[str, ...]:
        return tuple(f"{key}={x}" for key, x in setup.differences.items() if key != "budget")

    lines = group(setups, lambda setup: (kind(setup), swept(setup)))
    named = len(lines) <= 2 * MAX_SERIES  # otherwise the legend names only the methods
    line_colours = (
        distinct(len(lines))
        if named and len({s.run.method for s in setups}) == 1 < len(lines)
        else None
    )
    legend: dict[str, Line2D] = {}
    styles: list[dict[str, Any]] = []
    for place, (setup, *_) in enumerate(lines):
        run = setup.run
        variant = sum(line[0].run.method == run.method for line in lines[:place])
        variant = variant if named else (run.recipe != "paper") + 2 * run.shortened
        colour = line_colours[place] if line_colours else colours[run.method]
        styles.append(
            {"color": colour, "marker": MARKERS[variant % len(MARKERS)], "markersize": 4.5}
        )
        notes = [f"recipe={run.recipe}"] * setup.name_recipe + list(swept(setup)) * named
        notes += ["shortened"] * run.shortened
        label = METHODS.get(run.method, run.method) + f" ({', '.join(notes)})" * bool(notes)
        legend[label] = Line2D([], [], linestyle="", **styles[-1])
    legend["single network"] = Line2D([], [], linestyle="", marker="x", color="black")
    entries = [(handle, label) for label, handle in legend.items()]
    figure, (axes,) = panels([""], 1, 2.4, _AXIS, ["NLL"], entries, width=5.5)
    for line, style in zip(lines, styles, strict=True):
        line.sort(key=lambda setup: setup.mean(_COST))
        cost, nll = ([s.mean(name) for s in line] for name in (_COST, "nll"))
        axes.errorbar(
            cost, nll, [s.standard_error("nll") or 0 for s in line], linewidth=0.8, **style
        )
        singles = {(s.single_cost, s.mean("single_nll")) for s in line if s.run.method != "vanilla"}
        axes.plot(*np.reshape(sorted(singles), (-1, 2)).T, "x", color=style["color"])
    low, high = axes.dataLim.intervalx
    if 0 < 15 * low < high:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    caption = (
        "NLL against training cost; down and left is better. Lines join sizes or budgets, bars are "
        "standard errors over seeds, and a cross is the single network an ensemble came from."
    )
    yield "nll_against_cost", figure, caption


def bars(series: list[Series]) -> Drawn:
    labels = [wrap(s.setup.label(), 2.1, lines=3) for s in series]
    pitch = 0.14 + 0.11 * max(len(label.splitlines()) for label in labels)
    figure, (axes,) = panels([""], 1, 0.1 + pitch * len(series), _AXIS, left=2.3)
    for row, s in enumerate(series):
        networks = s.setup.run.networks
        costs = np.array([s.setup.run.relative_multiply_adds([n]) for n in networks])
        others = ["#AAAAAA" if n.get("is_trunk") else "black" for n in networks]
        fills = [s.colour if n["is_member"] else x for n, x in zip(networks, others, strict=True)]
        blocks = axes.barh(row, costs, 0.7, costs.cumsum() - costs, color=fills, edgecolor="white")
        for bar, network in zip(blocks, networks, strict=True):
            bar.set_hatch("////" if network["existed"] else "")
        total = costs.sum()
        axes.annotate(f"{total:.2f}", (total, row), (3, -2.5), textcoords="offset points", size=7)
    axes.set_yticks(range(len(series)), labels)
    axes.set(ylim=(len(series) - 0.4, -0.6), xlim=(0, 1.08 * axes.get_xlim()[1]))
    caption = (
        "Training cost at the first seed, one block for each network. The SeedNet is black, a "
        "shared trunk is grey, and a network that existed already is striped."
    )
    partial = any(s.setup.cost_is_partial for s in series)
    yield "cost", figure, caption + f" {PARTIAL_COST}" * partial
