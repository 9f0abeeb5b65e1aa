"""A linear probe: logistic or ridge regression, with a cross-validated L2 penalty."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hatchrun.data.splitting.folds import FOLDS
from hatchrun.models.reinit import seeded
from hatchrun.targets import Target

# The L2 penalties to try, for features of unit variance.
STRENGTHS = [10 ** (-k / 2) for k in range(-2, 11)]
# Validation samples that suffice to choose the penalty; further folds only add time.
ENOUGH_TO_CHOOSE = 2000
INVERSE_TEMPERATURES = torch.logspace(-1, 1, 41)
# With more samples and more features than this, only so many principal axes are used. The time
# then grows in proportion to the samples.
MAX_AXES = 2048


@dataclass(frozen=True)
class Probes:
    """A fit that leaves out each fold in turn, and last a fit on all the samples."""

    weights: Tensor  # [fits, outputs, features]
    biases: Tensor  # [fits, outputs]
    cross_validated: Tensor  # [N, outputs]: each sample's logits from the fit that left it out


def fit_probes(
    features: Tensor,
    labels: Tensor,
    target: Target,
    outputs: int,
    folds: Tensor,
    bias: bool = True,
    slack: float = 1.0,
) -> Probes:
    """Fit probes whose temperature is calibrated. `features` is overwritten.

    Each sample is in one of the `folds`, or in none with a negative number. No fit starts from
    another's result: it stops at a tolerance, and would still know the labels that it should leave
    out. The strongest penalty is taken whose loss is within a factor `slack` of the best.
    """
    centre = features.mean(0) * bias
    scale = features.sub_(centre).norm() / features.numel() ** 0.5 + 1e-12
    axes = _principal_axes(features.div_(scale))
    x = features @ axes

    def solver(left_out: range) -> _Solver:
        return _Solver(x, labels, target, folds[:, None] != torch.tensor(left_out), outputs, bias)

    def out_of_fold(weight: Tensor, bias: Tensor, rows: Tensor) -> Tensor:
        return _logits(x, weight, bias)[folds[rows], :, rows.nonzero()[:, 0]]

    trying = min(FOLDS, -(-ENOUGH_TO_CHOOSE * FOLDS // len(x)))
    first, path = solver(range(trying)), []
    scored = (folds >= 0) & (folds < trying)
    scored = scored if scored.any() else folds < 0  # with too few samples for folds
    for strength in STRENGTHS:
        logits = out_of_fold(*(fit := first.fit(strength)), scored)
        loss, sharpening = calibrated_loss(logits, labels[scored], target, len(x))
        path.append((loss, strength, sharpening, fit))
        if len(path) > 2 and path[-1][0] > path[-2][0] / 1.002:
            break
    best = min(each[0] for each in path)
    _, strength, sharpening, fit = next(each for each in path if each[0] <= slack * best)

    others = solver(range(trying, FOLDS + 1)).fit(strength)  # the last of these leaves out nothing
    weight, biases = (torch.cat(each) * sharpening for each in zip(fit, others, strict=True))
    weights = weight @ axes.T / scale
    return Probes(weights, biases - weights @ centre, out_of_fold(weight, biases, folds < FOLDS))


def calibrated_loss(
    logits: Tensor, labels: Tensor, target: Target, samples: int
) -> tuple[float, Tensor]:
    """The loss of cross-validated logits, and the inverse temperature that calibrates them for it.

    If they separate the classes, sharper is always better on the labels themselves. But n samples
    that are all right still leave a chance of 1 in n + 2 that the next is wrong, so the labels are
    smoothed by that much (Platt 1999).
    """
    smoothing = 1 / (samples + 2)
    best = min(INVERSE_TEMPERATURES, key=lambda x: target.probe_loss(logits * x, labels, smoothing))
    return target.probe_loss(logits * best, labels), best


def _principal_axes(x: Tensor) -> Tensor:
    """[features, axes], from the smaller of the covariance and the Gram matrix."""
    if min(x.shape) > MAX_AXES:
        with seeded(0):
            return torch.svd_lowrank(x, MAX_AXES, niter=0)[2]
    if len(x) >= x.shape[1]:
        return torch.linalg.eigh(x.T @ x).eigenvectors
    squares, vectors = torch.linalg.eigh(x @ x.T)
    kept = squares >= 1e-6 * squares[-1]  # the others are rounding errors
    return x.T @ (vectors[:, kept] / squares[kept].clamp(min=1e-12).sqrt())


def _logits(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[fits, classes, N]. With the samples last, a softmax over a few classes is much faster."""
    return torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), x.T).view(*bias.shape, len(x))


class _Solver:
    """L-BFGS along the principal axes, each scaled by its curvature, so that it needs few steps.

    It solves several fits at once, so that a step reads the features once for all of them.
    """

    def __init__(
        self, x: Tensor, labels: Tensor, target: Target, uses: Tensor, outputs: int, bias: bool
    ) -> None:
        """`uses` is [N, fits]: whether each fit trains on each sample."""
        self.x, self.variances, self.has_bias = x, x.square().mean(0), bias
        self.sample_weights = (uses / uses.sum(0).clamp(min=1)).T.contiguous()[:, None]
        self.labels, self.target = labels, target
        self.bias = x.new_zeros(uses.shape[1], outputs)
        self.weight = x.new_zeros(*self.bias.shape, x.shape[1])
        self.curvature = 1 / outputs

    def fit(self, strength: float) -> tuple[Tensor, Tensor]:
        """The weights and biases for this penalty. It starts from its own last result."""
        scales = (self.curvature * self.variances + strength).rsqrt(), self.curvature**-0.5
        variables = [self.weight / scales[0], self.bias / scales[1]]
        # A slight penalty, so that the bias stays finite for a class that a fit lacks.
        weak = 0.001 / len(self.x)

        def objective() -> Tensor:
            self.weight, self.bias = variables[0] * scales[0], variables[1] * scales[1]
            logits = _logits(self.x, self.weight, self.bias)
            losses, errors, curvatures = self.target.probe_terms(logits, self.labels)
            loss, curvature = ((x * self.sample_weights).sum() for x in (losses, curvatures))
            self.curvature = max(float(curvature) / self.bias.numel(), 1e-4)
            errors.mul_(self.sample_weights)
            variables[0].grad = (errors @ self.x).add_(self.weight, alpha=strength) * scales[0]
            variables[1].grad = (errors.sum(2) + weak * self.bias) * scales[1] * self.has_bias
            penalty = strength * self.weight.square().sum() + weak * self.bias.square().sum()
            return loss + penalty / 2

        options: Any = {"max_iter": 100, "history_size": 10}
        options |= {"tolerance_grad": 3e-4, "tolerance_change": 1e-6}
        torch.optim.LBFGS(variables, line_search_fn="strong_wolfe", **options).step(objective)
        objective()  # the line search may have tried another point last
        return self.weight, self.bias
