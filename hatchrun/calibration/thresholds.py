"""Thresholds with a statistical guarantee, from scores on held-out inputs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from hatchrun.utils.errors import HatchrunError

UNFAMILIAR_FRACTION = 0.05  # of in-distribution inputs, which are flagged although they are fine
FAILURE_CHANCE = 0.1  # that the accepted inputs' error rate is above the promised one
HOLD_OUT_MORE = "Hold out more (validation=N, or in Python validation_data)"
_TOLERATED_MISTAKES = (1, 4, 16)  # by the first test of each sequence in `most_accepted`
_ROUNDING = 1e-9  # 0.9 / (1 - 0.9) is a little above 9 in floating point


def needed_for_coverage(coverage: float) -> int:
    """The fewest scores whose conformal quantile has this coverage."""
    if not 0 < coverage < 1:
        raise HatchrunError(f"coverage must be between 0 and 1, such as 0.9, not {coverage}.")
    return max(1, math.ceil(coverage / (1 - coverage) - _ROUNDING))


def check_coverage(coverage: float, count: int, unit: str) -> None:
    if count < (needed := needed_for_coverage(coverage)):
        raise HatchrunError(
            f"Too few held-out {unit} for coverage {coverage:g}: that needs at least {needed} in "
            f"the half that is kept for it, and there are {count}. {HOLD_OUT_MORE}, or lower it."
        )


def conformal_quantile(scores: np.ndarray, coverage: float) -> np.ndarray:
    """The value, along the first axis, that a new score stays at or below this often.

    With too few scores for that, it is the largest.
    """
    rank = math.ceil((len(scores) + 1) * coverage - _ROUNDING)
    return np.sort(scores, axis=0)[min(max(rank, 1), len(scores)) - 1]


def distance_limit(halves: Iterable[np.ndarray | None]) -> float | None:
    """The distance above which `UNFAMILIAR_FRACTION` of inputs like these lie."""
    distances = [half for half in halves if half is not None and len(half)]
    if not distances:
        return None
    return float(conformal_quantile(np.concatenate(distances), 1 - UNFAMILIAR_FRACTION))


def is_beyond(distances: Any, limit: float | None) -> Any:
    """Whether each input is unfamiliar, for an array or a tensor. NaN is beyond any limit."""
    return None if distances is None or limit is None else ~(distances <= limit)


def needed_to_accept(max_error: float) -> int:
    """The fewest accepted inputs, all of them right, that can promise this error rate."""
    if not 0 < max_error < 1:
        raise HatchrunError(f"max_error must be between 0 and 1, such as 0.05, not {max_error}.")
    return math.ceil(math.log(FAILURE_CHANCE) / math.log1p(-max_error) - _ROUNDING)


def most_accepted(confidences: np.ndarray, wrong: np.ndarray, max_error: float) -> int:
    """How many held-out inputs, most confident first, can be accepted within `max_error`.

    This is Learn then Test (Angelopoulos et al. 2021). "The first k have an error rate above
    `max_error`" gets an exact binomial test for growing k, until one test fails. A few early
    mistakes would end one such sequence, so up to three start at different k and divide
    `FAILURE_CHANCE` between them. A sequence that reaches the start of the next passes its chance
    on to that one (the fallback procedure of Wiens 2003).
    """
    from scipy.special import bdtr  # the binomial distribution function; slow to import

    sizes = np.arange(1, len(wrong) + 1)
    # The starts may depend on the confidences, but never on the labels. A start is wasted where
    # the error rate is already too high, which is likely among the least confident inputs.
    expected_to_pass = np.count_nonzero(np.cumsum(1 - confidences) <= max_error * sizes)
    candidates = sizes[: max(expected_to_pass, 2 * len(sizes) // 3)]
    starts = [needed_to_accept(max_error)]
    for count in range(1, len(_TOLERATED_MISTAKES) + 1):
        can_pass = [
            candidates[bdtr(mistakes, candidates, max_error) <= FAILURE_CHANCE / count]
            for mistakes in _TOLERATED_MISTAKES[:count]
        ]
        if len(can_pass[-1]):
            starts = [int(each[0]) for each in can_pass]

    p_values = bdtr(np.cumsum(wrong), sizes, max_error)
    step, level, accepted = FAILURE_CHANCE / len(starts), 0.0, 0
    for size in sizes[np.diff(confidences, append=-1) < 0]:  # a threshold cannot split a tie
        while starts and starts[0] <= size:
            level, starts = level + step, starts[1:]
        if level and p_values[size - 1] <= level:
            accepted = int(size)
        else:
            level = 0.0
    return accepted
