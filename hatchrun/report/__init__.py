"""Tables, figures and one page, from run folders alone."""

from collections.abc import Sequence
from pathlib import Path

from hatchrun.files import atomic, remove
from hatchrun.report import formats, layout, setups, tables


def build(directory: Path, runs: Sequence[Path] | None = None) -> str:
    """Report on `runs`, or on every finished run under `directory`, and write it there.

    Returns Table 1 and the cost, for the terminal.
    """
    found, skipped = setups.load(directory, runs)
    frames = tables.tabulate(found)
    for name, frame in frames.items():
        if len(frame):
            _write(directory / f"{name}.csv", formats.to_csv(frame))
        else:  # left by an earlier report on other runs
            remove(directory / f"{name}.csv")
    laid_out = layout.for_documents(frames, found)
    for name in ("table1", "table2", "table3", "table4"):
        _write(directory / f"{name}.tex", formats.to_latex(laid_out[name]))

    printed = [
        ("Table 1", frames["table1"], ["seeds", *tables.METRICS]),
        ("Cost", frames["table2"], layout.TRAINING_COSTS),
    ]
    text = [formats.to_terminal(layout.lay_out(*parts, found, typed=True)) for parts in printed]
    return "\n\n".join(text + [f"Skipped: {message}" for message in skipped])


def _write(path: Path, content: str | bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
