"""Targets other than classes, and the strata that stand in for classes when images are split."""

import json
from dataclasses import dataclass

import numpy as np

from hatchrun.data.folder.sheet.labels import Labels
from hatchrun.data.folder.sheet.rows import Row
from hatchrun.utils.errors import HatchrunError

MOST_RANGES, IMAGES_IN_RANGE = 5, 20  # a regression's strata are ranges of its values


@dataclass(frozen=True)
class Values:
    names: list[str]  # of the labels; a regression has none
    cells: dict[str, str]  # each file's label, as split.csv gives it

    def of(self, files: list[str]) -> np.ndarray:
        return as_array([self.cells[file] for file in files], self.names)


def as_array(cells: list[str], names: list[str]) -> np.ndarray:
    """From `Labels.cells`: [N, labels] of 0 and 1, or without `names` [N, 1] of numbers."""
    if not names:
        return np.array(list(map(float, cells)), np.float32).reshape(-1, 1)
    columns, found = {name: k for k, name in enumerate(names)}, np.zeros((len(cells), len(names)))
    for row, cell in enumerate(cells):
        found[row, [columns[name] for name in json.loads(cell)]] = 1
    return found.astype(np.float32)


def strata_of(values: np.ndarray, names: list[str]) -> np.ndarray:
    """A number from 0 for each row of `values`."""
    if names:  # an image goes by its rarest label, so that each label is spread over the splits
        rarest = np.where(values > 0, values.sum(0), np.inf).argmin(1)
        return np.where(values.any(1), rarest + 1, 0)
    count = np.clip(len(values) // IMAGES_IN_RANGE, 1, MOST_RANGES)
    edges = np.quantile(values, np.arange(1, count) / count, method="lower")
    return np.searchsorted(edges, values[:, 0])


def with_strata(
    labels: Labels, rows: list[Row], trains: np.ndarray, where: object
) -> tuple[list[Row], Values]:
    """The rows with a stratum in place of each label. Every stratum has a row that `trains`."""
    cells = [row.label for row in rows]
    if len({cell for cell, is_used in zip(cells, trains, strict=True) if is_used}) < 2:
        raise HatchrunError(
            f"The training images in {where} need two or more different labels. Check "
            "task.columns.label and .split."
        )
    strata = strata_of(as_array(cells, labels.names), labels.names)
    known = np.unique(strata[trains])
    strata = np.searchsorted(known, strata).clip(max=len(known) - 1)
    stratified = [row._replace(label=f"{k:06}") for row, k in zip(rows, strata, strict=True)]
    return stratified, Values(labels.names, {row.file: row.label for row in rows})
