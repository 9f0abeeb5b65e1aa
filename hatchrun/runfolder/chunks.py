"""Working through [N, K] arrays some rows at a time, so that memory does not grow with N."""

import math
from collections.abc import Iterator

import numpy as np

from hatchrun import metrics

_VALUES_AT_ONCE = 2**20


def chunks(array: np.ndarray, copies: int = 1) -> Iterator[slice]:
    """Slices that cover the rows, for `copies` arrays of this shape at once."""
    step = max(1, _VALUES_AT_ONCE // (math.prod(array.shape[1:]) * copies))
    return (slice(start, start + step) for start in range(0, len(array), step))


def probabilities(log_probs: np.ndarray) -> np.ndarray:
    return np.exp(log_probs, dtype=np.float64)


def entropies(log_probs: np.ndarray) -> np.ndarray:
    return np.concatenate([metrics.entropy(probabilities(log_probs[i])) for i in chunks(log_probs)])
