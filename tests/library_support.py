"""Small models and data for the library's tests."""

import torch
from torch import nn

import hatchrun
from hatchrun.models.reinit import seeded


def blobs(count=200, classes=3, seed=0):
    """Easy classes: each lies along its own axis, of four."""
    y = torch.arange(count) % classes
    noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return noise + 5 * torch.eye(4)[y], y


def mlp(outputs=3, *ending, inputs=4):
    with seeded(0):
        return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs), *ending)


class Then(nn.Module):
    """An MLP whose outputs go through `finish(outputs, training)`."""

    def __init__(self, outputs, finish):
        super().__init__()
        self.body, self.finish = mlp(outputs), finish

    def forward(self, x):
        return self.finish(self.body(x), self.training)


def fit(model, data, method="deep_ens", size=1, epochs=3, **options):
    return hatchrun.fit(model, data, method, size, epochs, device="cpu", **options)


def starting_members(model, data, method="deep_ens", size=2, **options):
    """An ensemble's members as they started: the rate is too low to change a weight."""
    return fit(model, data, method, size, 1, lr=1e-12, **options).members


def accuracy(ensemble, x, y):
    return hatchrun.metrics.accuracy(ensemble.predict(x).probs, y)
