"""The report on some runs: its tables, its figures, its page and its summary for the terminal."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from hatchrun.metrics import METRICS
from hatchrun.report import details, display, formats, leftovers, opening, page, setups, tables
from hatchrun.report.differences import against_best
from hatchrun.report.figures import canvas, charts
from hatchrun.report.html import Picture
from hatchrun.utils.files import atomic, digest, remove

MAX_PRINTED_DIFFERENCES = 12  # the page and differences.csv have them all


def build(directory: Path, runs: Sequence[Path] | None = None) -> str:
    """See `hatchrun.report.build`."""
    found, skipped = setups.load(directory, runs)
    compared = {title: against_best(of_task) for title, of_task in setups.comparable(found).items()}
    frames = tables.tabulate(found, [each for of_task in compared.values() for each in of_task])
    skipped_tables = []
    for name, frame in frames.items():
        file = directory / f"{name}.csv"
        if _is_users(file):
            if len(frame):
                skipped_tables.append(f"{file} is not hatchrun's, and was kept. Move it for ours.")
        elif len(frame):
            _write(file, tables.to_csv(frame))
        else:  # any file of this name is left from an earlier report on other runs
            remove(file)
    documents = display.for_documents(frames, found)
    for name in ("table1", "table2", "table3", "table4"):
        _write(directory / f"{name}.tex", formats.to_latex(documents[name]))

    colours = canvas.palette(setup.run.method for setup in found)
    drawn: dict[str, list[Picture]] = {}
    with canvas.styled():
        for task, of_task in setups.comparable(found).items():
            for name, figure, caption in charts.draw(of_task, colours):
                path = f"figures/{_file_name(task)}-{_file_name(name)}.pdf"
                pdf, svg = canvas.save(figure, path)
                _write(directory / path, pdf)
                drawn.setdefault(task, []).append(Picture(name, svg, caption, path))
    leftovers.clear(directory, frames, {x.pdf for of_task in drawn.values() for x in of_task})
    _write(directory / "report.html", page.render(found, documents, compared, drawn, len(skipped)))
    messages = [f"Skipped: {message}" for message in skipped + skipped_tables]
    return "\n\n".join(_terminal_summary(found, frames) + messages)


def _terminal_summary(found: list[setups.Setup], frames: dict[str, pd.DataFrame]) -> list[str]:
    tasks = setups.comparable(found)
    warnings = filter(None, map(opening.guessing, tasks.values()))
    text = list(map(formats.sentences_to_terminal, warnings))
    for title, of_task in tasks.items():
        best = setups.ranked(of_task)[0]
        if best.run.own_images:
            first, *rest = opening.for_owner(best.run)
            named = f"{title}, {best.variant(best.run.method)}: {first}"
            if len(of_task) > 1 and math.isfinite(best.held_out_nll):
                rest.insert(0, f"Of {len(of_task)} setups, it has the lowest held-out NLL.")
            text.append(formats.sentences_to_terminal([named, *rest]))
            text += (
                [formats.to_terminal(details.acceptance(best.run))] if best.run.acceptance else []
            )
    scores, title = METRICS, "Table 1"
    if any(setup.run.shows_calibrated for setup in found):
        scores, title = ["acc", "calibrated_nll", "calibrated_ece"], "As predict gives it"
    if any(setup.run.scatter for setup in found):
        scores = [*scores * any(not setup.run.scatter for setup in found), "rmse", "mae"]
    contents = [(title, frames["table1"], ["seeds", *scores])]
    if 0 < len(frames["differences"]) <= MAX_PRINTED_DIFFERENCES:
        contents.append(("Differences", frames["differences"], display.DIFFERENCES))
    contents.append(("Cost", frames["table2"], display.TRAINING_COSTS + display.EPOCH_COSTS))
    for arguments in contents:
        text.append(formats.to_terminal(display.display_table(*arguments, found, typed=True)))
    return text


def _is_users(table: Path) -> bool:
    """Whether the user wrote this file, for example with `hatchrun predict ... > ood.csv`."""
    return table.exists() and not table.read_bytes().startswith(b"task,method,")


def _file_name(name: str) -> str:
    """A file name that every file system and LaTeX accept. Different names stay different."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:60]
    return name if plain == name else f"{plain}_{digest(name)[:6]}"


def _write(path: Path, content: str | bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
