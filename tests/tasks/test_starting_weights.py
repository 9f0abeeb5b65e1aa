"""A model's own initialisation and its trained weights are kept. PyTorch's defaults are redrawn."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from library_support import accuracy, blobs, fit, mlp, task_of
from torch import nn

import hatchrun
from hatchrun import HatchrunError
from hatchrun.methods import NetworkSpec
from hatchrun.models.initialisation import initialised_by_model, looks_trained
from hatchrun.models.reinit import seeded
from hatchrun.train.initial import starting_model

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
    model = mlp()
    nn.init.normal_(model[0].weight, std=30), nn.init.constant_(model[2].bias, -2)
    problem = task_of(model, (X, Y)).problem
    first, second, wide = (
        starting_model(problem, NetworkSpec("", "independent", index, 0, None, **more), None)
        for index, more in ((0, {}), (1, {}), (1, {"widths": {"0": 20}, "keep": 0}))
    )
    torch.testing.assert_close(first.state_dict(), model.state_dict())
    for fresh in (second, wide, hatchrun.ensemble(model, 1)[0]):
        assert not torch.equal(fresh[0].weight[:16], model[0].weight)
        assert 20 < fresh[0].weight.std() < 40 and (fresh[2].bias == -2).all()


def test_default_weights_and_a_function_give_a_key_that_the_seed_alone_decides():
    def own():
        return build(nn.init.kaiming_normal_)

    keys = [
        task_of(model, (X, Y), store_dir="store").problem.key
        for model in (build(), build(), own, own, own(), own())
    ]
    assert keys[0] == keys[1] and keys[2] == keys[3] and len(set(keys)) == 4


@pytest.mark.parametrize("model", [build, SimpleNamespace(model=build())])
def test_a_function_gives_different_networks(model):
    builder = model if callable(model) else lambda: model.model
    problem = task_of(builder, (X, Y)).problem
    assert not torch.equal(problem.build(1)[0].weight, problem.build(2)[0].weight)
    with pytest.raises(HatchrunError, match="no arguments"):
        task_of(lambda width: nn.Linear(4, width), (X, Y))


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
def test_a_pretrained_model_with_a_new_last_layer_keeps_the_rest(norm):
    with seeded(0):
        model = trained(nn.Sequential(*build()[:3], norm(32), *build()[3:]))
        model[-1] = nn.Linear(32, 2)
    task = task_of(model, (X, X[:, 3] > 0))
    assert task.info.weights == "pretrained" and task.conformal
    torch.testing.assert_close(task.problem.build(1)[:-1].state_dict(), model[:-1].state_dict())


def test_a_frozen_backbone_or_a_forward_pass_does_not_make_a_model_pretrained():
    backbone = trained(nn.Sequential(nn.BatchNorm1d(4), *mlp())).requires_grad_(False)
    model = nn.Sequential(backbone, nn.BatchNorm1d(3), *mlp(inputs=3))
    model(X)
    assert task_of(model, (X, Y)).info.weights == "scratch"
