"""The pages of `hatchrun explain`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hatchrun.report.details import percent, relative, rgb, shown_label, thumbnail
from hatchrun.report.html import filled

PER_PAGE = 200
_SIDE = 224  # pixels, at most
# From red to yellow, by heat.
_RAMP = np.linspace((230, 30, 0), (255, 240, 60), 256, dtype=np.uint8)
_PALETTE = _RAMP[np.arange(256) ** 2 // 255].tobytes()
_DIMMED, _OPACITY = [2 * tone // 3 for tone in range(256)], [4 * heat // 5 for heat in range(256)]


def pictures(pixels: np.ndarray, heat: np.ndarray) -> tuple[str, str]:
    """The image, and its heat map over a dimmed grey copy of it."""
    levels = Image.fromarray((255 * heat).astype(np.uint8))
    overlay = Image.fromarray(rgb(pixels)).convert("L").point(_DIMMED).convert("RGB")
    mask = levels.point(_OPACITY)
    levels.putpalette(_PALETTE)
    overlay.paste(levels.convert("RGB"), mask=mask)
    return thumbnail(pixels, _SIDE), thumbnail(np.asarray(overlay), _SIDE)


def entries(
    explanation: Any,
    columns: Mapping[str, list[str]],
    images: Sequence[tuple[str, str]],
    thumbnails: Mapping[str, str],
    training_folder: Path | None,
) -> Iterator[dict[str, Any]]:
    """What the page shows of each image. `columns` are those of `hatchrun predict`."""
    answers = next(iter(columns.values()))
    confidences = getattr(explanation.prediction, "confidence", None)
    for row, path in enumerate(relative(explanation.paths)):
        yield {
            "path": path,
            "answer": shown_label(answers[row]),
            "doubt": f"± {float(columns['std'][row]):.3g}"
            if confidences is None
            else f"with confidence {percent(float(confidences[row]))}",
            "is_unfamiliar": "unfamiliar" in columns and columns["unfamiliar"][row] == "True",
            "images": images[row],
            "votes": [shown_label(vote) for vote in explanation.votes[row]],
            "neighbours": [
                {
                    "label": shown_label(each.label),
                    "path": each.path
                    and Path(each.path).relative_to(training_folder or "").as_posix(),
                    "image": thumbnails.get(each.path),
                }
                for each in explanation.neighbours[row]
            ],
        }


def render(
    all_entries: Iterator[dict[str, Any]], kind: str, note: str
) -> Iterator[tuple[str, bytes]]:
    """Each page's file name and contents."""
    pages = list(itertools.batched(all_entries, PER_PAGE, strict=False))
    names = ["report.html", *(f"report-{number}.html" for number in range(2, len(pages) + 1))]
    total = sum(map(len, pages))
    for name, shown in zip(names, pages, strict=True):
        about = {"kind": kind, "note": note, "total": total, "pages": names, "this": name}
        yield name, filled("explanation", entries=shown, **about).encode(errors="replace")
