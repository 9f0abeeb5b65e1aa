"""Paired 95% intervals for the difference between two setups, over test images and seeds."""

import math
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hatchrun.clusters import interval_factor, unseen_fraction
from hatchrun.metrics import has_too_few_clusters
from hatchrun.report.setups import Setup, ranked
from hatchrun.runfolder import PROBABILITIES_FILE, FinishedRun

SCORES = ("nll", "acc")


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def is_tie(self) -> bool:
        return self.low <= 0 <= self.high


class _TestScores(NamedTuple):
    scores: np.ndarray  # [scores, seeds, images]
    clusters: np.ndarray | None  # [images]


@dataclass(frozen=True)
class Difference:
    """A setup's test scores minus those of `against`."""

    setup: Setup
    against: Setup
    nll: Interval
    acc: Interval

    @property
    def has_seeds(self) -> bool:
        """Whether both setups have several seeds, so that the intervals cover their variation."""
        return min(len(self.setup.runs), len(self.against.runs)) > 1

    @property
    def verdict(self) -> str:
        return "tie" if self.nll.is_tie else "worse" if self.nll.mean > 0 else "better"


def against_best(setups: list[Setup]) -> list[Difference]:
    """Compare each setup of one task with the one of lowest held-out NLL, the closest first."""
    best, *others = ranked(setups)
    theirs, found = _image_scores(best) if others else None, []
    for setup in others if theirs is not None else []:
        if (ours := _image_scores(setup)) is not None and theirs is not None:
            paired = [run.seed for run in setup.runs] == [run.seed for run in best.runs]
            # A run from an earlier release has no clusters, but the other's are of the same images.
            clusters = ours.clusters if theirs.clusters is None else theirs.clusters
            pairs = zip(ours.scores, theirs.scores, strict=True)
            found.append(Difference(setup, best, *(interval(*x, paired, clusters) for x in pairs)))
    return found


def among_best(setup: Setup, differences: Iterable[Difference]) -> bool:
    """Whether it is the best of several setups on held-out data, or no worse on the test set."""
    return any(
        setup is each.against or (setup is each.setup and each.verdict != "worse")
        for each in differences
        if math.isfinite(each.against.held_out_nll)
    )


def interval(
    ours: np.ndarray, theirs: np.ndarray, paired: bool, clusters: np.ndarray | None = None
) -> Interval:
    """The 95% interval of the difference between the means of two [seeds, images] arrays.

    The variances from sampling images and from sampling seeds are added, which counts their
    interaction twice and so errs on the wide side. The degrees of freedom are Welch's. With too
    few clusters among the images, the interval is infinite.
    """
    from scipy.special import stdtrit  # the quantiles of t; slow to import

    by_seed = [ours.mean(1) - theirs.mean(1)] if paired else [ours.mean(1), theirs.mean(1)]
    by_image = ours.mean(0) - theirs.mean(0)
    samples = [each for each in (by_image, *by_seed) if len(each) > 1]
    variances, mean = [each.var(ddof=1) / len(each) for each in samples], float(by_image.mean())
    if has_too_few_clusters(clusters) or math.isnan(mean):
        return Interval(mean, -math.inf, math.inf)
    if len(by_image) > 1:
        variances[0] *= interval_factor(by_image, clusters) ** 2
    # In a kind of cluster that the test set lacks, they may differ by a mistake, or by one nat.
    unseen = unseen_fraction(clusters, len(by_image))
    if not sum(variances):
        half = unseen if samples else math.inf
        return Interval(mean, mean - half, mean + half)
    fractions = np.array(variances) / sum(variances)
    freedom = 1 / (fractions**2 / [len(each) - 1 for each in samples]).sum()
    half = max(float(stdtrit(freedom, 0.975) * math.sqrt(sum(variances))), unseen)
    return Interval(mean, mean - half, mean + half)


def _image_scores(setup: Setup) -> _TestScores | None:
    """None if a run's predictions are gone."""
    try:
        scores, clusters = zip(*map(_of_run, setup.runs), strict=True)
        known = (each for each in clusters if each is not None)
        return _TestScores(np.stack(scores, 1), next(known, None))
    except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
        return None


def _of_run(run: FinishedRun) -> tuple[np.ndarray, np.ndarray | None]:
    with (run.folder / PROBABILITIES_FILE).open("rb") as file, np.load(file) as arrays:
        if "nll" in arrays:  # a regression has no accuracy
            scores = arrays["nll"], arrays.get("right", np.nan * arrays["nll"])
            return np.stack(scores), arrays["clusters"]
        probs, labels, clusters = arrays["probs"], arrays["labels"], arrays.get("clusters")
    log_probs = np.log(probs.clip(min=np.finfo(float).tiny, out=probs), out=probs)
    if run.shows_calibrated:
        log_probs /= run.scores["temperature"]
        log_probs += np.array(run.bias or 0.0)
        log_probs -= np.logaddexp.reduce(log_probs, 1, keepdims=True)
    nll = -log_probs[np.arange(len(labels)), labels]
    return np.stack([nll, log_probs.argmax(1) == labels]), clusters
