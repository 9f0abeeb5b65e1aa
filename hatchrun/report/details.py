"""One ensemble in detail: how much it accepts, and where it goes wrong."""

import base64
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress, takewhile
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image

from hatchrun.report.table import Row, Table, pooled_note
from hatchrun.runfolder.findings import Findings

_THUMBNAIL = 128  # pixels
_CONFUSIONS = 10


def tables(
    run: Findings, suspects: list[dict[str, Any]], pictures: dict[str, np.ndarray]
) -> dict[str, Table]:
    """The detailed tables by name, without the empty ones."""
    true = {"true_label": "Label", "label": "Predicted"}
    title, size = ("Largest errors", "error") if run.scatter else ("Mistakes", "confidence")
    doubted = {"label": "Label", "suggested_label": "Suggested"}
    found = {
        "acceptance": acceptance(run),
        "classes": _classes(run),
        "confusions": _confusions(run),
        "mistakes": _images(title, run.mistakes, true, size, pictures.get("mistakes", ())),
        "suspects": _images(
            "Labels that may be wrong", suspects, doubted, "score", pictures.get("suspects", ())
        ),
    }
    return {name: table for name, table in found.items() if table.rows}


def percent(value: float | None) -> str:
    """A fraction as a percentage. It is never rounded to 0 or 100 %, which would claim too much."""
    if value is None:
        return "–"
    return f"{min(max(value, 0.001), 0.999) if 0 < value < 1 else value:.1%}"


def percent_interval(ends: Sequence[float] | None) -> str:
    return " to ".join(map(percent, ends)) if ends else "–"


def featured_rule(run: Findings) -> dict[str, Any] | None:
    """The strictest rule that accepts at least half as many test images as the loosest.

    A stricter one may accept only a handful. None if no rule accepts any.
    """
    rules = [rule for rule in run.acceptance if rule["accepted"]]
    return next((x for x in rules if 2 * x["accepted"] >= rules[-1]["accepted"]), None)


def accepted_wrongly(run: Findings, rule: dict[str, Any]) -> list[tuple[str, int, int]]:
    """Each class that has some: its name, its wrongly accepted test images, and all of its own.

    The class with the largest fraction comes first.
    """
    pairs = zip(run.per_class, rule["wrong_by_class"], strict=False)  # an older run has no counts
    found = [(row["class"], wrong, row["images"]) for row, wrong in pairs if wrong]
    return sorted(found, key=lambda each: -each[1] / each[2])


def acceptance(run: Findings) -> Table:
    rows = []
    for rule in run.acceptance:
        accepted, wrong = rule["accepted"], rule["wrong"]
        if rule["too_few"] and rule["groups"]:
            cells = [
                "–",
                "–",
                f"too few held-out groups: needs {rule['needed']}, has {rule['groups']}",
            ]
        elif rule["too_few"]:
            cells = ["–", "–", f"too few held-out images: needs {rule['needed']} accepted"]
        elif rule["accept_from"] is None:
            cells = ["0%", "–", "too many held-out mistakes to promise it"]
        else:
            errors = f"{percent(wrong / accepted)} ({wrong:,} of {accepted:,})" if accepted else "–"
            threshold = f"confidence from {rule['accept_from']:.6g}"
            cells = [percent(accepted / run.test_images), errors, threshold]
        rows.append(Row(f"{rule['max_error']:g}", cells))
    headings = ["Accepted", "Wrong among those", "Rule"]
    return Table("How much can be accepted", headings, {"": rows}, subject="--max-error")


def by_recall(run: Findings) -> list[dict[str, Any]]:
    """The run's classes from lowest to highest recall, then the classes without test images."""
    return sorted(run.per_class, key=lambda row: (row["recall"] is None, row["recall"] or 0))


def _classes(run: Findings) -> Table:
    headings = [
        "Training images",
        "Test images",
        "Recall",
        "95% interval",
        "Precision",
        "Set coverage",
    ]
    # An older run did not count each class's wrongly accepted images.
    rule = featured_rule(run) if any(x["wrong_by_class"] for x in run.acceptance) else None
    wrong = {name: count for name, count, _ in accepted_wrongly(run, rule)} if rule else {}
    if rule:
        headings.append(f"Accepted wrongly at --max-error {rule['max_error']:g}")
    rows, pooled = [], {run.classes[k] for k in run.pooled_classes}
    for row in by_recall(run):
        counts = ["–" if row[k] is None else f"{row[k]:,}" for k in ("train_images", "images")]
        recall = [percent(row["recall"]), percent_interval(row["recall_interval"])]
        coverage = percent(row["coverage"]) + " (pooled)" * (row["class"] in pooled)
        others = [percent(row["precision"]), coverage]
        if rule:
            others.append(
                percent(wrong.get(row["class"], 0) / row["images"] if row["images"] else None)
            )
        rows.append(Row(row["class"], counts + recall + others))
    notes = [note] if (note := pooled_note(run)) else []
    # A column is left out if it is empty, as the coverage of multi-label targets is.
    used = [any(row.cells[i] != "–" for row in rows) for i in range(len(headings))]
    rows = [Row(row.label, [*compress(row.cells, used)]) for row in rows]
    subject, title = ("Class", "Classes") if run.confusion else ("Label", "Labels")
    headings = [*compress(headings, used)]
    return Table(f"{title}, weakest first", headings, {"": rows}, notes, subject=subject)


def _confusions(run: Findings) -> Table:
    cells = zip(
        *(run.confusion.get(key, []) for key in ("true", "predicted", "images")), strict=True
    )
    wrong = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    rows = [
        Row(run.classes[k], [run.classes[other], f"{n:,}", percent(n / run.per_class[k]["images"])])
        for k, other, n in wrong[:_CONFUSIONS]
    ]
    headings = ["Predicted", "Images", "Share of the class"]
    return Table("Commonest confusions", headings, {"": rows}, subject="Class")


def _images(
    title: str, records: list[dict[str, Any]], labels: dict[str, str], number: str, images: Any
) -> Table:
    """Of mistakes or suspects. `labels` has the keys of two labels, with their headings."""
    paths = relative([record["path"] for record in records])
    rows = [
        Row(
            path,
            [*(shown_label(record[key]) for key in labels), f"{record[number]:.4g}"],
            image=thumbnail(images[i]) if i < len(images) else "",
        )
        for i, (path, record) in enumerate(zip(paths, records, strict=True))
    ]
    return Table(title, [*labels.values(), number.capitalize()], {"": rows}, subject="Image")


def shown_label(text: str) -> str:
    """A label as a sheet gives it, with a list of several written out."""
    with suppress(ValueError, TypeError):
        if text.startswith("["):
            return " + ".join(json.loads(text)) or "none"
    return text


def relative(paths: list[str]) -> list[str]:
    """Remove the leading folders that absolute paths have in common, down to the class folder.

    Reports get passed on, and should not reveal where the user's files are.
    """
    split = {path: PureWindowsPath(path).parts for path in paths if PureWindowsPath(path).root}
    levels = zip(*(each[:-2] for each in split.values()), strict=False)
    common = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(split[path][max(common, 1) :]) if path in split else path for path in paths]


def rgb(image: np.ndarray) -> np.ndarray:
    return image[..., :3] if image.shape[-1] >= 3 else image[..., [0, 0, 0]]


def thumbnail(pixels: np.ndarray, side: int = _THUMBNAIL) -> str:
    """A data: URL."""
    image, file = Image.fromarray(rgb(pixels)), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
