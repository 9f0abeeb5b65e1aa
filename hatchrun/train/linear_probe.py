"""A linear probe: logistic regression, with an L2 penalty that is chosen by cross-validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss

FOLDS = 5
# The L2 penalties to try, for features of unit variance.
STRENGTHS = [10 ** (-k / 2) for k in range(11)]
# Validation samples that suffice to choose the penalty; further folds only add time.
ENOUGH_TO_CHOOSE = 2000
# The strongest penalty within this factor of the best NLL is taken. A probe that does not yet fit
# every training sample leaves the members a gradient to learn from.
SLACK = 1.04
INVERSE_TEMPERATURES = torch.logspace(-1, 1, 41)


@dataclass(frozen=True)
class Probe:
    weight: Tensor  # [classes, features]
    bias: Tensor
    cross_validated: Tensor  # [N, classes]: each sample's logits from a fit that left it out


def fit_probe(
    features: Tensor, labels: Tensor, classes: int, groups: np.ndarray | None, bias: bool = True
) -> Probe:
    """Fit a probe whose temperature is calibrated. The samples of one group stay in one fold."""
    centre = features.mean(0) * bias
    centred = features - centre
    scale = centred.norm() / centred.numel() ** 0.5 + 1e-12
    axes, variances = _principal_axes(centred.div_(scale))
    x, folds = centred @ axes, _folds(labels, groups)
    del centred

    def solver(rows: Tensor) -> _Solver:
        return _Solver(x, labels, rows, classes, variances, bias)

    count = min(FOLDS, -(-ENOUGH_TO_CHOOSE * FOLDS // len(x)))
    solvers, scored = [solver(folds != k) for k in range(count)], folds < count
    logits, path = x.new_zeros(len(x), classes), []
    for strength in STRENGTHS:
        for k, each in enumerate(solvers):
            logits[folds == k] = each.fit(strength).logits(x[folds == k])
        sharpening = _sharpening(logits[scored], labels[scored], len(x))
        loss = cross_entropy(logits[scored] * sharpening, labels[scored])
        path.append((float(loss), strength, sharpening))
        if len(path) > 2 and path[-1][0] > path[-2][0] / 1.002:
            break
    _, strength, sharpening = next(x for x in path if x[0] <= SLACK * min(path)[0])

    final = solver(folds >= 0).fit(strength)
    for k in range(FOLDS):
        logits[folds == k] = solver(folds != k).fit(strength, final).logits(x[folds == k])
    weight = (axes @ final.weight).T * sharpening / scale
    return Probe(weight, final.bias * sharpening - weight @ centre, logits * sharpening)


def _sharpening(logits: Tensor, labels: Tensor, samples: int) -> Tensor:
    """The inverse temperature that calibrates these cross-validated logits.

    If they separate the classes, sharper is always better on the labels themselves. But n samples
    that are all right still leave a chance of 1 in n + 2 that the next is wrong, so the labels are
    smoothed by that much (Platt 1999).
    """
    classes = logits.shape[1]
    smoothing = classes / max(classes - 1, 1) / (samples + 2)
    losses = [
        cross_entropy(logits * each, labels, label_smoothing=smoothing)
        for each in INVERSE_TEMPERATURES
    ]
    return INVERSE_TEMPERATURES[torch.stack(losses).argmin()]


def _principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    if len(x) < x.shape[1]:
        _, singular, axes = torch.linalg.svd(x, full_matrices=False)
        return axes.T, singular.square() / len(x)
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    return axes, variances.clamp(min=0)


def _folds(labels: Tensor, groups: np.ndarray | None) -> Tensor:
    """Each sample's fold.

    Groups are shuffled, sorted by class and dealt out in turn, so that the folds are stratified.
    """
    groups = np.arange(len(labels)) if groups is None else groups
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).random(len(first)), labels.cpu().numpy()[first]))
    return torch.from_numpy(np.argsort(order)[group_of] % FOLDS).to(labels.device)


class _Solver:
    """L-BFGS along the principal axes, each scaled by its curvature, so that it needs few steps."""

    def __init__(
        self, x: Tensor, labels: Tensor, rows: Tensor, classes: int, variances: Tensor, bias: bool
    ) -> None:
        self.x, self.variances, self.has_bias = x, variances[:, None], bias
        self.labels = labels.masked_fill(~rows, -100)  # the loss ignores the label -100
        self.sample_weights = (rows / rows.sum().clamp(min=1))[:, None]
        self.weight, self.bias = x.new_zeros(x.shape[1], classes), x.new_zeros(classes)
        self.curvature = 1 / classes

    def logits(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)

    def fit(self, strength: float, start: _Solver | None = None) -> _Solver:
        """Fit with this penalty, starting from this solver's last result or from `start`'s."""
        start = start or self
        scales = (start.curvature * self.variances + strength).rsqrt(), start.curvature**-0.5
        variables = [start.weight / scales[0], start.bias / scales[1]]
        rows, labels = torch.arange(len(self.x)), self.labels.clamp(min=0)
        # A slight penalty, so that the bias stays finite for a class that this fold lacks.
        weak = 0.001 / len(self.x)

        def objective() -> Tensor:
            self.weight, self.bias = variables[0] * scales[0], variables[1] * scales[1]
            log_probs = self.logits(self.x).log_softmax(1)
            loss = nll_loss(log_probs, self.labels).nan_to_num()
            errors = log_probs.exp_()
            self.curvature = max(float((1 - errors.square().sum(1)).mean()) / errors.shape[1], 1e-4)
            errors[rows, labels] -= 1
            errors *= self.sample_weights
            variables[0].grad = (
                (errors.T @ self.x).T + strength * self.weight
            ).contiguous() * scales[0]
            variables[1].grad = (errors.sum(0) + weak * self.bias) * scales[1] * self.has_bias
            return (
                loss + (strength * self.weight.square().sum() + weak * self.bias.square().sum()) / 2
            )

        options: Any = {
            "max_iter": 100,
            "history_size": 10,
            "tolerance_grad": 1e-4,
            "tolerance_change": 1e-7,
        }
        torch.optim.LBFGS(variables, line_search_fn="strong_wolfe", **options).step(objective)
        objective()  # the line search may have tried another point last
        return self
