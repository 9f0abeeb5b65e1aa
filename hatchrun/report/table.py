"""A table of text, as a page, LaTeX or the terminal shows it, and words that several tables use."""

from dataclasses import dataclass, field

from hatchrun.runfolder.findings import Findings

SHORTENED = "Shortened runs used fewer epochs or images than the task has by default."
INTERVAL = "95% interval"


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[str]
    is_reference: bool = False  # a comparison for the row above it
    image: str = ""  # a data: URL
    bold_cell: int | None = None  # LaTeX sets this cell in bold, and the label with it


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    tasks: dict[str, list[Row]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    subject: str = "Method"  # the heading of the rows' labels

    @property
    def rows(self) -> list[Row]:
        return [row for of_task in self.tasks.values() for row in of_task]


def listed(names: list[str], most: int = 10) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return "; ".join(names[:most]) + rest


def pooled_note(run: Findings) -> str:
    if not run.pooled_classes:
        return ""
    names = listed([run.classes[k] for k in run.pooled_classes])
    return (
        f"Too few held-out images to promise {100 * run.coverage:g}% sets for each of these "
        f"classes, so they are pooled: {names}."
    )
