"""Setting an ensemble's temperature and thresholds afresh, from newly labelled inputs."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from hatchrun.after_training import destination
from hatchrun.after_training.examine import NewInputs, examine, record_of
from hatchrun.after_training.label_sources import read_truth
from hatchrun.calibration.acceptance import AFTER_MANY_MISTAKES, needed_to_accept
from hatchrun.calibration.outputs import Outputs
from hatchrun.clusters import cluster_count
from hatchrun.data.splitting.draws import draw_clusters
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import SEEN
from hatchrun.runfolder.findings import MAX_ERRORS
from hatchrun.targets import Target
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate, counted

FEWEST = 20  # clusters. Fewer would replace a calibration with noise.


def calibrate(
    ensemble: Predictor,
    given: NewInputs,
    labels: Any = None,
    label_column: str | None = None,
    output_dir: Any = None,
) -> tuple[Predictor, list[str]]:
    """An ensemble of the same members, and sentences on what has changed."""
    seen, folder = record_of(ensemble), destination.new_folder(output_dir)
    if (truth := read_truth(ensemble, given, labels, label_column)) is None:
        raise HatchrunError(
            "Calibrating needs labels. Put the images in a folder for each class, or give --labels "
            "(in Python, labels)."
        )
    everything = examine(ensemble, given)
    truth.check_count(everything, given)
    is_seen, is_labelled = seen.uses(everything.traits) == SEEN, truth.of(everything).known
    new = everything.take(is_labelled & ~is_seen)
    truth, count = truth.of(new), len(new.rows)
    clusters = new.clusters(new.copies(), truth.groups) if count else np.zeros(0, int)
    reasons = {
        "that it was trained or calibrated on": is_seen,
        "without a usable label": ~is_labelled & ~is_seen,
    }
    left_out = [f"Left out {counted(int(x.sum()))} {why}." for why, x in reasons.items() if x.any()]
    if (groups := cluster_count(clusters, count)) < FEWEST:
        raise HatchrunError(
            f"Calibrating needs at least {FEWEST} new, labelled images, with copies and groups "
            f"counted once, and there are {groups}. {' '.join(left_out)}".strip()
        )
    outputs = new.outputs._replace(targets=truth.values, clusters=clusters)
    left_out += _missing_classes(ensemble, truth.values)
    nothing = np.zeros(count, bool)
    half = draw_clusters(nothing.astype(int), clusters, count // 2, 0, "halves", nothing)
    target = ensemble.target.calibrated(outputs.take(~half), outputs.take(half))
    calibrated = Predictor(
        ensemble.parts, target, seen.after_calibrating(new.traits, new.sample(outputs))
    )
    if folder:
        with destination.filling(folder) as draft:
            calibrated.save(draft)
    in_groups = f" in {groups:,} groups" * (groups < count)
    sentences = [f"Calibrated on {counted(count)}{in_groups}.", *left_out, *truth.notes]
    return calibrated, sentences + _changes(ensemble.target, target, outputs)


def _missing_classes(ensemble: Predictor, labels: np.ndarray) -> list[str]:
    """Calibration takes the classes' shares from the labels, so most classes must be there."""
    held_out = ensemble.seen and ensemble.seen.held_out
    if not (ensemble.target.classifies and held_out and held_out.true.size):
        return []
    shares = held_out.true.mean(0)
    missing = np.setdiff1d(np.flatnonzero(shares), labels)
    names = abbreviate([ensemble.names[k] for k in missing.tolist()])
    # By chance, so many images would miss only classes that are rare.
    if shares[missing].sum() > 0.5 and (1 - shares[missing].max()) ** len(labels) < 0.001:
        raise HatchrunError(
            f"None of these images is of {names}, which were most of the held-out ones. Calibrate "
            "on a random sample of all the images that the ensemble meets."
        )
    return [f"None is of {names}, so the ensemble may now predict those less often."] * bool(names)


def _changes(old: Target, new: Target, outputs: Outputs) -> list[str]:
    before, after = (x.image_scores(outputs, calibrated=True).nll.mean() for x in (old, new))
    found = [
        f"Their NLL goes from {before:.3f} to {after:.3f}. They set the calibration, so test it on "
        "other images, with evaluate."
    ]
    if not new.has_probabilities:
        return found
    for rate in MAX_ERRORS:
        with suppress(HatchrunError):  # there are too few for this rate
            if math.isfinite(new.check(None, rate) or 0):
                accepted = np.mean(new.predicted(outputs, max_error=rate).decision == "accept")
                found.append(f"--max-error {rate:g} accepts {accepted:.1%} of them.")
    if not found[1:]:
        needed = f"A rate of 0.05 needs at least {needed_to_accept(0.05)} that are all right."
        found.append(f"No error rate can be promised. {needed} {AFTER_MANY_MISTAKES}")
    return found
