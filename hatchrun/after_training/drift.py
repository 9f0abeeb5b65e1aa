"""Whether new inputs differ from the held-out ones by more than the shares of their labels.

If only those shares change, the inputs of each label look as they did. The mean of any measure then
follows from the shares, so the test looks for measures whose mean does not. Where the new inputs
have no labels, their predictions show the shares: the held-out samples tell how far to trust those.
"""

from typing import NamedTuple

import numpy as np

from hatchrun.calibration.outputs import UNMEASURED
from hatchrun.clusters import cluster_count, numbered
from hatchrun.data.images.properties import NAMES
from hatchrun.inference.seen import Sample

FALSE_ALARMS = 0.01  # the chance that an ordinary batch is said to have drifted
_FEWEST = 5  # held-out clusters
_WEAKEST = 0.1  # predictions that correlate less with a label say nothing about its share


class Change(NamedTuple):
    name: str
    size: float  # in standard deviations of the held-out inputs
    p_value: float  # allowing for the number of measures


class Drift(NamedTuple):
    changes: list[Change]  # the clearest first
    shares_p_value: float

    @property
    def p_value(self) -> float:
        return min((change.p_value for change in self.changes), default=1.0)

    @property
    def has_drifted(self) -> bool:
        return self.p_value < FALSE_ALARMS

    @property
    def has_other_shares(self) -> bool:
        return self.shares_p_value < FALSE_ALARMS


def find_drift(held_out: Sample | None, new: Sample) -> Drift | None:
    """None if too little was held out to compare with."""
    if held_out is None or cluster_count(held_out.clusters, len(held_out.clusters)) < _FEWEST:
        return None
    sizes, p_values = _compared(held_out, new, held_out.properties, new.properties)
    names = list(NAMES[: len(sizes)])
    measured = held_out.take(held_out.distances != UNMEASURED)
    if cluster_count(measured.clusters, len(measured.clusters)) >= _FEWEST:
        columns = (np.c_[each.distances, each.features] for each in (measured, new))
        more_sizes, more = _compared(measured, new, *columns)
        more[0] = (
            more[0] / 2 if more_sizes[0] > 0 else 1
        )  # being nearer to the training set is fine
        names += ["distance to the training set", *(f"feature {k}" for k in range(1, len(more)))]
        sizes, p_values = np.r_[sizes, more_sizes], np.r_[p_values, more]
    if not names:
        return None
    p_values = (p_values * len(names)).clip(max=1)
    changes = map(Change, names, sizes.tolist(), p_values.tolist(), strict=True)
    old_shares, new_shares = shares_of(held_out, new)
    unadjusted = (np.zeros((len(each), 0)) for each in (old_shares, old_shares, new_shares))
    _, of_shares = _t_tests(old_shares, new_shares, held_out.clusters, new.clusters, *unadjusted)
    ranked = sorted(changes, key=lambda change: (change.p_value, -abs(change.size)))
    return Drift(ranked, float(min(1, of_shares.min(initial=1) * max(len(of_shares), 1))))


def shares_of(held_out: Sample, new: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The labels of both if the new inputs have any, and otherwise the predictions."""
    return (held_out.true, new.true) if new.true.size else (held_out.predicted, new.predicted)


def _compared(
    held_out: Sample, new: Sample, before: np.ndarray, now: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's change and its p-value. Ranks keep a few extreme values from deciding."""
    ranks = np.concatenate([before, now]).astype(float)
    for column in ranks.T:
        ordered = np.sort(column)
        column[:] = np.searchsorted(ordered, column) + np.searchsorted(ordered, column, "right")
    clusters, shares = (held_out.clusters, new.clusters), shares_of(held_out, new)
    before, now = np.split(ranks / len(ranks), [len(before)])
    return _t_tests(before, now, *clusters, held_out.true, *shares)


def _t_tests(
    before: np.ndarray,
    now: np.ndarray,
    old_clusters: np.ndarray,
    new_clusters: np.ndarray,
    labels: np.ndarray,
    old_shares: np.ndarray,
    new_shares: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Welch's test of each column's mean, against the mean that the new shares lead one to expect.

    This is a regression on the shares, with the held-out `labels` as instrumental variables. For
    classes it equals reweighting the held-out samples (Lipton et al. 2018). A cluster counts once.
    """
    from scipy.special import stdtr  # the distribution of t; slow to import

    count, centre, scale = len(before), old_shares.mean(0), old_shares.std(0) + 1e-9
    labels = (labels - labels.mean(0)) / (labels.std(0) + 1e-9)
    old_shares, new_shares = (old_shares - centre) / scale, (new_shares - centre) / scale
    left, strengths, right = np.linalg.svd(labels.T @ old_shares / count)
    used = strengths > _WEAKEST
    # [shares, samples]: how much each held-out sample counts in the slope on each share
    influence = (right[used].T / strengths[used]) @ left[:, used].T @ labels.T / count
    slopes = influence @ (before - before.mean(0))
    old_rest = before - before.mean(0) - old_shares @ slopes
    new_rest = now - before.mean(0) - new_shares @ slopes
    gaps = new_rest.mean(0)
    # Fitting the slopes has made the held-out residuals too small.
    old_rest *= np.sqrt(count / max(count - 1 - used.sum(), 0.01))
    spread = np.square(old_rest).mean(0)
    weights = 1 / count + new_shares.mean(0) @ influence
    evenly = np.full(len(now), 1 / len(now))
    old_variance, old_freedom = _variance(old_rest, weights, old_clusters, spread)
    new_variance, new_freedom = _variance(new_rest - gaps, evenly, new_clusters, spread)
    variance = old_variance + new_variance + 1e-12
    freedom = variance**2 / (old_variance**2 / old_freedom + new_variance**2 / new_freedom + 1e-30)
    p_values = 2 * stdtr(np.minimum(freedom, 1e6), -np.abs(gaps) / np.sqrt(variance))
    return gaps / (before.std(0) + 1e-6), p_values


def _variance(
    residuals: np.ndarray, weights: np.ndarray, clusters: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, float]:
    """Of a weighted mean of clustered residuals, and its degrees of freedom.

    A few residuals may be alike by chance, so they are taken to vary by `spread` at least.
    """
    index = numbered(clusters, len(clusters))
    totals = np.zeros((index.max() + 1, residuals.shape[1]))
    np.add.at(totals, index, residuals * weights[:, None])
    squares = np.square(np.bincount(index, np.abs(weights)))
    freedom = max(squares.sum() ** 2 / (squares @ squares) - 1, 1)
    measured = np.square(totals).sum(0) * (1 + 1 / freedom)
    return np.maximum(measured, spread * (weights @ weights)), freedom
