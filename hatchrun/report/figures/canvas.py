"""What all figures share: style, colours, a grid of panels, and saving."""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

type Drawn = Iterator[tuple[str, Figure, str]]  # a name, the figure, and its caption

# Okabe and Ito's palette, then some of Paul Tol's: both are safe for colour-blind readers.
_COLOURS = {
    "vanilla": "#777777",
    "mc_dropout": "#CC79A7",
    "laplace": "#AA4499",
    "swag": "#44AA99",
    "batch_ensemble": "#88CCEE",
    "mimo": "#117733",
    "snapshot": "#009E73",
    "deep_ens": "#0072B2",
    "hatch_a": "#E69F00",
    "hatch_b": "#D55E00",
    "hatch_chain": "#000000",
}
_SPARE_COLOURS = ["#56B4E9", "#332288", "#882255", "#999933"]
_STYLE: Any = {
    "font.size": 8,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 7.5,
    "axes.titley": 1.0,  # a fixed position is quicker than the automatic one
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # a class may be called $x$
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.fonttype": "none",  # the browser draws text, in any script
    "svg.hashsalt": "hatchrun",
    "savefig.bbox": None,
}
# In inches. Margins are fixed because automatic layout would double the drawing time.
WIDTH = 7.0
_LEFT, _RIGHT, _BELOW, _LINE = 0.62, 0.12, 0.45, 0.135
_CHARACTERS_PER_INCH = 16


def distinct(count: int) -> list[str]:
    """Colours for the setups of one method."""
    order = [
        "deep_ens",
        "hatch_b",
        "snapshot",
        "hatch_a",
        "mc_dropout",
        "batch_ensemble",
        "vanilla",
    ]
    return list(islice(cycle([_COLOURS[name] for name in order] + _SPARE_COLOURS[1:]), count))


def palette(methods: Iterable[str]) -> dict[str, str]:
    """A colour for each method. The built-in methods have the same one in every report."""
    new = sorted(set(methods) - set(_COLOURS))
    return _COLOURS | dict(zip(new, cycle(_SPARE_COLOURS)))


@contextmanager
def styled() -> Iterator[None]:
    """Apply the report's style. Draw and save every figure inside this context."""
    logging.getLogger("fontTools").setLevel(logging.ERROR)  # it logs every table of every font
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def wrap(text: str, inches: float, lines: int = 4) -> str:
    return textwrap.fill(text, int(inches * _CHARACTERS_PER_INCH), max_lines=lines, placeholder="…")


def clip(name: str, characters: int) -> str:
    return name if len(name) <= characters else name[: characters - 1] + "…"


def panels(
    titles: Sequence[str],
    columns: int,
    height: float,
    xlabel: str = "",
    ylabels: Sequence[str] = ("",),
    legend: Sequence[tuple[Artist, str]] = (),
    width: float = WIDTH,
    left: float = _LEFT,
    below: float = _BELOW,
    aside: float = 0,
) -> tuple[Figure, list[Axes]]:
    """A panel for each title, with `legend` above them.

    Lengths are in inches: `height` is one panel's, `left` and `below` are its margins, and `aside`
    is left free on the figure's right. `ylabels` repeat if there are more panels.
    """
    columns = min(columns, len(titles))
    rows, cell = math.ceil(len(titles) / columns), (width - aside) / columns
    inner = cell - left - _RIGHT
    titles = [wrap(title, inner + 2 * _RIGHT) for title in titles]
    above = 0.1 + _LINE * max(len(title.splitlines()) for title in titles)
    labels = [wrap(label, width - 0.8) for _, label in legend]
    entry = max(map(len, labels), default=0) / _CHARACTERS_PER_INCH + 0.4
    across = max(1, int(width / entry))
    legend_lines = math.ceil(sum(len(label.splitlines()) for label in labels) / across)
    pitch = above + height + below
    total = rows * pitch + (legend_lines * 1.25 * _LINE + 0.1 if legend else 0)

    figure = Figure(figsize=(width, total))
    if legend:
        figure.legend([handle for handle, _ in legend], labels, loc="upper center", ncols=across)
    for i, (title, ylabel) in enumerate(zip(titles, cycle(ylabels))):
        x, y = i % columns * cell + left, (rows - 1 - i // columns) * pitch + below
        axes = figure.add_axes((x / width, y / total, inner / width, height / total))
        axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
        axes.xaxis.set_label_coords(0.5, -0.25 / height)
        axes.yaxis.set_label_coords(-(left - 0.15) / inner, 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return figure, figure.axes


def creator(path: str) -> str:
    """The Creator field by which hatchrun recognises a figure's PDF as one that it wrote.

    It includes the file's name, so that a renamed copy counts as the user's and is never removed.
    """
    return f"hatchrun, as {path}"


def save(figure: Figure, path: str) -> tuple[bytes, bytes]:
    """The figure as PDF and as SVG, undated so that the same runs give the same files."""
    pdf = io.BytesIO()
    figure.savefig(
        pdf, format="pdf", dpi=200, metadata={"CreationDate": None, "Creator": creator(path)}
    )
    return pdf.getvalue(), as_svg(figure)


def as_svg(figure: Figure) -> bytes:
    figure.savefig(svg := io.BytesIO(), format="svg", dpi=130, metadata={"Date": None})
    return svg.getvalue()
