"""Two ensembles side by side, on the same new inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from hatchrun.after_training.examine import Examined, NewInputs, examine, record_of
from hatchrun.after_training.truth import Truth
from hatchrun.calibration.outputs import Outputs
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import SEEN
from hatchrun.report.differences import interval
from hatchrun.utils.errors import HatchrunError


def check_comparable(ensemble: Predictor, other: Predictor) -> None:
    record_of(other, "The ensemble to compare with")
    if (ours := ensemble.target.name) != (theirs := other.target.name):
        raise HatchrunError(f"The two ensembles have different targets: {ours} and {theirs}.")
    differs = set(ensemble.names) ^ set(other.names)
    if differs and (not ensemble.target.classifies or set(ensemble.names).isdisjoint(other.names)):
        raise HatchrunError(f"Only one of the two ensembles has the label {min(differs)}.")


def compare(
    new: Examined,
    outputs: Outputs,
    other: Predictor,
    given: NewInputs,
    truth: Truth | None,
    their_truth: Truth | None,
) -> dict[str, Any]:
    """The two ensembles on the inputs that are new to both."""
    # An image that cannot be read has been reported already.
    theirs = examine(other, replace(given, on_error=given.on_error and (lambda _: None)))
    theirs = theirs.take(np.isin(theirs.rows, new.rows))
    theirs = theirs.take(record_of(other).uses(theirs.traits) != SEEN)
    shared = np.isin(new.rows, theirs.rows)
    found: dict[str, Any] = {"seen": int((~shared).sum()), "images": int(shared.sum())}
    if not shared.any():
        return found
    ours = replace(new, outputs=outputs).take(shared)
    if ours.ensemble.names:
        answers = (_answers(each) for each in (ours, theirs))
        found["agreement"] = float(np.mean([a == b for a, b in zip(*answers, strict=True)]))
    if not (truth and their_truth):
        return found
    pairs = [(ours, truth.of(ours)), (theirs, their_truth.of(theirs))]
    if not (rows := pairs[0][1].known & pairs[1][1].known).any():
        return found
    labelled = [x.outputs._replace(targets=y.values).take(rows) for x, y in pairs]
    scores = [
        x.ensemble.target.image_scores(each, calibrated=True)._asdict()
        for (x, _), each in zip(pairs, labelled, strict=True)
    ]
    for name, field in [("acc", "right"), ("mae", "absolute"), ("nll", "nll")]:
        if field in scores[0]:
            a, b = (each[field][None].astype(float) for each in scores)
            # An interval allows for unseen differences of 1, so errors are given that size.
            unit = float(max(a.mean(), b.mean()) or 1) if name == "mae" else 1.0
            scaled = interval(a / unit, b / unit, paired=True, clusters=labelled[0].clusters)
            mean, low, high = (unit * each for each in scaled)
            ends = [low, high] if np.isfinite(low) else None
            verdict = (
                "tie"
                if low <= 0 <= high
                else "better"
                if (mean > 0) == (name == "acc")
                else "worse"
            )
            found[name] = {"ours": a.mean(), "theirs": b.mean(), "difference": mean}
            found[name] |= {"interval": ends, "verdict": verdict}
    return found | {"labelled": int(rows.sum())}


def _answers(examined: Examined) -> list[frozenset[str]]:
    """Each input's predicted labels, by name."""
    target, names = examined.ensemble.target, examined.ensemble.names
    values = target.answers(target.predicted(examined.outputs).probs.numpy())
    has = np.stack([target.has(values, k) for k in range(len(names))], 1)
    return [frozenset(names[k] for k in np.flatnonzero(row)) for row in has]
