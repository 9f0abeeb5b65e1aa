"""The labels of new inputs, in the form of an ensemble's targets."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hatchrun.after_training.examine import Examined, NewInputs
from hatchrun.data.folder.sheet.cells import whole_number
from hatchrun.data.images.scan import normalise
from hatchrun.inference.predictor import Predictor
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate, counted


@dataclass(frozen=True)
class Truth:
    """Each array has a row for each input."""

    known: np.ndarray  # whether it has a label that the ensemble could give
    values: np.ndarray  # in the form of the ensemble's targets; 0 where it is not known
    groups: np.ndarray  # equal for one patient, site or video; -1 for none
    notes: list[str] = field(default_factory=list)
    group_names: list[str | None] = field(default_factory=list)  # of all the given inputs

    def of(self, examined: Examined) -> Truth:
        """Its rows for these inputs."""
        rows = examined.rows
        return replace(
            self, known=self.known[rows], values=self.values[rows], groups=self.groups[rows]
        )

    def check_count(self, examined: Examined, given: NewInputs) -> None:
        if len(self.known) != (count := len(given.files or examined.rows)):
            raise HatchrunError(
                f"There are {len(self.known):,} labels for {counted(count, 'input')}."
            )


def encoded(ensemble: Predictor, labels: list[Any]) -> Truth:
    """From the user's own labels. None or NaN stands for no label."""
    target, shape, names = ensemble.target, ensemble.manifest.output_shape, ensemble.names
    numbers = {_key(name).casefold(): k for k, name in enumerate(names)}
    numbers |= {_key(name): k for k, name in enumerate(names)}
    values = np.zeros((len(labels), *shape), float)
    values = np.zeros(len(labels), int) if target.classifies else values
    known, unknown = np.zeros(len(labels), bool), Counter[str]()

    def number(label: Any) -> int | None:
        if (found := numbers.get(_key(label), numbers.get(_key(label).casefold()))) is None:
            unknown[str(label)] += 1
        return found

    for row, label in enumerate(labels):
        if label is None or (isinstance(label, float) and math.isnan(label)):
            continue
        is_names = isinstance(label, set | list | tuple) and all(isinstance(x, str) for x in label)
        if target.classifies:
            is_row = isinstance(label, list | tuple)
            found = int(np.argmax(label)) if is_row and len(label) == len(names) else None
            found = number(label[0] if is_row and label else label) if found is None else found
            known[row], values[row] = found is not None, found or 0
        elif is_names and names:
            known[row] = True
            values[row].flat[[k for k in map(number, label) if k is not None]] = 1
        else:
            values[row] = _as_values(label, shape, target.has_probabilities, row)
            known[row] = np.isfinite(values[row]).all()
    listed = abbreviate([f"{name} ({count:,})" for name, count in unknown.most_common()], 5)
    if not known.any() or (unknown and not (target.classifies or values.any())):
        given = f"The labels are {listed}, but the ensemble's are {abbreviate(names)}"
        raise HatchrunError(f"{given if unknown else 'None of the inputs has a label'}.")
    notes = [f"The scores leave out labels that the ensemble does not have: {listed}."]
    return Truth(known, values, np.full(len(labels), -1), notes * bool(unknown))


def _key(label: Any) -> str:
    return whole_number(normalise(str(label)))


def _as_values(label: Any, shape: list[int], are_flags: bool, row: int) -> np.ndarray:
    try:
        values = np.asarray(label, float).reshape(shape)
    except ValueError, TypeError:
        values = None
    if values is None or (are_flags and ((values < 0) | (values > 1)).any()):
        form = "labels' names, or 0 and 1" if are_flags else "numbers"
        raise HatchrunError(f"Label {row} must be {form} of shape {shape}, not {label!r:.60}.")
    return values
