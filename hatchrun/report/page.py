"""report.html: one file that needs nothing beside it."""

import base64
from dataclasses import dataclass
from importlib import resources

import jinja2

from hatchrun import __version__
from hatchrun.report.display import Table
from hatchrun.report.setups import Setup, comparable, shown
from hatchrun.report.summary import answer


@dataclass(frozen=True)
class Picture:
    svg: bytes
    caption: str
    pdf: str  # relative to the page

    @property
    def address(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


def render(
    setups: list[Setup], tables: dict[str, Table], pictures: dict[str, list[Picture]], skipped: int
) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = (resources.files(__package__) / "report.html.j2").read_text(encoding="utf-8")
    tasks = comparable(setups)
    return environment.from_string(source).render(
        answers={task: answer(of_task) for task, of_task in tasks.items()},
        changes={task: _shared_changes(of_task) for task, of_task in tasks.items()},
        tables=tables,
        pictures=pictures,
        runs=sum(len(setup.runs) for setup in setups),
        skipped=skipped,
        version=__version__,
    )


def _shared_changes(setups: list[Setup]) -> list[str]:
    """Settings that are not the defaults, and that no label shows because they do not vary."""
    return sorted(
        {
            f"{key}={shown(setup.run.settings[key])}"
            for setup in setups
            for key in setup.run.changed
            if key in setup.run.settings and key not in setup.differences
        }
    )
