"""The confusion matrix, with as many classes as can be read."""

import numpy as np
from matplotlib.figure import Figure

from hatchrun.report.figures.canvas import Drawn, clip
from hatchrun.report.setups import Setup

_MAX_CLASSES = 20
_CHARACTER = 0.062  # inches, at the size of the tick labels


def draw(setup: Setup) -> Drawn:
    run = setup.run
    if not run.confusion:
        return
    counts, names = matrix(run.confusion, run.classes)
    size, names = len(names), [clip(name, 24) for name in names]
    side = min(4.8, 1.2 + 0.3 * size)
    margin = 0.5 + _CHARACTER * max(map(len, names))
    width, height = margin + side + 0.1, margin + side + 0.1
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((margin / width, margin / height, side / width, side / height))
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    # The square root keeps a few mistakes visible beside a strong diagonal.
    axes.pcolormesh(range(size), range(size), np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1)
    for i, j in np.argwhere(counts).tolist():
        ink = "white" if fractions[i, j] > 0.35 else "black"
        points = min(8, 110 * side / size / len(str(counts[i, j])))
        axes.text(j, i, str(counts[i, j]), size=points, color=ink, ha="center", va="center")
    axes.set_xticks(range(size), names, rotation=90)
    axes.set_yticks(range(size), names)
    axes.set(xlabel="Predicted", ylabel="True class", ylim=(size - 0.5, -0.5))
    caption = f"Test images by true and predicted class under {setup.label()}, shaded by row."
    if (total := len(run.classes)) > _MAX_CLASSES:
        caption += f" It names the {size - 1} classes of the commonest confusions, out of {total}."
    yield "confusion", figure, caption


def matrix(confusion: dict[str, list[int]], classes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Counts by true and predicted class, and their names.

    If there are too many classes, only those in the commonest confusions are named, with confused
    pairs side by side. The rest are merged into one last row and column. The diagonal cell of that
    row stays empty, since it would mix right and wrong predictions.
    """
    true, predicted, images = (np.array(confusion[k]) for k in ("true", "predicted", "images"))
    named, names = list(range(len(classes))), classes
    if len(classes) > _MAX_CLASSES:
        order = np.lexsort((-images, true == predicted))
        named = list(dict.fromkeys(np.c_[true, predicted][order].ravel().tolist()))[:_MAX_CLASSES]
        names = [*(classes[k] for k in named), "(other classes)"]
    place = np.full(len(classes), len(named))
    place[named] = range(len(named))
    counts = np.zeros((len(named) + 1, len(named) + 1), int)
    np.add.at(counts, (place[true], place[predicted]), images)
    counts[-1, -1] = 0
    return counts[: len(names), : len(names)], names
