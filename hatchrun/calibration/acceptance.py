"""How many held-out inputs, most confident first, can be accepted at a promised error rate."""

import math

import numpy as np

from hatchrun.calibration.thresholds import ROUNDING, weightings
from hatchrun.clusters import effective_count, numbered
from hatchrun.utils.errors import HatchrunError

FAILURE_CHANCE = 0.1  # that the accepted inputs' error rate is above the promised one
_TOLERATED_MISTAKES = (1, 4, 16)  # by the first test of each sequence in `safe_counts`
# In `worst_class_rates`, what the probabilities predict weighs as much as this many labels.
_WEIGHT_OF_PREDICTION = 10
# A class with fewer samples counts as this many there, or else one doubt would be most of it.
_SMALLEST_CLASS = 3
AFTER_MANY_MISTAKES = (
    "Give hatchrun calibrate a few hundred newly labelled, random images. If that is not enough, "
    "correct any wrong labels in suspects.csv, add those that hatchrun pick asks for, and train "
    "again."
)


def needed_to_accept(max_error: float) -> int:
    """The fewest independent accepted inputs, all right, that can promise this error rate."""
    if not 0 < max_error < 1:
        raise HatchrunError(f"max_error must be between 0 and 1, such as 0.05, not {max_error}.")
    return math.ceil(math.log(FAILURE_CHANCE) / math.log1p(-max_error) - ROUNDING)


def class_limit(max_error: float) -> float:
    """The largest fraction of any one class that may be accepted under a wrong label."""
    return max_error + 0.1


def worst_class_rates(
    probs: np.ndarray, labels: np.ndarray, clusters: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """The largest wrongly accepted fraction of a class, as the samples are accepted in `order`.

    A rare class has too few samples to count on alone: one wrong label would be a large fraction
    of it. So the count is averaged with the fraction that the calibrated probabilities predict, to
    which every sample contributes.
    """
    predicted, worst = probs.argmax(1)[order], np.zeros(len(order))
    for k in range(probs.shape[1]):
        size, elsewhere = np.count_nonzero(labels == k), predicted != k
        like = clusters[labels == k] if size else clusters
        cluster_size = len(like) / effective_count(like, len(like))
        whole = max(probs[:, k].sum(), _SMALLEST_CLASS * cluster_size)
        expected = np.cumsum(probs[order, k] * elsewhere) / whole
        seen = np.cumsum((labels[order] == k) & elsewhere)
        weight = _WEIGHT_OF_PREDICTION * cluster_size
        worst = np.maximum(worst, (seen + weight * expected) / (size + weight))
    return worst


def safe_counts(
    confidences: np.ndarray, wrong: np.ndarray, max_error: float, clusters: np.ndarray | None = None
) -> np.ndarray:
    """The numbers of inputs, most confident first, that can be accepted within `max_error`.

    This is Learn then Test (Angelopoulos et al. 2021). "The first k have an error rate above
    `max_error`" is tested for growing k, until one test fails. A few early mistakes would end one
    such sequence, so up to three start at different k and divide `FAILURE_CHANCE` between them. A
    sequence that reaches the start of the next passes its chance on to that one (the fallback
    procedure of Wiens 2003).
    """
    sizes, index = np.arange(1, len(wrong) + 1), numbered(clusters, len(wrong))
    tests = [_tests(wrong, each, index, max_error) for each in weightings(index)]
    p_values, worth = np.max([p for p, _ in tests], 0), np.min([n for _, n in tests], 0)
    starts = _starts(confidences, worth, max_error)
    step, level, safe = FAILURE_CHANCE / max(len(starts), 1), 0.0, []
    for size in sizes[np.diff(confidences, append=-1) < 0]:  # a threshold cannot split a tie
        while starts and starts[0] <= size:
            level, starts = level + step, starts[1:]
        if level and p_values[size - 1] <= level:
            safe.append(size)
        else:
            level = 0.0
    return np.array(safe, int)


def _starts(confidences: np.ndarray, worth: np.ndarray, max_error: float) -> list[int]:
    """Where the sequences start. `worth` is the effective count of the first 1, 2, ... inputs."""
    from scipy.special import betainc  # slow to import

    sizes = np.arange(1, len(worth) + 1)
    # A large cluster lowers the effective count, which must not end a sequence by itself.
    worth = np.minimum.accumulate(worth[::-1])[::-1] + ROUNDING
    starts = sizes[worth >= needed_to_accept(max_error)][:1].tolist()
    # The starts may depend on the confidences, but never on the labels. A start is wasted where
    # the error rate is already too high, which is likely among the least confident inputs.
    expected_to_pass = int(np.count_nonzero(np.cumsum(1 - confidences) <= max_error * sizes))
    early = sizes <= max(expected_to_pass, 2 * len(sizes) // 3)
    for count in range(1, len(_TOLERATED_MISTAKES) + 1):
        can_pass = [  # the binomial distribution function, for counts that need not be whole
            sizes[early & (betainc(worth - k, k + 1, 1 - max_error) <= FAILURE_CHANCE / count)]
            for k in _TOLERATED_MISTAKES[:count]
        ]
        if len(can_pass[-1]):
            starts = [int(each[0]) for each in can_pass]
    return starts


def _tests(
    wrong: np.ndarray, weights: np.ndarray, clusters: np.ndarray, max_error: float
) -> tuple[np.ndarray, np.ndarray]:
    """For the first 1, 2, ... inputs: the p-value of too many errors, and the effective count.

    Each cluster has a surplus of mistakes over those allowed, or a reserve. One more cluster is
    imagined, all wrong. The p-value is the chance that the surpluses outweigh the reserves when
    each cluster gets a random exponential weight, with both sums taken as gamma variables. For
    single samples, and for equal clusters of copies, this is exactly the binomial test.
    """
    from scipy.special import betainc

    order = np.argsort(clusters, kind="stable")
    first = np.searchsorted(clusters[order], clusters[order])

    def sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Running sums over the clusters: of their totals that are positive, and of the squares."""
        running = np.r_[0, np.cumsum(values[order])]
        before, after = (running[:-1] - running[first]).clip(0), (running[1:] - running[first])
        steps = np.empty((2, len(order)))
        steps[:, order] = after.clip(0) - before, after.clip(0) ** 2 - before**2
        return steps[0].cumsum(), steps[1].cumsum()

    total, squares = sums(weights)
    imagined = (1 - max_error) * squares / total  # it has the mean size of an input's cluster
    surplus, surplus_squares = sums(weights * (wrong - max_error))
    surplus, surplus_squares = surplus + imagined, surplus_squares + imagined**2
    reserve, reserve_squares = (x.clip(ROUNDING**2) for x in sums(weights * (max_error - wrong)))
    surplus_scale, reserve_scale = surplus_squares / surplus, reserve_squares / reserve
    p_values = betainc(
        reserve / reserve_scale,
        surplus / surplus_scale,
        surplus_scale / (surplus_scale + reserve_scale),
    )
    return np.where(reserve > surplus, p_values, 1.0), total**2 / squares
