"""Conformal thresholds: values that a new input's score stays below at a promised rate."""

import math
from typing import Any

import numpy as np

from hatchrun.calibration.outputs import UNMEASURED, Outputs
from hatchrun.clusters import cluster_count, effective_count, numbered
from hatchrun.utils.errors import HatchrunError

UNFAMILIAR_FRACTION = 0.05  # of in-distribution inputs, which are flagged although they are fine
HOLD_OUT_MORE = (
    "Give more labelled data to calibrate, hold out more in training (validation=N, or in Python "
    "validation_data)"
)
ROUNDING = 1e-9  # 0.9 / (1 - 0.9) is a little above 9 in floating point
# An input's outputs change in their last digits with its batch and the device. Values that differ
# by less than this fraction may therefore be one value, and no threshold should divide them.
TIE = 1e-3
# How far a threshold moves in search of a gap, and how far into it, in multiples of a tie's width.
_FURTHEST_SEARCH, _FURTHEST_SHIFT = 5, 50


def needed_for_coverage(coverage: float) -> int:
    """The fewest independent scores whose conformal quantile has this coverage."""
    if not 0 < coverage < 1:
        raise HatchrunError(f"coverage must be between 0 and 1, such as 0.9, not {coverage}.")
    return max(1, math.ceil(coverage / (1 - coverage) - ROUNDING))


def can_cover(coverage: float, clusters: np.ndarray) -> bool:
    return effective_count(clusters, len(clusters)) >= needed_for_coverage(coverage)


def check_coverage(coverage: float, clusters: np.ndarray, unit: str) -> None:
    if not can_cover(coverage, clusters):
        unit, count = counted(clusters, unit)
        raise HatchrunError(
            f"Too few held-out {unit} for coverage {coverage:g}: that needs at least "
            f"{needed_for_coverage(coverage)} among those that are kept for it, and there are "
            f"{count}. {HOLD_OUT_MORE}, or lower it."
        )


def counted(clusters: np.ndarray, unit: str) -> tuple[str, str]:
    """For a message: what counts as evidence, which is groups or `unit`, and how many there are."""
    count = len(clusters)
    groups, worth = cluster_count(clusters, count), int(effective_count(clusters, count))
    if groups == count:
        return unit, str(count)
    text = f"{groups:,} group{'s' * (groups > 1)} of {count:,} {unit} in all"
    return "groups", text + f", whose unequal sizes make them worth {worth:,}" * (worth < groups)


def weightings(clusters: np.ndarray) -> list[np.ndarray]:
    """The samples' weights in each of the ways in which a promise is to hold.

    New inputs may come in clusters like the held-out ones, so that every sample counts the same.
    Or one may come from each cluster, so that every cluster counts the same. These differ if large
    clusters are easier or harder than small ones.
    """
    sizes = np.bincount(clusters)[clusters]
    return [np.ones(len(sizes)), *([1 / sizes] if len(np.unique(sizes)) > 1 else [])]


def conformal_quantile(
    scores: np.ndarray, coverage: float, clusters: np.ndarray | None = None
) -> np.ndarray:
    """The value, along the first axis, that a score from a new cluster stays within this often.

    The new cluster is counted as if all its scores were above the known ones, as in hierarchical
    conformal prediction. With too few clusters for the coverage, the result is the largest score.
    """
    index, order = numbered(clusters, len(scores)), np.argsort(scores, axis=0)
    ranks = []
    for weights in weightings(index):
        totals = np.bincount(index, weights)
        new_cluster = totals @ totals / totals.sum()  # the mean weight of an input's cluster
        needed = (totals.sum() + new_cluster) * coverage - ROUNDING
        ranks.append((weights[order].cumsum(0) < needed).sum(0, keepdims=True))
    rank = np.minimum(np.max(ranks, axis=0), len(scores) - 1)
    return np.take_along_axis(scores, np.take_along_axis(order, rank, 0), 0)[0]


def clear_of_ties(gaps: np.ndarray, ties: np.ndarray) -> tuple[int, float]:
    """Which of some gaps between held-out values a threshold goes into, and how far.

    `gaps` are in order of preference, and `ties` has the width of a tie at each. The first gap
    that is wider than a tie is taken, or where the values lie too densely the widest one nearby.
    """
    nearby = 1 + np.count_nonzero(np.cumsum(gaps / ties) < _FURTHEST_SEARCH)
    chosen = int(np.minimum(gaps / ties, 1)[:nearby].argmax())
    return chosen, float(min(gaps[chosen] / 2, _FURTHEST_SHIFT * ties[chosen]))


def distance_limit(held_out: Outputs | None) -> float | None:
    """The distance above which `UNFAMILIAR_FRACTION` of inputs like these lie.

    None without distances, or if a single cluster cannot show how they vary.
    """
    if held_out is None or held_out.distances is None:
        return None
    measured, level = held_out.distances != UNMEASURED, 1 - UNFAMILIAR_FRACTION
    distances = held_out.distances[measured].astype(np.float64)
    clusters = numbered(numbered(held_out.clusters, len(measured))[measured], len(distances))
    if cluster_count(clusters, len(clusters)) < 2:
        return None
    values = np.unique(distances[distances >= conformal_quantile(distances, level, clusters)])
    if not can_cover(level, clusters):
        from scipy.special import stdtrit  # the quantiles of t; slow to import

        # Even the largest distance is exceeded too often, so go on to a normal prediction bound.
        count = max(effective_count(clusters, len(clusters)), 2)
        reach = stdtrit(count - 1, level) * math.sqrt((count + 1) / (count - 1))
        values = np.maximum(values[-1:], distances.mean() + reach * distances.std())
    gaps = np.diff(values, append=np.inf)
    chosen, shift = clear_of_ties(gaps, np.asarray(TIE * np.abs(values).clip(1)))
    return float(values[chosen]) + shift


def is_beyond(distances: Any, limit: float | None) -> Any:
    """Whether each input is unfamiliar, for an array or a tensor. NaN is beyond any limit."""
    return None if distances is None or limit is None else ~(distances <= limit)
