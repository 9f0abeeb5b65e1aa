"""A trunk and a top against the model that they were cut from."""

import copy
from functools import partial

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hatchrun.models.cut import find_cuts
from hatchrun.models.zoo import catalog

X = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
ZOO = {
    "layer4.0": partial(torchvision.models.resnet18, num_classes=3),
    "stages.3.blocks.0": partial(timm.create_model, "convnext_atto", num_classes=3),
    "blocks.0": partial(timm.create_model, "vit_tiny_patch16_224", img_size=32, depth=2),
    "encoder.layers.encoder_layer_0": partial(
        torchvision.models.VisionTransformer, 32, 8, 2, 2, 8, 16
    ),
}


@pytest.mark.parametrize("name", ZOO)
def test_the_halves_give_the_models_outputs_and_gradients(name):
    torch.manual_seed(0)
    model = ZOO[name]().eval()
    for parameter in model.parameters():  # some start at zero, which would hide a fault
        parameter.data += 0.02 * torch.randn_like(parameter)
    cut = find_cuts(model, X[:1])[name]
    top = cut.top(model)
    outputs = top(cut.trunk(model)(X).detach())
    torch.testing.assert_close(outputs, model(X))
    torch.testing.assert_close(cut.join(model, top)(X), model(X))
    assert cut.join(model, top).state_dict().keys() == model.state_dict().keys()
    assert top.state_dict().keys() == cut.split(model.state_dict())[1].keys()

    outputs.square().sum().backward()
    model(X).square().sum().backward()
    trained = {key: x.grad for key, x in top.named_parameters() if x.requires_grad}
    assert 0 < len(trained) < len(list(model.parameters()))
    torch.testing.assert_close(trained, {key: model.get_parameter(key).grad for key in trained})


class Skips(nn.Module):
    """Layer `end` also reads the output of layer `start`."""

    def __init__(self, start, end):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        self.start, self.end = start, end

    def forward(self, x):
        count, kept = x.shape[0], None
        for index, layer in enumerate(self.layers):
            x = torch.relu_(layer(x + kept if index == self.end else x))
            kept = x if index == self.start else kept
        return x.view(count, 2, 2).sum(1)


@given(st.integers(0, 4), st.integers(1, 5))
def test_no_cut_crosses_a_skip_connection(start, length):
    model, x = Skips(start, min(5, start + length)), torch.randn(3, 4)
    cuts = find_cuts(model, x[:1])
    assert list(cuts) == [f"layers.{i}" for i in range(5) if not start < i < model.end]
    assert all(cut.preserves_function(model, x) for cut in cuts.values())


def test_weights_on_both_sides_or_a_branch_on_values_allow_no_cut():
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    tied = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    branching = Branching(*copy.deepcopy(tied))
    tied[2].weight = tied[0].weight
    assert find_cuts(tied, torch.ones(1, 4)) == find_cuts(branching, torch.ones(1, 4)) == {}


def test_a_top_that_reads_round_an_identity_is_noticed():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.skip, self.last = nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            return self.last(self.skip(x)) + x

    model, x = Residual(), torch.ones(1, 4)
    assert {k: cut.preserves_function(model, x) for k, cut in find_cuts(model, x).items()} == {
        "first": True,
        "skip": False,
    }


@pytest.mark.parametrize("name", ["timm/vit_tiny_patch16_224", "timm/deit_tiny_patch16_224"])
def test_a_vision_transformer_is_built_for_the_input_size(name):
    assert catalog.build(name, 3, 3, 48)(torch.zeros(1, 3, 48, 48)).shape == (1, 3)
