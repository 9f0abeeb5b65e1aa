"""Padding channels stay zero, and the true ones train as if they were not there."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from test_widening_cases import CASES, EXACT, INEXACT, conv, graphs, images, through
from torch import nn

from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import pad, unpad


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


def layers(model):
    kinds = nn.Linear | nn.modules.conv._ConvNd
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def train(model, optimiser, x):
    for _ in range(3):
        optimiser.zero_grad()
        (model.train()(x) - 1).tanh().square().mean().backward()
        optimiser.step()


def nonzeros(model):
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())


def assert_trains_alike(model, make_optimiser):
    model, x = model.double(), images(3).double()
    padded, result = pad(model, x[:1], 8, layers(model)), copy.deepcopy(model)
    for network in (model, padded):
        train(network, make_optimiser(network), x)
    unpad(padded, result)
    torch.testing.assert_close(result.state_dict(), model.state_dict())
    assert nonzeros(padded) == nonzeros(result)
    return padded


@pytest.mark.parametrize("make_optimiser", [sgd, adamw])
@pytest.mark.parametrize("case", sorted(CASES.keys() - {"maximum"}))
def test_padded_training_is_plain_training(case, make_optimiser):
    assert assert_trains_alike(CASES[case](), make_optimiser).a.out_channels == 8


@given(graphs(EXACT * 2 + INEXACT))
def test_a_padded_random_graph_trains_alike(model):
    assert_trains_alike(model, sgd)


def test_padding_stays_zero_under_muon():
    model = nn.Sequential(nn.Linear(6, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False))
    padded = pad(model, images(), 8, ["0"])
    train(padded, torch.optim.Muon(padded.parameters(), lr=0.1), images())
    assert padded[0].out_features == 8 and nonzeros(padded) == nonzeros(model)


@pytest.mark.parametrize(
    "operation",
    [
        lambda m, h: h.sigmoid(),
        lambda m, h: F.softplus(h),
        lambda m, h: h + 1,
        lambda m, h: h + m.b(h),
        lambda m, h: h.clamp(min=0.1),
        lambda m, h: h.abs().sqrt(),
        lambda m, h: h / (h.abs() + h * h),
        lambda m, h: h.sigmoid() * m.b(h),
        lambda m, h: h.softmax(-1),
        lambda m, h: F.pad(h, (1, 1), value=1.0),
        lambda m, h: F.alpha_dropout(h, 0.5, m.training),
        lambda m, h: h.view(-1, 4, 6, 6),
    ],
)
def test_a_group_that_would_not_stay_zero_is_left_alone(operation):
    model = through(operation, b=conv(4, 1))()
    x, rng = images(), torch.get_rng_state()
    assert pad(model, x, 8, ["a", "head"]).a.out_channels == 4
    assert torch.equal(torch.get_rng_state(), rng)


def test_only_the_named_groups_are_padded_and_a_pickled_copy_unpads():
    model = nn.Sequential(conv(3, 4), conv(4, 5), conv(5, 2))
    padded = pickle.loads(pickle.dumps(pad(model, images(), 8, ["1"])))
    assert [layer.out_channels for layer in padded] == [4, 8, 2]
    result = nn.Sequential(conv(3, 4), conv(4, 5), conv(5, 2))
    unpad(padded, result)
    torch.testing.assert_close(result.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_bad_arguments():
    model = CASES["residual"]()
    with pytest.raises(HatchrunError, match="multiple"):
        pad(model, images(), 0, ["a"])
    with pytest.raises(HatchrunError, match="no Conv or Linear"):
        pad(model, images(), 8, ["z"])
    with pytest.raises(HatchrunError, match="not made from"):
        unpad(pad(model, images(), 8, ["a"]), CASES["depthwise"]())
