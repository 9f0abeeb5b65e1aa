"""Tables, figures and one page, from run folders alone."""

import re
from collections.abc import Sequence
from pathlib import Path

from hatchrun.metrics import METRICS
from hatchrun.report import canvas, display, figures, formats, page, setups, tables
from hatchrun.utils.files import atomic, digest, remove


def build(directory: Path, runs: Sequence[Path] | None = None) -> str:
    """Report on `runs`, or on every finished run under `directory`, and write it there.

    Returns Table 1 and the cost, for the terminal.
    """
    found, skipped = setups.load(directory, runs)
    frames, skipped_tables = tables.tabulate(found), []
    for name, frame in frames.items():
        file = directory / f"{name}.csv"
        if _is_users(file):
            if len(frame):
                skipped_tables.append(f"{file} is not hatchrun's, and was kept. Move it for ours.")
        elif len(frame):
            _write(file, formats.to_csv(frame))
        else:  # left by an earlier report on other runs
            remove(file)
    documents = display.for_documents(frames, found)
    for name in ("table1", "table2", "table3", "table4"):
        _write(directory / f"{name}.tex", formats.to_latex(documents[name]))

    colours = canvas.palette(setup.run.method for setup in found)
    drawn: dict[str, list[page.Picture]] = {}
    with canvas.styled():
        for task, of_task in setups.comparable(found).items():
            for name, figure, caption in figures.draw(of_task, colours):
                pdf, svg = canvas.save(figure)
                path = f"figures/{_file_name(task)}-{_file_name(name)}.pdf"
                _write(directory / path, pdf)
                drawn.setdefault(task, []).append(page.Picture(svg, caption, path))
    _write(directory / "report.html", page.render(found, documents, drawn, len(skipped)))

    printed = [
        ("Table 1", frames["table1"], ["seeds", *METRICS]),
        ("Cost", frames["table2"], display.TRAINING_COSTS),
    ]
    text = [
        formats.to_terminal(display.display_table(*parts, found, typed=True)) for parts in printed
    ]
    return "\n\n".join(text + [f"Skipped: {message}" for message in skipped + skipped_tables])


def _is_users(table: Path) -> bool:
    """As after `hatchrun predict ... > ood.csv`."""
    return table.exists() and not table.read_bytes().startswith(b"task,method,")


def _file_name(name: str) -> str:
    """A name that every file system and LaTeX take. Different names stay different."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:60]
    return name if plain == name else f"{plain}_{digest(name)[:6]}"


def _write(path: Path, content: str | bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
