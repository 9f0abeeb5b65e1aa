"""BatchEnsemble, MIMO and SWAG against torch-uncertainty's, and Laplace against laplace-torch's."""

import copy
import math
from dataclasses import replace

import laplace
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import planned
from torch import nn
from torch.nn.functional import cross_entropy
from torch_uncertainty.layers import BatchConv2d, BatchLinear
from torch_uncertainty.methods import SWAG
from torch_uncertainty.models.mlp import mimo_mlp
from training_support import trained

import hatchrun
from hatchrun import methods
from hatchrun.methods import Planner, swag
from hatchrun.methods.batch_ensemble import BatchEnsemble
from hatchrun.methods.laplace import Laplace
from hatchrun.methods.mimo import Mimo
from hatchrun.train.initial import load_network

RIVALS = ["batch_ensemble", "mimo", "swag", "laplace"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(inputs=4, outputs=3, **options):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs, **options))


def members_of(method, network, x, head=None, draws=None):
    outputs = method.body(network.eval(), head)(x)[None]
    return method.member_outputs(outputs, head and network.get_submodule(head), draws or {})


@given(st.integers(1, 4), st.integers(1, 5))
def test_batch_ensemble_is_torch_uncertaintys_in_prediction_and_training(members, count):
    method = BatchEnsemble({"members": members, "spread": 0.5, "outputs": 3})
    ours = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
    theirs = nn.Sequential(BatchConv2d(2, 4, 3, members), *ours[1:3], BatchLinear(16, 3, members))
    method.build(ours, "3")
    for own, other in ((ours[0], theirs[0]), (ours[3], theirs[3])):
        nn.init.normal_(own.member_biases)
        own.output_factors.data.abs_()
        next(other.children()).weight = own.weight
        other.r_group, other.s_group = own.input_factors, own.output_factors
        other.bias.data = own.member_biases + own.output_factors * own.bias
    x = torch.randn(count, 2, 4, 4)
    expected = theirs(x.repeat(members, 1, 1, 1)).view(members, count, 3)
    torch.testing.assert_close(members_of(method, ours, x), expected)
    torch.testing.assert_close(ours(x), expected[0])
    rows = torch.arange(count)
    torch.testing.assert_close(ours.train()(x), expected[rows % members, rows])


@pytest.mark.parametrize(("repetition", "rotated"), [(0, 0), (0.5, 4)])
def test_mimo_is_torch_uncertaintys_in_prediction_and_training(repetition, rotated):
    method = Mimo({"members": 3, "first": "0", "outputs": 3, "input_repetition": repetition})
    ours, theirs = method.build(mlp(), "2"), mimo_mlp(4, 3, [16], num_estimators=3)
    theirs.layers[0].load_state_dict(ours[0].state_dict())
    theirs.final_layer.load_state_dict(ours[2].state_dict())
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    expected = theirs.eval()(x).view(3, 8, 3)
    torch.testing.assert_close(members_of(method, ours, x, "2"), expected)
    torch.testing.assert_close(ours(x), expected[0])
    rows = torch.arange(8)
    rows = torch.cat([torch.cat([rows[:rotated], rows[rotated:].roll(i)]) for i in range(3)])
    loss = method.loss(ours.train(), cross_entropy, x, y)
    torch.testing.assert_close(loss, cross_entropy(theirs.train()(x[rows]), y[rows]))


def test_swag_draws_from_torch_uncertaintys_gaussian():
    model, collect = nn.Linear(3, 1, bias=False), swag._Collect()
    theirs = SWAG(model, cycle_start=0, cycle_length=1, scale=0.5, num_estimators=0)
    ours = collect.build(copy.deepcopy(model), None)
    for epoch in range(1, swag.SNAPSHOTS + 1):
        model.weight.data = ours.weight.data = 2 + torch.randn(1, 1) + 0.5 * torch.randn(1, 3)
        theirs.update_wrapper(epoch)
        collect.collect(ours, [], 0)
    draw = swag.Swag({"variance_scale": 0.5})
    own = torch.cat([draw.build(copy.deepcopy(ours), None).weight for _ in range(1500)])
    other = torch.cat([theirs.sample(0.5).weight for _ in range(1500)])
    torch.testing.assert_close(own.mean(0), other.mean(0), atol=0.15, rtol=0)
    # Its deviations are from the running mean, which makes them a little smaller.
    assert (own.T.cov() - other.T.cov()).norm() < 0.2 * other.T.cov().norm()


def test_swags_members_differ_and_have_their_own_batchnorm_statistics():
    run = planned("method=swag", "task.model=convnet", "train.epochs=2", "ensemble_size=2")
    store, problem = trained(run), run.task.problem
    assert store.weights(run.plan.networks["swag"])["swag_count"] == swag.SNAPSHOTS
    one, other = (load_network(problem, spec, store.weights(spec)) for spec in run.plan.members)
    assert not torch.equal(one.conv3.weight, other.conv3.weight)
    refitted = copy.deepcopy(one)
    torch.optim.swa_utils.update_bn(problem.train.batches(torch.randperm(1280), 64), refitted)
    torch.testing.assert_close(one.bn5.running_var, refitted.bn5.running_var, rtol=0.1, atol=0)


def fitted_laplace(prior):
    model, x = mlp(bias=False).double(), torch.randn(200, 4).double()
    model[2].weight.data *= 5
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, model(x).argmax(1)), 50)
    method = Laplace({"prior_precision": prior})
    network = method.build(copy.deepcopy(model), "2")
    with torch.no_grad():
        method.collect(network, loader, 1)
    theirs = laplace.Laplace(
        model, "classification", "last_layer", "kron", prior_precision=prior or 1
    )
    theirs.fit(loader)
    return method, network, theirs, x[:5]


def test_laplaces_logits_have_laplace_torchs_mean_and_covariance():
    method, network, theirs, x = fitted_laplace(2.0)
    # These draws have the identity as their covariance exactly.
    noise = math.sqrt(3) * torch.cat([torch.eye(3), -torch.eye(3)]).double()
    logits = members_of(method, network, x, "2", {"noise": noise})
    mean, covariance = theirs._glm_predictive_distribution(x)
    torch.testing.assert_close(logits.mean(0), mean)
    found = torch.stack([each.T.cov(correction=0) for each in logits.unbind(1)])
    torch.testing.assert_close(found, covariance, rtol=1e-4, atol=1e-6)


def test_without_held_out_data_laplaces_prior_has_the_highest_marginal_likelihood():
    _, network, theirs, _ = fitted_laplace(None)
    lower, found, higher = (
        theirs.log_marginal_likelihood(network[2].prior * f) for f in (0.95, 1, 1.05)
    )
    assert found > max(lower, higher)


@pytest.mark.parametrize("method", RIVALS[:3])
def test_a_regression_on_a_table_keeps_its_units(method, tmp_path):
    x = torch.randn(600, 4) * torch.tensor([1e3, 1, 1e-2, 5]) + 50
    y = 7e4 + (x[:, :1] + 500 * x[:, 1:2]) * torch.tensor([1.0, -0.01])
    ensemble = hatchrun.fit(lambda: mlp(4, 2), (x, y), method, 2, 30)
    ensemble.save(tmp_path)
    mean = hatchrun.load(tmp_path).predict(x).mean
    assert torch.equal(mean, ensemble.predict(x).mean)
    assert all(
        ((each - y).square().mean(0).sqrt() < 0.3 * y.std(0)).all()
        for each in (mean, ensemble.members[0](x))
    )


def table_in_odd_units():
    torch.manual_seed(0)
    z = torch.randn(600, 3)
    return z, z * torch.tensor([12, 9000, 1]) + torch.tensor([45, 50_000, 0])


@pytest.mark.parametrize("method", ["batch_ensemble", "laplace", "mc_dropout", "swag"])
@pytest.mark.parametrize(
    "model", [nn.Linear(3, 2), lambda: nn.Linear(3, 2), nn.Sequential(nn.Linear(3, 2))]
)
def test_a_single_layer_gives_the_same_in_any_units(method, model, tmp_path):
    z, x = table_in_odd_units()
    plain, odd = (hatchrun.fit(model, (each, z[:, 0] > z[:, 1]), method, 2, 3) for each in (z, x))
    odd.save(tmp_path)
    found = hatchrun.load(tmp_path).predict(x, calibrated=False).probs
    torch.testing.assert_close(found, plain.predict(z, calibrated=False).probs, rtol=0, atol=0.01)


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("method", ["batch_ensemble", "mimo", "deep_ens"])
def test_a_member_keeps_its_units_in_another_ensemble(method, regression):
    z, x = table_in_odd_units()
    y = 100 * z[:, :1] + 5000 if regression else z[:, 0] > z[:, 1]
    model = nn.Sequential(nn.Linear(3, 8, bias=False), *mlp(8, 2 - regression))  # so a hook scales
    member = hatchrun.fit(model, (x, y), method, 2, 10).members[0]
    with torch.no_grad():
        vars(member).pop("hatchrun_holds_members", None)  # which `from_members` would refuse
        found = hatchrun.Ensemble.from_members([member], (x, y)).member_outputs(x)[0]
        torch.testing.assert_close(found, member(x))


@pytest.mark.parametrize("share", ["auto", "none"])
def test_a_member_keeps_its_units_when_it_is_hatched(share, tmp_path):
    z, x = table_in_odd_units()
    y, model = (
        z[:, 0] > z[:, 1],
        nn.Sequential(nn.Linear(3, 64, bias=False), *mlp(64, 16), *mlp(16, 2)),
    )
    member = hatchrun.fit(model, (x, y), "vanilla", epochs=10).members[0]
    hatchrun.hatch(member, (x, y), 2, 1, share=share).save(tmp_path)
    assert (hatchrun.load(tmp_path).predict(x).label == y).float().mean() > 0.95


@pytest.mark.parametrize("method", ["batch_ensemble", "swag", "laplace"])
@pytest.mark.parametrize("share", ["none", "1"])
def test_it_starts_from_a_trained_model(method, share, tmp_path):
    x = torch.randn(900, 4) + 3
    data, held_out = (x[:600], x[:600, 0] > 3), (x[600:], x[600:, 0] > 3)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), *mlp(16, 2))
    model = hatchrun.fit(model, data, "vanilla").members[0]
    hatchrun.hatch(model, data, 2, 3, method, validation_data=held_out, share=share).save(tmp_path)
    assert (hatchrun.load(tmp_path).predict(held_out[0]).label == held_out[1]).float().mean() > 0.9


class Skipping(nn.Sequential):
    def forward(self, x):
        return self[2](self[0](x).relu() + x.repeat(1, 4))


class TimeFirst(nn.Sequential):
    def forward(self, x):
        return self[2](self[0](x.expand(5, -1, -1)).mean(0))


@pytest.mark.parametrize(
    ("method", "build", "classes", "reason"),
    [
        ("batch_ensemble", lambda: TimeFirst(*mlp()), True, "batch as its first axis"),
        ("mimo", lambda: Skipping(*mlp()), True, "pass once through 0"),
        ("mimo", lambda: TimeFirst(*mlp()), True, "batch as its first axis"),
        ("mimo", lambda: nn.Linear(4, 3), True, "another Linear"),
        ("mimo", lambda: nn.Sequential(*mlp(), nn.Tanh()), True, "last operation is a Linear"),
        ("laplace", lambda: nn.Sequential(*mlp(), nn.Tanh()), True, "last operation is a Linear"),
        (
            "laplace",
            lambda: nn.Sequential(nn.Linear(4, 9000), nn.Linear(9000, 3)),
            True,
            "at most 8,192",
        ),
        ("laplace", lambda: mlp(outputs=1), False, "needs a classifier"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_with_the_reason(method, build, classes, reason):
    x = torch.randn(100, 4)
    with pytest.raises(hatchrun.HatchrunError, match=reason):
        hatchrun.fit(build, (x, torch.arange(100) % 3 if classes else x[:, 0]), method)


def test_mimo_refuses_trained_weights():
    x = torch.randn(100, 4)
    with pytest.raises(hatchrun.HatchrunError, match="ruin trained weights"):
        hatchrun.hatch(mlp(), (x, torch.arange(100) % 3), method="mimo")


@pytest.mark.parametrize("method", ["laplace", "swag"])
def test_on_pretrained_weights_the_single_network_is_the_tuned_one(method):
    run = planned(f"method={method}", "recipe=fast")
    info = replace(run.planner.info, weights="pretrained", has_head=True)
    plan = methods.plan(Planner(run.settings, info))
    assert plan.single.parent.role == "probe"
    assert plan.single.training.optimizer == "adamw" and plan.single not in plan.members
