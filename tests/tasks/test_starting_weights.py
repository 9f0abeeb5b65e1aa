"""A model's own initialisation and its trained weights are kept. PyTorch's defaults are redrawn."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from library_support import accuracy, blobs, fit, mlp, starting_members
from support import stored
from torch import nn

import hatchrun
from hatchrun import HatchrunError
from hatchrun.models.initialisation import initialised_by_model, looks_trained
from hatchrun.models.reinit import seeded

X, Y = blobs()
INITIALISERS = [nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_]


def build(initialise=None):
    model = nn.Sequential(*(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()))
    model.append(nn.Linear(32, 3))
    for layer in model[::2] if initialise else []:
        initialise(layer.weight)
    return model


def trained(model, x=X, y=Y):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model


@given(seed=st.integers(0, 10**6), width=st.integers(1, 20))
def test_a_default_initialisation_is_never_taken_for_the_models_own(seed, width):
    with seeded(seed):
        layers = [nn.Linear(3, width), nn.Conv2d(width, 1, 3), nn.Embedding(width, 2, 0)]
        layers += [nn.GRU(1, width), nn.MultiheadAttention(width, 1), nn.BatchNorm1d(width)]
    assert initialised_by_model(nn.ModuleList(layers)) == []


@given(seed=st.integers(0, 10**6), initialise=st.sampled_from(INITIALISERS))
def test_a_usual_initialisation_is_the_models_own_and_not_training(seed, initialise):
    with seeded(seed):
        model = build(initialise)
    own = initialised_by_model(model)
    assert "2.weight" in own and not looks_trained(model, own)


def test_the_first_network_starts_as_given_and_the_others_keep_each_scale():
    torch.manual_seed(0)
    model = mlp()
    nn.init.normal_(model[0].weight, std=30), nn.init.constant_(model[2].bias, -2)
    first, second = starting_members(model, (X, Y))
    (wide,) = starting_members(model, (X, Y), "hatch_b", 1, settings={"method.keep": 0})
    assert wide[0].out_features > 16
    torch.testing.assert_close(first.state_dict(), model.state_dict())
    for fresh in (second, wide, hatchrun.ensemble(model, 1)[0]):
        assert not torch.equal(fresh[0].weight[:16], model[0].weight)
        assert 20 < fresh[0].weight.std() < 40 and (fresh[2].bias == -2).all()


def test_default_weights_and_a_function_give_a_key_that_the_seed_alone_decides(tmp_path):
    def initialised():
        return build(nn.init.kaiming_normal_)

    counts = []
    for model in (build(), build(), initialised, initialised, initialised(), initialised()):
        fit(model, (X, Y), epochs=1, store_dir=tmp_path)
        counts.append(len(stored(tmp_path)))
    assert counts == [1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("model", [build, SimpleNamespace(model=build())])
def test_a_function_gives_different_networks(model):
    builder = model if callable(model) else lambda: model.model
    first, second = starting_members(builder, (X, Y))
    assert not torch.allclose(first[0].weight, second[0].weight, atol=0.01)
    with pytest.raises(HatchrunError, match="no arguments"):
        fit(lambda width: nn.Linear(4, width), (X, Y))


@pytest.mark.parametrize("seed", range(3))
def test_a_model_so_small_that_it_may_be_right_by_luck_still_keeps_its_weights(seed):
    with seeded(seed):
        model = trained(nn.Linear(4, 3))
    assert accuracy(fit(model, (X[:12], Y[:12]), epochs=1), X, Y) > 0.95


def test_a_model_that_knows_the_data_is_hatched(caplog):
    with seeded(0):
        model = trained(mlp())
    ensemble = fit(model, (X[:12], Y[:12]), epochs=1)
    assert accuracy(ensemble, X, Y) > 0.95
    assert "already trained" in caplog.text and "uncalibrated" in caplog.text


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d, nn.LayerNorm])
def test_a_pretrained_model_with_a_new_last_layer_keeps_the_rest(norm, caplog):
    with seeded(0):
        model = trained(nn.Sequential(*build()[:3], norm(32), *build()[3:]))
        model[-1] = nn.Linear(32, 2)
    ensemble = fit(model, (X, X[:, 3] > 0), size=2, epochs=1, lr=1e-12, share="none")
    assert "is pretrained" in caplog.text
    assert ensemble.predict(X, coverage=0.8).sets.shape == (200, 2)  # so samples were held out
    for member in ensemble.members:
        torch.testing.assert_close(list(member[:-1].parameters()), list(model[:-1].parameters()))


def test_a_frozen_backbone_or_a_forward_pass_does_not_make_a_model_pretrained(caplog):
    backbone = trained(nn.Sequential(nn.BatchNorm1d(4), *mlp())).requires_grad_(False)
    model = nn.Sequential(backbone, nn.BatchNorm1d(3), *mlp(inputs=3))
    model(X)
    first, second = starting_members(model, (X, Y))
    assert not torch.allclose(first[2].weight, second[2].weight, atol=0.01)
    assert "trained" not in caplog.text
