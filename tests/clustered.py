"""Simulated outputs on samples that come in groups, for testing promises and intervals."""

import numpy as np
from scipy.special import expit, log_expit

from hatchrun.calibration.outputs import Outputs

SKILL = 1.3  # how far each class's mean lies from the boundary, in deviations
# How the groups' sizes are drawn, and how much harder a group is for being large.
SIZES = {
    "equal": (lambda rng, n: np.full(n, 10), 0.0),
    "unequal": (lambda rng, n: rng.geometric(0.1, n), 0.0),
    "a few large": (lambda rng, n: np.where(rng.random(n) < 0.1, 30, 2), 0.0),
    "large are hard": (lambda rng, n: rng.geometric(0.1, n), 0.4),
    "small are hard": (lambda rng, n: rng.geometric(0.1, n), -0.4),
}


def groups(rng, count, sizes):
    """Each sample's group, and each sample's hardness, which is about 0."""
    draw, slope = SIZES[sizes]
    drawn = draw(rng, count)
    clusters = np.repeat(np.arange(count), drawn)
    return clusters, slope * np.log(drawn / 10)[clusters]


def noise(rng, clusters, alike):
    """Standard normal values, whose correlation within a group is `alike`."""
    shared = rng.normal(size=clusters[-1] + 1)[clusters]
    return alike**0.5 * shared + (1 - alike) ** 0.5 * rng.normal(size=len(clusters))


def patients(rng, count, sizes, alike=0.95, skill=SKILL, first=0):
    """A classifier's outputs on `count` patients, each of whom is in one of two classes."""
    clusters, hardness = groups(rng, count, sizes)
    labels = rng.integers(2, size=count)[clusters]
    logit = 2 * skill * ((skill - hardness) * (2 * labels - 1) + noise(rng, clusters, alike))
    distances = np.exp(0.3 * (noise(rng, clusters, alike) + hardness))
    return Outputs(log_expit(np.c_[-logit, logit]), labels, distances, clusters=clusters + first)


def chance_of_class_1(outputs, sizes):
    """The true one for each sample of `patients`, which has far less noise than the label."""
    hardness = SIZES[sizes][1] * np.log(np.bincount(outputs.clusters) / 10)[outputs.clusters]
    return expit(np.diff(outputs.pooled)[:, 0] * (SKILL - hardness) / SKILL)


def measurements(rng, count, sizes, alike=0.95):
    """A regression's outputs, with two values for each sample."""
    clusters, hardness = groups(rng, count, sizes)
    errors = np.stack([noise(rng, clusters, alike) * np.exp(hardness) for _ in range(2)], 1)
    return Outputs(np.zeros_like(errors), errors, None, np.zeros_like(errors), clusters=clusters)
