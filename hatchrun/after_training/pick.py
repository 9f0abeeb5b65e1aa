"""Choosing the images whose labels would teach an ensemble most."""

import logging
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from hatchrun.after_training.examine import NewInputs, examine, record_of
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import NEW
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pick:
    """An input that is worth labelling."""

    index: int  # among the given inputs, with folders expanded
    file: str  # its path, or of an input that is no file, its index
    suggested_label: str  # the ensemble's prediction, as a sheet gives it


def pick(ensemble: Predictor, given: NewInputs, count: int) -> list[Pick]:
    """The `count` least clear-cut inputs, in that order. Fewer if there are no more."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise HatchrunError(f"count must be a whole number of at least 1, not {count!r}.")
    seen, target = record_of(ensemble), ensemble.target
    if not target.has_probabilities and len(ensemble) == 1 and not ensemble.parts[0].draws:
        raise HatchrunError("For a regression, pick needs several members that can disagree.")
    everything = examine(ensemble, given)
    # Test images have labels already, and training on them would spoil the test.
    if not (is_new := seen.uses(everything.traits) == NEW).any():
        raise HatchrunError(
            f"All of these {counted(len(is_new))} are among those that the ensemble was trained, "
            "calibrated or tested on. Give it images that have no label yet."
        )
    new = everything.take(is_new)
    new = new.take(np.argsort(target.margins(new.outputs), kind="stable"))
    copies = new.copies()
    is_first, is_first_shot = _firsts(copies), _firsts(new.clusters(copies))
    # A further shot of one object teaches less, so it waits until nothing else is left.
    rows = np.r_[np.flatnonzero(is_first_shot), np.flatnonzero(is_first & ~is_first_shot)][:count]
    log.info(
        f"Picked {len(rows):,} of {counted(len(is_new))}. Skipped {np.sum(~is_new):,} that the "
        f"ensemble knows, and {np.sum(~is_first):,} that are copies of others."
    )
    chosen = new.take(rows)
    values = target.suggestions(chosen.outputs, ensemble.names)
    return list(map(Pick, chosen.rows.tolist(), chosen.paths, values, strict=True))


def _firsts(ids: np.ndarray) -> np.ndarray:
    """Whether each is the first with its id."""
    return np.isin(np.arange(len(ids)), np.unique(ids, return_index=True)[1])
