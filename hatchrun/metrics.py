"""Scores of probabilistic predictions.

Arguments may be NumPy arrays, lists or torch tensors of any precision, on any device. `probs` is
[N, K] with rows that sum to 1, and `labels` is [N] of class indices. All sums are in float64.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hatchrun.clusters import (
    cluster_count,
    design_effect,
    effective_count,
    interval_factor,
    unseen_fraction,
)
from hatchrun.utils.errors import HatchrunError

METRICS = ["acc", "nll", "brier", "ece"]  # the keys of a `summary`
VALUE_METRICS = ["rmse", "mae", "nll"]  # and of a regression's

# How far a row's sum may be from 1. A softmax rounded to bfloat16 passes, and logits do not.
_SUM_TOLERANCE = 0.02
_WIDEST = 10.0  # the log of the largest ratio between a mean loss and its interval's ends
_LOSS_OF_A_MISTAKE = 2.0  # the highest Brier score, and a usual NLL of a wrong prediction
FEWEST_CLUSTERS = 5  # fewer cannot show how far a mean loss varies between clusters
Z_95 = 1.959964  # a normal variable is within this many deviations of its mean 95 % of the time


class Reliability(NamedTuple):
    """Totals for each confidence bin. Divide by `images` for a bin's means."""

    images: np.ndarray
    confidence: np.ndarray
    right: np.ndarray


class ImageScores(NamedTuple):
    """Five numbers for each image, from which every score follows without the [N, K] array."""

    predicted: np.ndarray
    right: np.ndarray
    confidence: np.ndarray
    nll: np.ndarray
    brier: np.ndarray

    def summary(self, bins: int) -> dict[str, float]:
        totals = self.reliability(bins)
        gap = np.abs(totals.right - totals.confidence).sum() / len(self.right)
        values = self.right.mean(), self.nll.mean(), self.brier.mean(), gap
        return dict(zip(METRICS, map(float, values), strict=True))

    def intervals(
        self, bins: int, clusters: np.ndarray | None = None
    ) -> dict[str, tuple[float, float]]:
        """95 % intervals of `summary`'s scores. With too few clusters, only accuracy has one."""
        found = {"acc": proportion_interval(self.right, clusters)}
        count, ece = len(self.right), self.summary(bins)["ece"]
        if has_too_few_clusters(clusters):
            return found
        # ECE's error is at most the sum of its bins' sampling errors, which are roughly normal.
        gaps = self.right - self.confidence
        squared_gaps = np.bincount(self._bin(bins), gaps**2)
        errors = np.random.default_rng(0).normal(size=(1000, len(squared_gaps)))
        margin = float(np.quantile(np.abs(errors) @ np.sqrt(squared_gaps), 0.95)) / count
        margin *= interval_factor(gaps, clusters)
        brier_low, brier_high = _interval_of_mean(self.brier, clusters)
        return found | {
            "nll": _interval_of_mean(self.nll, clusters),
            "brier": (brier_low, min(brier_high, 2.0)),
            "ece": (max(ece - margin, 0.0), min(ece + margin, 1.0)),
        }

    def reliability(self, bins: int) -> Reliability:
        index = self._bin(bins)
        return Reliability(
            *(np.bincount(index, x, bins) for x in (None, self.confidence, self.right))
        )

    def risk_coverage(self) -> tuple[np.ndarray, np.ndarray]:
        _, level, sizes = np.unique(-self.confidence, return_inverse=True, return_counts=True)
        errors = np.repeat(np.bincount(level, ~self.right) / sizes, sizes)
        answered = np.arange(1, len(errors) + 1)
        return answered / len(errors), errors.cumsum() / answered

    def _bin(self, bins: int) -> np.ndarray:
        if not isinstance(bins, int | np.integer) or bins < 1:
            raise HatchrunError(f"bins must be a whole number of at least 1, not {bins!r}.")
        return np.searchsorted(np.arange(1, bins) / bins, self.confidence, side="left")


class ValueScores(NamedTuple):
    """A regression's scores for each sample. All but the first are means over its outputs."""

    predicted: np.ndarray
    squared: np.ndarray
    absolute: np.ndarray
    nll: np.ndarray  # under a normal distribution

    @classmethod
    def of(cls, predicted: np.ndarray, errors: np.ndarray, variance: np.ndarray) -> ValueScores:
        nll = (errors**2 / variance + np.log(2 * math.pi * variance)) / 2
        means = (x.reshape(len(x), -1).mean(1) for x in (errors**2, np.abs(errors), nll))
        return cls(predicted, *means)

    def summary(self, bins: int) -> dict[str, float]:
        values = self.squared.mean() ** 0.5, self.absolute.mean(), self.nll.mean()
        return dict(zip(VALUE_METRICS, map(float, values), strict=True))

    def intervals(
        self, bins: int, clusters: np.ndarray | None = None
    ) -> dict[str, tuple[float, float]]:
        """95 % intervals of the two errors, unless there are too few clusters."""
        if has_too_few_clusters(clusters):
            return {}
        # A hard kind of cluster that the samples lack is taken to be like the worst of them.
        low, high = _interval_of_mean(self.squared, clusters, self.squared.max())
        mae = _interval_of_mean(self.absolute, clusters, self.absolute.max())
        return {"rmse": (low**0.5, high**0.5), "mae": mae}


def image_scores(log_probs: Any, labels: Any) -> ImageScores:
    """Each image's scores from log-probabilities, so that NLL cannot underflow."""
    log_p = _numbers(log_probs, "log_probs")
    with np.errstate(over="ignore"):  # logits overflow here, and are refused as probabilities
        p, y = _predictions(np.exp(log_p), labels, "exp(log_probs)")
    return _score(p, y)._replace(nll=-log_p[np.arange(len(y)), y])


def accuracy(probs: Any, labels: Any) -> float:
    """The fraction of images whose most probable class is the label. 0 to 1, higher is better."""
    return float(_score(*_predictions(probs, labels)).right.mean())


def nll(probs: Any, labels: Any) -> float:
    """Negative log likelihood, -mean(ln p[label]), in nats. From 0, lower is better.

    Equation 4 of Xia et al. 2021, as a mean over images. A probability that has underflowed to 0
    counts as the smallest normal float32 (87.3 nats); `summary` is exact even there.
    """
    return float(_score(*_predictions(probs, labels)).nll.mean())


def brier(probs: Any, labels: Any) -> float:
    """Brier score, mean(sum_k (p[k] - [k = label])²). 0 to 2, lower is better (Brier 1950)."""
    return float(_score(*_predictions(probs, labels)).brier.mean())


def ece(probs: Any, labels: Any, bins: int = 15) -> float:
    """Expected calibration error, sum_b n_b / N * |accuracy_b - confidence_b|.

    The bins split the top class's probability into equal intervals (lo, hi]. 0 to 1, lower is
    better. Equation 6 of Xia et al. 2021.
    """
    return _score(*_predictions(probs, labels)).summary(bins)["ece"]


def reliability(probs: Any, labels: Any, bins: int = 15) -> Reliability:
    """The bins behind `ece` and a reliability diagram."""
    return _score(*_predictions(probs, labels)).reliability(bins)


def summary(log_probs: Any, labels: Any, bins: int = 15) -> dict[str, float]:
    """`acc`, `nll`, `brier` and `ece` from log-probabilities, so that NLL cannot underflow."""
    return image_scores(log_probs, labels).summary(bins)


def has_too_few_clusters(clusters: np.ndarray | None) -> bool:
    """Whether the samples are clustered, and in too few clusters for an interval on a loss."""
    if clusters is None:
        return False
    return cluster_count(clusters, len(clusters)) < min(FEWEST_CLUSTERS, len(clusters))


def proportion_interval(hits: np.ndarray, clusters: np.ndarray | None) -> tuple[float, float]:
    """Wilson's interval for the mean of these booleans, at their effective number."""
    values, count = hits.astype(np.float64), len(hits)
    # Wilson's interval is sound for few clusters of copies, so it need not be widened beyond that.
    most = max(count / effective_count(clusters, count), design_effect(values, clusters))
    effect = min(interval_factor(values, clusters) ** 2, most)
    return wilson_interval(float(values.sum()) / effect, count / effect)


def wilson_interval(successes: float, count: float) -> tuple[float, float]:
    """The 95 % interval of a proportion, which stays sound near 0 and 1 (Wilson 1927)."""
    centre = successes + Z_95**2 / 2
    margin = Z_95 * math.sqrt(successes * (count - successes) / count + Z_95**2 / 4)
    total = count + Z_95**2
    low, high = (centre - margin) / total, (centre + margin) / total
    return max(low, 0.0) * bool(successes), 1.0 if successes == count else min(high, 1.0)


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
    entropies = [_entropy(member).mean() for member in members]
    upper = np.zeros((len(members), len(members)))
    for i, j in zip(*np.triu_indices(len(members), 1), strict=True):
        mixed = _entropy((members[i] + members[j]) / 2).mean()
        upper[i, j] = max(mixed - (entropies[i] + entropies[j]) / 2, 0)  # rounding can leave -1e-17
    return upper + upper.T


def risk_coverage(probs: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Coverage i / N, and the error rate on the i most confident images, for i from 1 to N.

    Errors are spread evenly over images of equal confidence, so their order does not matter.
    """
    return _score(*_predictions(probs, labels)).risk_coverage()


def aurc(probs: Any, labels: Any) -> float:
    """Area under `risk_coverage`: its mean risk. 0 to 1, lower is better (Geifman et al. 2019)."""
    return float(risk_coverage(probs, labels)[1].mean())


def auroc(familiar: Any, foreign: Any) -> float:
    """The chance that an out-of-distribution image scores above an in-distribution one.

    `familiar` holds the in-distribution scores and `foreign` the others. A tie counts half. 0 to 1,
    higher is better, and 0.5 is guessing (Hendrycks and Gimpel 2017).
    """
    false, true = _alarms(familiar, foreign)
    return float(np.trapezoid(true / true[-1], false / false[-1]))


def aupr(familiar: Any, foreign: Any) -> float:
    """Average precision, sum(precision * gain in recall), at finding out-of-distribution images.

    0 to 1, higher is better. Guessing gives the fraction of all images that are out-of-distribution
    (Hendrycks and Gimpel 2017).
    """
    false, true = _alarms(familiar, foreign)
    return float(np.diff(true) @ (true[1:] / (true + false)[1:]) / true[-1])


def fpr95(familiar: Any, foreign: Any) -> float:
    """The fraction of in-distribution images flagged when 95 % of out-of-distribution ones are.

    0 to 1, lower is better (Liang et al. 2018, with out-of-distribution images as the positives).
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


def _score(p: np.ndarray, y: np.ndarray) -> ImageScores:
    predicted, likelihood = p.argmax(1), p[np.arange(len(y)), y]
    error = p.copy()
    error[np.arange(len(y)), y] -= 1
    return ImageScores(
        predicted=predicted,
        right=predicted == y,
        confidence=p.max(1),
        nll=-np.log(np.where(likelihood > 0, likelihood, np.finfo(np.float32).tiny)),
        brier=np.einsum("nk,nk->n", error, error),
    )


def _interval_of_mean(
    losses: np.ndarray, clusters: np.ndarray | None, of_a_mistake: float = _LOSS_OF_A_MISTAKE
) -> tuple[float, float]:
    """The 95 % interval of the mean loss.

    It is normal on a log scale, because losses are positive and a few are far above the rest.
    """
    losses = losses.clip(0)  # rounding can leave a log-probability just above 0
    mean = float(losses.mean())
    if not 0 < mean < math.inf:
        return mean, mean
    relative_error = losses.std(ddof=1) / math.sqrt(len(losses)) / mean if len(losses) > 1 else 1
    factor = math.exp(min(Z_95 * relative_error * interval_factor(losses, clusters), _WIDEST))
    # A few easy clusters show little spread, although a hard one may be common.
    unseen = float(of_a_mistake) * unseen_fraction(clusters, len(losses))
    return mean / factor, max(mean * factor, mean + unseen)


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
