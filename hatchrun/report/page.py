"""The page on some runs."""

from dataclasses import dataclass

from hatchrun.report import details, opening
from hatchrun.report.differences import Difference
from hatchrun.report.html import Picture, filled
from hatchrun.report.setups import Setup, comparable, ranked, shown
from hatchrun.report.summary import answer
from hatchrun.report.table import Table
from hatchrun.runfolder import read_pictures


@dataclass(frozen=True)
class Section:
    """Everything that the page says about one task, except its rows in the tables of all tasks."""

    title: str
    best: Setup
    guessing: list[str]
    for_owner: list[str]  # empty for a built-in data set
    answer: list[str]
    changes: list[str]
    details: dict[str, Table]
    pictures: list[Picture]


def render(
    setups: list[Setup],
    tables: dict[str, Table],
    differences: dict[str, list[Difference]],
    pictures: dict[str, list[Picture]],
    skipped: int,
) -> str:
    sections = []
    for title, of_task in comparable(setups).items():
        best = ranked(of_task)[0]
        sections.append(
            Section(
                title=title,
                best=best,
                guessing=opening.guessing(of_task),
                for_owner=opening.for_owner(best.run) if best.run.own_images else [],
                answer=answer(of_task, differences[title]),
                changes=_common_changes(of_task),
                details=details.tables(best.run, best.run.suspects, read_pictures(best.run)),
                pictures=pictures.get(title, []),
            )
        )
    # Leave out tables with a single row, which compare nothing.
    if all(setup.run.own_images for setup in setups):
        tables = {
            name: table
            for name, table in tables.items()
            if name in ("shift", "differences")
            or sum(not row.is_reference for row in table.rows) > 1
        }
    return filled(
        "runs",
        sections=sections,
        tables=tables,
        runs=sum(len(setup.runs) for setup in setups),
        skipped=skipped,
    )


def _common_changes(setups: list[Setup]) -> list[str]:
    """Settings that are not the defaults, and that no label shows because they do not vary."""
    return sorted(
        {
            f"{key}={shown(setup.run.settings[key])}"
            for setup in setups
            for key in setup.run.changed
            if key in setup.run.settings and key not in setup.differences
        }
    )
