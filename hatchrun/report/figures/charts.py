"""The figures of one task. Each function yields the figures that the runs have results for."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from hatchrun.metrics import METRICS
from hatchrun.report.display import GENERATED, HEADINGS, OTHER_IMAGES
from hatchrun.report.figures import confusion, costs, pictures, predicted
from hatchrun.report.figures.canvas import WIDTH, Drawn, clip, panels
from hatchrun.report.figures.series import Series, choose
from hatchrun.report.setups import Setup, group, ranked, shown

_METRIC_NAMES = [HEADINGS[metric] for metric in METRICS]


def draw(setups: list[Setup], colours: dict[str, str]) -> Drawn:
    yield from confusion.draw(ranked(setups)[0])
    yield from predicted.draw(ranked(setups)[0].run)
    compares = len(setups) > 1 or not setups[0].run.own_images
    if compares:
        yield from costs.nll_against_cost(setups, colours)
        yield from _nll_against_setting(setups, colours)
    for plot, is_possible in [
        (costs.bars, lambda run: compares),
        (_sizes, lambda run: len(run.by_size) > 1),
        (_convergence, lambda run: any(network["history"] for network in run.networks)),
        (_jsd, lambda run: len(run.jsd) > 1),
        (_reliability, lambda run: run.reliability),
        (_risk_coverage, lambda run: run.risk_coverage),
        (_shift, lambda run: run.shift),
        (_ood, lambda run: run.ood),
        (lambda series: pictures.draw([s.setup for s in series]), lambda run: True),
    ]:
        possible = [setup for setup in setups if any(map(is_possible, setup.runs))]
        if series := choose(possible, colours):
            count = f" Drawn from {len(series)} of {len(possible)} setups."
            for name, figure, caption in plot(series):
                yield name, figure, caption + (count if len(series) < len(possible) else "")


def _line_legend(series: list[Series]) -> list[tuple[Line2D, str]]:
    return [(Line2D([], [], **s.line), s.setup.label()) for s in series]


def _whole_numbers(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _nll_against_setting(setups: list[Setup], colours: dict[str, str]) -> Drawn:
    """NLL in a sweep over one setting. A sweep over `budget` is shown by `nll_against_cost`."""
    keys = {key for setup in setups for key in setup.differences}
    if len(keys) != 1 or keys == {"budget"}:
        return
    key = keys.pop()
    swept = [setup for setup in setups if key in setup.differences]
    numeric = all(type(setup.differences[key]) in (int, float) for setup in swept)
    lines = group(swept, lambda s: (s.run.method, s.run.recipe, s.run.ensemble_size))
    styles = [Series(x[0], colours[x[0].run.method], i % 8).line for i, x in enumerate(lines)]
    names = [replace(line[0], differences={}).label() for line in lines]
    legend = [(Line2D([], [], **style), name) for style, name in zip(styles, names, strict=True)]
    held_out = all(math.isfinite(setup.held_out_nll) for setup in swept)
    scores = {"val_nll": "Held-out NLL"} if held_out else {}
    scores["nll"] = "Test NLL"
    figure, grid = panels([""] * len(scores), 2, 1.9, key, list(scores.values()), legend)
    for axes, score in zip(grid, scores, strict=True):
        for line, style in zip(lines, styles, strict=True):
            x = [s.differences[key] if numeric else clip(str(s.differences[key]), 18) for s in line]
            errors = [setup.standard_error(score) or 0 for setup in line]
            axes.errorbar(x, [setup.mean(score) for setup in line], errors, **style)
    caption = f"NLL against {key}. Choose by the held-out NLL. Bars are standard errors over seeds."
    yield "nll_against_setting", figure, caption


def _sizes(series: list[Series]) -> Drawn:
    scores = series[0].setup.metrics
    names = [HEADINGS[score] for score in scores]
    figure, grid = panels([""] * len(scores), 4, 1.3, "Members", names, _line_legend(series))
    for axes, metric in zip(grid, scores, strict=True):
        for s in series:
            curve = s.setup.curve(metric)
            axes.plot(range(1, len(curve) + 1), curve, markersize=2.5, **s.line)
        _whole_numbers(axes)
    yield "ensemble_size", figure, "Test scores of each ensemble's first members, mean over seeds."


def _convergence(series: list[Series]) -> Drawn:
    epochs = [epoch for s in series for n in s.setup.run.networks for epoch in n["history"]]
    held_out = all("val_acc" in epoch for epoch in epochs)
    key, name = ("val_acc", "Held-out accuracy") if held_out else ("loss", "Training loss")
    figure, grid = _panel_each(series, "Epoch", name)
    for axes, s in zip(grid, series, strict=True):
        axes.sharey(grid[0])
        for network in s.setup.run.networks:
            points = ([epoch[k] for epoch in network["history"]] for k in ("epoch", key))
            colour = s.colour if network["is_member"] else "black"
            marker = "." if len(network["history"]) < 4 else ""
            axes.plot(*points, color=colour, linewidth=0.8, marker=marker)
        _whole_numbers(axes)
    yield "convergence", figure, "Each network's training at the first seed. The SeedNet is black."


def _panel_each(series: list[Series], *labels: str, **options: Any) -> tuple[Figure, list[Axes]]:
    columns = 2 if len(series) == 4 else 3
    width = min(WIDTH, WIDTH / 2 * len(series))
    titles = [s.setup.label() for s in series]
    return panels(titles, columns, 1.5, labels[0], labels[1:], width=width, **options)


def _jsd(series: list[Series]) -> Drawn:
    matrices = [np.mean([run.jsd for run in s.setup.runs], axis=0) for s in series]
    top = max(1e-6, *(matrix.max() for matrix in matrices))
    figure, grid = _panel_each(series, "Member", "Member", aside=0.7)
    for axes, matrix in zip(grid, matrices, strict=True):
        members = np.arange(1, len(matrix) + 1)
        mesh = axes.pcolormesh(members, members, matrix, cmap="cividis", vmin=0, vmax=top)
        ticks = members[:: math.ceil(len(members) / 10)]
        axes.set(xticks=ticks, yticks=ticks, ylim=(len(members) + 0.5, 0.5))
        if len(members) <= 5:
            for (i, j), value in np.ndenumerate(matrix):
                if i < j:
                    ink = "black" if value > 0.55 * top else "white"
                    text = f"{value:.4f}".lstrip("0")
                    axes.text(j + 1, i + 1, text, size=5.5, color=ink, ha="center", va="center")
    box, inch = grid[0].get_position(), 1 / figure.get_figwidth()
    bar = figure.add_axes((1 - 0.7 * inch, box.y0, 0.08 * inch, box.height))
    figure.colorbar(mesh, cax=bar, label="JSD (nats)")
    yield "jsd", figure, "Jensen-Shannon divergence between members, mean over images and seeds."


def _reliability(series: list[Series]) -> Drawn:
    kinds = list(dict.fromkeys(kind for s in series for kind in s.setup.run.reliability))
    titles = [kind.capitalize() for kind in kinds]
    legend = _line_legend(series)
    figure, grid = panels(titles, 2, 2.1, "Confidence", ["Accuracy"], legend, 2.9 * len(kinds))
    for axes, kind in zip(grid, kinds, strict=True):
        axes.plot([0, 1], [0, 1], color="#BBBBBB", linewidth=0.8)
        for s in series:
            if seeds := [run.reliability[kind] for run in s.setup.runs if kind in run.reliability]:
                columns = [[seed[k] for k in ("images", "confidence", "right")] for seed in seeds]
                totals = np.sum(columns, axis=0)
                images, confidence, right = totals[:, totals[0] > 0]
                x, y = confidence / images, right / images
                axes.plot(x, y, color=s.colour, linestyle=s.line["linestyle"], linewidth=0.8)
                areas = 2 + 40 * np.sqrt(images / images.sum())
                axes.scatter(x, y, areas, s.colour, marker=s.line["marker"], linewidths=0)
    caption = (
        "Reliability, pooled over seeds. Below the diagonal is overconfident. A small point stands "
        "for few images, and is noisy."
    )
    yield "reliability", figure, caption


def _risk_coverage(series: list[Series]) -> Drawn:
    xlabel, legend = "Share of images answered", _line_legend(series)
    figure, (axes,) = panels([""], 1, 1.9, xlabel, ["Error rate"], legend, width=5.5)
    for s in series:
        coverage = s.setup.run.risk_coverage["coverage"]
        curves = (run.risk_coverage for run in s.setup.runs)
        risk = np.mean([np.interp(coverage, c["coverage"], c["risk"]) for c in curves], axis=0)
        axes.plot(coverage, risk, markevery=0.15, **s.line)
    yield "risk_coverage", figure, "Errors left after declining the least confident images."


def _shift(series: list[Series]) -> Drawn:
    results = pd.DataFrame(
        {"series": i, **row} for i, s in enumerate(series) for r in s.setup.runs for row in r.shift
    )
    legend = [(Patch(**s.fill), s.setup.label()) for s in series]
    step = 0.8 / len(series)
    for source, rows in results.groupby("source"):
        is_generated = source == "generated"
        origin = "generated, not the published benchmark" if is_generated else source
        figure, grid = panels([""] * 4, 2, 1.6, f"Severity ({origin!s})", _METRIC_NAMES, legend)
        means = rows.groupby(["series", "severity", "corruption"])[METRICS].mean()
        quartiles = means.groupby(["series", "severity"]).quantile(np.linspace(0, 1, 5))
        for axes, metric in zip(grid, METRICS, strict=True):
            axes.xaxis.label.set_fontsize(7)
            axes.use_sticky_edges = False
            for i in sorted(set(rows["series"])):
                s, boxes = series[i], quartiles.loc[i, metric].unstack()
                offset = (i - (len(series) - 1) / 2) * step
                x = boxes.index.to_numpy() + offset
                low, first, median, third, high = boxes.to_numpy().T
                axes.vlines(x, low, high, s.colour, linewidth=0.7, zorder=0)
                axes.bar(x, third - first, 0.85 * step, first, linewidth=0, **s.fill)
                axes.hlines(median, x - 0.425 * step, x + 0.425 * step, "black", linewidth=0.7)
                axes.plot(offset, s.setup.mean(metric), markersize=2.5, **s.line)
            severities = sorted(set(rows["severity"]) - {0})
            axes.set_xticks([0, *severities], ["clean", *map(str, severities)])
        caption = (
            f"Test scores under {rows['corruption'].nunique()} corruptions, mean over seeds. Boxes "
            "are quartiles over corruptions, and whiskers are extremes. "
        )
        yield (
            f"shift_{source!s}",
            figure,
            caption
            + (GENERATED if is_generated else f"From {source!s}.")
            + f" {OTHER_IMAGES}" * (source == "TinyImageNet-C"),
        )


def _ood(series: list[Series]) -> Drawn:
    for name in sorted({name for s in series for run in s.setup.runs for name in run.ood}):
        found = [(s, [run.ood[name] for run in s.setup.runs if name in run.ood]) for s in series]
        found = [(s, seeds) for s, seeds in found if seeds]
        legend = [
            (Patch(color="#AAAAAA"), "test images (filled)"),
            (Patch(fill=False), f"out-of-distribution: {shown(name)}"),
        ]
        labels = "Entropy (nats)", "Share of images"
        figure, grid = _panel_each([s for s, _ in found], *labels, legend=legend)
        for axes, (s, seeds) in zip(grid, found, strict=True):
            axes.sharey(grid[0])
            test, ood = (np.mean([seed[k] for seed in seeds], 0) for k in ("test", "foreign"))
            axes.stairs(test, seeds[0]["entropy_edges"], fill=True, color=s.colour)
            axes.stairs(ood, seeds[0]["entropy_edges"], color="black")
        caption = f"Entropy on test images and on {shown(name)}. Less overlap is better."
        yield f"ood_{shown(name)}", figure, caption
