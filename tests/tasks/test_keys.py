"""A task's key holds all that its networks depend on, and nothing that changes by itself."""

import numpy as np
import pytest
import torch
from library_support import blobs, fit, mlp
from torch import nn
from torch.nn.functional import cross_entropy

import hatchrun

pytestmark = pytest.mark.usefixtures("no_figures")


class Masked(nn.Module):
    def __init__(self, how, value):
        super().__init__()
        self.how, self.body, mask = how, mlp(), torch.tensor([1, 1, 1, value]).float()
        if how == "buffer":
            self.register_buffer("mask", mask, persistent=False)
        else:
            long_array = np.insert(np.ones(2000), 1000, value)
            self.mask = {"array": long_array, "in a dict": {"a": [mask]}}.get(how, mask)

    def forward(self, x):
        self.last = self.body[0].weight * torch.rand(())  # a result, which is in no key
        if self.how == "array":
            return self.body(x * torch.tensor(self.mask).to(x)[1000:1004])
        if self.how == "in a dict":
            return self.body(x * self.mask["a"][0].to(x))
        unused = (self.how == "in eval" and self.training) or (self.how == "seldom" and len(x) < 9)
        return self.body(x if unused else x * self.mask.to(x))


def networks_after(values, store, make):
    """How many networks the store holds after each fit."""
    counts = []
    for value in values:
        model, options = make(value)
        fit(model, blobs(), epochs=1, store_dir=store, **options)
        counts.append(len(list(store.glob("*/network.safetensors"))))
    return counts


@pytest.mark.parametrize("how", ["buffer", "attribute", "array", "in a dict", "in eval", "seldom"])
def test_a_tensor_outside_the_state_dict_is_in_the_key(how, tmp_path):
    assert networks_after([1, 1, 0], tmp_path, lambda x: (Masked(how, x), {})) == [1, 1, 2]


class Weighted(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, outputs, targets):
        return cross_entropy(outputs, targets, self.weights)


@pytest.mark.parametrize(
    "loss", [Weighted, nn.CrossEntropyLoss, lambda w: lambda z, y: cross_entropy(z, y, w)]
)
def test_a_losss_tensors_are_in_the_key(loss, tmp_path):
    def make(value):
        return mlp(), {"loss": loss(torch.tensor([1, 1, value]))}

    assert networks_after([1.0, 1.0, 2.0], tmp_path, make) == [1, 1, 2]


def test_a_trunks_outputs_are_not_reused_after_its_buffer_has_changed(tmp_path):
    def probs(value, store):
        model = nn.Sequential(Masked("buffer", value), mlp(inputs=3))
        found = hatchrun.hatch(model, blobs(), 1, 1, share="0", device="cpu", store_dir=store)
        return found.predict(blobs()[0]).probs

    probs(20, tmp_path)
    torch.testing.assert_close(probs(0, tmp_path), probs(0, None))


def test_another_model_never_replaces_the_results_in_an_output_dir(tmp_path):
    options = {"epochs": 1, "test_data": blobs(30, seed=1), "output_dir": tmp_path}
    for _ in range(2):  # the same call may be repeated
        fit(mlp(), blobs(), **options)
    with pytest.raises(hatchrun.HatchrunError, match="output_dir"):
        fit(mlp(3, nn.Linear(3, 3)), blobs(), **options)
    assert [len(hatchrun.load(x).members[0]) for x in tmp_path.glob("*/ensemble")] == [3]
