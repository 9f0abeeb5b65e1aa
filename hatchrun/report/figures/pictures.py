"""The figures drawn from a run's pictures.npz: uncertain images, and t-SNE maps."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from hatchrun.report.details import rgb
from hatchrun.report.figures.canvas import WIDTH, Drawn, clip, panels
from hatchrun.report.setups import Setup
from hatchrun.runfolder import read_pictures


def draw(setups: list[Setup]) -> Drawn:
    found = [(setup, read_pictures(setup.run)) for setup in setups]
    if with_images := [(setup, pictures) for setup, pictures in found if "images" in pictures]:
        yield from _uncertain(*min(with_images, key=lambda pair: pair[0].held_out_nll))
    if with_maps := [(setup, pictures) for setup, pictures in found if "tsne" in pictures]:
        yield from _tsne(with_maps)


def _uncertain(setup: Setup, pictures: dict[str, np.ndarray]) -> Drawn:
    columns, pitch, classes = 6, 1.2, setup.run.classes
    height = pitch * math.ceil(len(pictures["images"]) / columns)
    figure = Figure(figsize=(WIDTH, height * WIDTH / columns))
    axes = figure.add_axes((0, 0, 1, 1))  # one set of axes is much quicker than twelve
    examples = zip(pictures["images"], pictures["labels"], pictures["probs"], strict=True)
    for i, (image, label, probs) in enumerate(examples):
        x, y = i % columns + 0.5, i // columns * pitch + 0.08
        half_height, half_width = 0.38 * np.array(image.shape[:2]) / max(image.shape[:2])
        extent = x - half_width, x + half_width, y + 2 * half_height, y
        axes.imshow(rgb(image), extent=extent, interpolation="none", aspect="auto")
        true, guess = clip(classes[label], 14), clip(classes[probs.argmax()], 14)
        text = f"true: {true}\n{probs.max():.0%}: {guess}"
        axes.text(x, y + 0.8, text, size=7, ha="center", va="top")
    axes.set(xlim=(0, columns), ylim=(height, 0))
    axes.set_axis_off()
    caption = f"The test images of highest entropy under {setup.label()}, with its first guess."
    yield "uncertain", figure, caption


def _tsne(found: list[tuple[Setup, dict[str, np.ndarray]]]) -> Drawn:
    columns = min(5, max(len(pictures["tsne"]) for _, pictures in found))
    titles = [f"{setup.label()}, member {i + 1}" for setup, _ in found for i in range(columns)]
    figure, grid = panels(titles, columns, 1.2, width=1.4 * columns, left=0.1, below=0.1)
    for i, axes in enumerate(grid):
        axes.set_axis_off()
        pictures, member = found[i // columns][1], i % columns
        if member < len(pictures["tsne"]):
            fills = colormaps["tab10"](pictures["tsne_labels"] % 10)
            x, y = pictures["tsne"][member].T
            axes.scatter(x, y, 3, fills, linewidths=0, rasterized=True)
        else:
            axes.set_title("")
    caption = "t-SNE of members' last hidden features on test images, coloured by class."
    yield "tsne", figure, caption
