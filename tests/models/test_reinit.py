"""Re-initialising reaches every parameter, or says which it cannot."""

import copy

import pytest
import torch
from torch import nn

from hatchrun.models.reinit import reinitialise
from hatchrun.utils.errors import HatchrunError


def trained(model):
    for tensor in model.state_dict().values():
        tensor.fill_(7)
    return model


def nested():
    block = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
    return trained(nn.ModuleList([block, nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(2, 2)]))


def test_everything_is_reset_and_nothing_else_is_touched():
    model = nested().eval()
    rng = torch.get_rng_state()
    fresh = reinitialise(model, 0)
    assert torch.equal(torch.get_rng_state(), rng) and not fresh.training
    assert all((tensor == 7).all() for tensor in model.state_dict().values())
    assert all((tensor.abs() < 7).all() for tensor in fresh.state_dict().values())
    torch.testing.assert_close(fresh[0][1].state_dict(), nn.BatchNorm2d(4).state_dict())
    assert not fresh[1].self_attn.out_proj.bias.any()


def test_the_seed_decides_whatever_the_memory_format():
    model = nested()
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    first, again, other = reinitialise(model, 1), reinitialise(last, 1), reinitialise(model, 2)
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert again[0][0].weight.is_contiguous(memory_format=torch.channels_last)
    assert not torch.equal(first[0][0].weight, other[0][0].weight)


def test_tied_weights_stay_tied_and_frozen_ones_are_kept():
    model = trained(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model[2].requires_grad_(False)
    fresh = reinitialise(model, 0)
    assert fresh[1].weight is fresh[0].weight and (fresh[0].weight != 7).all()
    assert (fresh[0].bias == 7).all() and not fresh[0].bias.requires_grad
    torch.testing.assert_close(fresh[2].state_dict(), model[2].state_dict())


def test_a_parameter_that_nothing_resets_is_named():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].token = nn.Parameter(torch.ones(3))  # beside a reset_parameters that ignores it
    trained(model)
    with pytest.raises(HatchrunError, match=r"resets 0\.token\."):
        reinitialise(model, 0)
    with pytest.warns(UserWarning, match=r"0\.token"):
        fresh = reinitialise(model, 0, strict=False)
    assert (fresh[0].token == 7).all() and (fresh[0].weight != 7).all()


def test_a_computed_weight_is_named_and_left_usable():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="original"):
        fresh = reinitialise(model, 0, strict=False)
    assert fresh(torch.ones(1, 2)).isfinite().all()
