"""The paper's published values, for runs whose settings are the paper's."""

import csv
from collections.abc import Container
from functools import cache
from importlib import resources

from hatchrun.runfolder import FinishedRun

# Settings that the paper varies or leaves open. `paper.csv` narrows the first two, table by table.
_FREE = {"widening", "method.dropout", "method.stop", "validation"}
_FREE |= {"report.ece_bins", "report.coverage"}
_KEYS = ("task", "method", "ensemble_size", "widening", "method.dropout")
# The paper trains on every image. A run that holds out a larger fraction than this is a different
# experiment.
_MAX_HELD_OUT = 0.2


def published(run: FinishedRun, tables: Container[int], size: int) -> dict[str, float]:
    """What these tables of the paper give for `size` members of this run, as `paper_<metric>`."""
    if (
        run.recipe != "paper"
        or run.shortened
        or not _FREE.issuperset(run.changed)
        or run.held_out_images > _MAX_HELD_OUT * (run.held_out_images + run.train_images)
    ):
        return {}
    ours = {"widening": "paper", **run.settings, "method": run.method, "ensemble_size": size}
    ours["task"] = run.task
    for row in _rows():
        if int(row["table"]) in tables and all(
            str(ours.get(key)) in row[key].split("|") for key in _KEYS if row[key]
        ):
            values = {key: row[key] for key in row if key not in ("table", *_KEYS)}
            return {f"paper_{key}": float(value) for key, value in values.items() if value}
    return {}


@cache
def _rows() -> list[dict[str, str]]:
    lines = (resources.files(__package__) / "paper.csv").read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))
