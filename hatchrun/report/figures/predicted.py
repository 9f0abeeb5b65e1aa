"""A regression's predicted values against the true ones."""

import numpy as np

from hatchrun.report.figures.canvas import Drawn, panels
from hatchrun.runfolder.findings import Findings

_FEW_VALUES = 20


def draw(run: Findings) -> Drawn:
    if not run.scatter:
        return
    true, predicted = np.array(run.scatter["true"]), np.array(run.scatter["predicted"])
    figure, (axes,) = panels([""], 1, 2.9, "True value", ["Predicted value"], width=3.7)
    ends = [min(true.min(), predicted.min()), max(true.max(), predicted.max())]
    axes.plot(ends, ends, color="#999999", linewidth=0.8)
    caption = "Predicted against true values. A perfect prediction lies on the line."
    if 1 < len(levels := np.unique(true)) <= min(_FEW_VALUES, len(true) / 4):
        true = (
            true + np.random.default_rng(0).uniform(-0.15, 0.15, len(true)) * np.diff(levels).min()
        )
        caption += " Equal true values are spread sideways, so that their points can be told apart."
    axes.scatter(true, predicted, 7, "#0072B2", alpha=0.5, linewidths=0)
    yield "predicted", figure, caption
