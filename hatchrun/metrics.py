"""Scores of probabilistic predictions.

Arguments may be NumPy arrays, lists or torch tensors of any precision, on any device. `probs` is
[N, K] with rows that sum to 1, and `labels` is [N] of class indices. All sums are in float64.
"""

from typing import Any, NamedTuple

import numpy as np

from hatchrun.utils.errors import HatchrunError

METRICS = ["acc", "nll", "brier", "ece"]  # the keys of a `summary`

# Wide enough for a softmax rounded to bfloat16, and far too narrow for logits.
_SUM_TOLERANCE = 0.02


def accuracy(probs: Any, labels: Any) -> float:
    """The share of images whose most probable class is the label. 0 to 1, higher is better."""
    p, y = _predictions(probs, labels)
    return float(np.mean(p.argmax(1) == y))


def nll(probs: Any, labels: Any) -> float:
    """Negative log likelihood, -mean(ln p[label]), in nats. From 0, lower is better.

    Equation 4 of Xia et al. 2021, as a mean over images. A probability that has underflowed to 0
    counts as the smallest normal float32 (87.3 nats); `summary` is exact even there.
    """
    p, y = _predictions(probs, labels)
    likelihood = p[np.arange(len(y)), y]
    return float(-np.log(np.where(likelihood > 0, likelihood, np.finfo(np.float32).tiny)).mean())


def brier(probs: Any, labels: Any) -> float:
    """Brier score, mean(sum_k (p[k] - [k = label])²). 0 to 2, lower is better (Brier 1950)."""
    p, y = _predictions(probs, labels)
    error = p.copy()
    error[np.arange(len(y)), y] -= 1
    return float(np.einsum("nk,nk->", error, error) / len(y))


def ece(probs: Any, labels: Any, bins: int = 15) -> float:
    """Expected calibration error, sum_b n_b / N * |accuracy_b - confidence_b|.

    The bins split the top class's probability into equal intervals (lo, hi]. 0 to 1, lower is
    better. Equation 6 of Xia et al. 2021.
    """
    totals = reliability(probs, labels, bins)
    return float(np.abs(totals.right - totals.confidence).sum() / totals.images.sum())


class Reliability(NamedTuple):
    """Totals for each confidence bin. Divide by `images` for a bin's means."""

    images: np.ndarray
    confidence: np.ndarray
    right: np.ndarray


def reliability(probs: Any, labels: Any, bins: int = 15) -> Reliability:
    """The bins behind `ece` and a reliability diagram."""
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise HatchrunError(f"bins must be a whole number of at least 1, not {bins!r}.")
    p, y = _predictions(probs, labels)
    confidence = p.max(1)
    index = np.searchsorted(np.arange(1, bins) / bins, confidence, side="left")
    return Reliability(
        images=np.bincount(index, minlength=bins),
        confidence=np.bincount(index, confidence, bins),
        right=np.bincount(index, p.argmax(1) == y, bins),
    )


def summary(log_probs: Any, labels: Any, bins: int = 15) -> dict[str, float]:
    """`acc`, `nll`, `brier` and `ece` from log-probabilities, so that NLL cannot underflow."""
    log_p = _numbers(log_probs, "log_probs")
    with np.errstate(over="ignore"):  # logits overflow here, and are refused as probabilities
        p, y = _predictions(np.exp(log_p), labels, "exp(log_probs)")
    return {
        "acc": accuracy(p, y),
        "nll": float(-log_p[np.arange(len(y)), y].mean()),
        "brier": brier(p, y),
        "ece": ece(p, y, bins),
    }


def entropy(probs: Any) -> np.ndarray:
    """Each distribution's entropy, -sum_k p[k] ln p[k], in nats. 0 to ln K (Shannon 1948)."""
    return _entropy(_distributions(probs, "probs"))


def jsd(p: Any, q: Any) -> float:
    """Jensen-Shannon divergence, H((p + q) / 2) - (H(p) + H(q)) / 2, in nats. 0 to ln 2.

    `p` and `q` are both [K], or both [N, K] for the mean over images. Equations 7 and 8 of Xia et
    al. 2021.
    """
    first, second = _distributions(p, "p"), _distributions(q, "q")
    if first.shape != second.shape:
        raise HatchrunError(f"p and q must have one shape, not {first.shape} and {second.shape}.")
    return float(jsd_matrix(np.stack([first, second]))[0, 1])


def jsd_matrix(member_probs: Any) -> np.ndarray:
    """[M, M]: `jsd` between every two members of `member_probs`, which is [M, N, K]."""
    members = _distributions(member_probs, "member_probs")
    own = [_entropy(member).mean() for member in members]
    upper = np.zeros((len(members), len(members)))
    for i, j in zip(*np.triu_indices(len(members), 1), strict=True):
        mixed = _entropy((members[i] + members[j]) / 2).mean()
        upper[i, j] = max(mixed - (own[i] + own[j]) / 2, 0)  # rounding can leave -1e-17
    return upper + upper.T


def risk_coverage(probs: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Coverage i / N, and the error rate on the i most confident images, for i from 1 to N.

    Images of equal confidence share their errors, so their order does not matter.
    """
    p, y = _predictions(probs, labels)
    _, level, sizes = np.unique(-p.max(1), return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(level, p.argmax(1) != y) / sizes, sizes)
    answered = np.arange(1, len(y) + 1)
    return answered / len(y), errors.cumsum() / answered


def aurc(probs: Any, labels: Any) -> float:
    """Area under `risk_coverage`: its mean risk. 0 to 1, lower is better (Geifman et al. 2019)."""
    return float(risk_coverage(probs, labels)[1].mean())


def auroc(familiar: Any, foreign: Any) -> float:
    """The chance that a foreign image scores above a familiar one; a tie counts half.

    0 to 1, higher is better, and 0.5 is guessing (Hendrycks and Gimpel 2017).
    """
    false, true = _alarms(familiar, foreign)
    return float(np.trapezoid(true / true[-1], false / false[-1]))


def aupr(familiar: Any, foreign: Any) -> float:
    """Average precision, sum(precision * gain in recall), with foreign images as the positives.

    0 to 1, higher is better; guessing gives the foreign images' share (Hendrycks and Gimpel 2017).
    """
    false, true = _alarms(familiar, foreign)
    return float(np.diff(true) @ (true[1:] / (true + false)[1:]) / true[-1])


def fpr95(familiar: Any, foreign: Any) -> float:
    """The share of familiar images flagged by the highest threshold that flags 95 % of foreign.

    0 to 1, lower is better (Liang et al. 2018, with foreign images as the positives).
    """
    false, true = _alarms(familiar, foreign)
    return float(false[np.argmax(100 * true >= 95 * true[-1])] / false[-1])


def _alarms(familiar: Any, foreign: Any) -> tuple[np.ndarray, np.ndarray]:
    """Counts of false and true alarms as a threshold falls past each distinct score."""
    groups = [_numbers(familiar, "familiar"), _numbers(foreign, "foreign")]
    if any(group.ndim != 1 or not group.size or np.isnan(group).any() for group in groups):
        raise HatchrunError("familiar and foreign must each hold one score per image, and no NaN.")
    thresholds = np.unique(np.concatenate(groups))[::-1]
    false, true = (np.r_[0, len(g) - np.searchsorted(np.sort(g), thresholds)] for g in groups)
    return false, true


def _entropy(p: np.ndarray) -> np.ndarray:
    return -np.einsum("...k,...k->...", p, np.log(np.maximum(p, np.finfo(np.float64).tiny)))


def _numbers(values: Any, name: str) -> np.ndarray:
    try:
        if hasattr(values, "detach"):  # a tensor; NumPy has no bfloat16, so torch converts it
            return np.asarray(values.detach().cpu().double().numpy())
        if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
            return np.stack([_numbers(value, name) for value in values])
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise HatchrunError(f"{name} must be a rectangular array of numbers: {error}") from error


def _distributions(values: Any, name: str) -> np.ndarray:
    p = _numbers(values, name)
    if not p.ndim or not p.size:
        raise HatchrunError(f"{name} has shape {p.shape}, and so holds no distribution.")
    if np.isnan(lowest := p.min()):
        raise HatchrunError(f"{name} holds NaN. Did training diverge?")
    if lowest < 0 or np.abs(np.einsum("...k->...", p) - 1).max() > _SUM_TOLERANCE:
        raise HatchrunError(
            f"{name} must be probabilities: none below 0, and summing to 1 over the last axis. "
            "If they are logits, apply softmax first."
        )
    return p


def _predictions(probs: Any, labels: Any, name: str = "probs") -> tuple[np.ndarray, np.ndarray]:
    p, y = _numbers(probs, name), _numbers(labels, "labels")
    if p.ndim != 2 or y.shape != p.shape[:1]:
        raise HatchrunError(f"{name} must be [N, K] and labels [N], not {p.shape} and {y.shape}.")
    p = _distributions(p, name)
    if (bad := (y < 0) | (y >= p.shape[1]) | (y != np.floor(y))).any():
        raise HatchrunError(
            f"labels must be class indices from 0 to {p.shape[1] - 1}, but one is {y[bad][0]:g}."
        )
    return p, y.astype(np.intp)
