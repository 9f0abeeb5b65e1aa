"""Members that are hatched from one another, and when they are the default."""

from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import manifest, planned, table
from torch import nn
from training_support import CPU, trained

import hatchrun
from hatchrun.methods.widths import Layer, member_widths
from hatchrun.settings import Widening
from hatchrun.train.initial import load_network, starting_model
from hatchrun.train.job import Job

CHAIN = "method=hatch_chain", "recipe=fast"


def test_it_splits_in_two_after_the_third_member():
    members = planned(*CHAIN, "ensemble_size=7").plan.members
    assert [x.parent and members.index(x.parent) for x in members] == [None, 0, 1, 2, 2, 3, 4]
    assert planned(*CHAIN, "ensemble_size=4").plan.members == members[:4]


@pytest.mark.parametrize(
    ("typed", "threads"),
    [
        ("task.model=digitnet", [1] * 5),
        ("task.model=convnet train.batch_size=64", [2, 2, 2, 1, 1]),
        ("task.model=cifar_resnet18 train.batch_size=128", [8, 8, 8, 4, 4]),
    ],
)
def test_the_cores_go_to_the_members_that_train_at_once(monkeypatch, typed, threads):
    monkeypatch.setattr("hatchrun.train.job.cores", lambda: 8)
    run = planned(*CHAIN, "task.layers=[conv1]", *typed.split())
    jobs = (Job(member, run.task.problem, "") for member in run.plan.members)
    assert [job.execution(CPU, False).threads for job in jobs] == threads


@pytest.mark.parametrize(
    ("typed", "first", "later", "rate"),
    [
        ("budget=0.1", 2.2, 0.45, 0.39),
        ("budget=0.3", 4, 2, 0.82),
        ("budget=1", 8, 8, 1),
        ("budget=1 task.flip=true", 16, 6, 0.71),
    ],
)
def test_a_short_budget_goes_to_the_first_member(typed, first, later, rate):
    start, *rest = (
        x.training for x in planned(*CHAIN, "train.epochs=40", *typed.split()).plan.members
    )
    assert [x.epochs for x in (start, *rest)] == [first, *[later] * 4]
    assert [x.lr / start.lr for x in rest] == pytest.approx([rate] * 4)


def test_its_members_spend_the_whole_budget(cli, no_figures):
    assert cli(*CHAIN, "budget=0.5", "output_dir=out").out.count("from member 3") == 2
    assert table("out", "table2")["relative_cost"].item() == pytest.approx(0.5)
    assert table("out")["acc"].item() > 0.95


def test_a_member_that_keeps_all_starts_as_the_widened_one_before():
    run = planned(*CHAIN, "method.keep=1", "method.noise=0", "budget=0.2", "ensemble_size=2")
    (first, second), problem, store = run.plan.members, run.task.problem, trained(run)

    def load(spec):
        return load_network(problem, spec, store.weights(spec)).eval()

    hatched, x = starting_model(problem, second, load), torch.randn(4, 1, 8, 8)
    assert problem.template.conv1.out_channels < first.widths["conv1"] < len(hatched.conv1.weight)
    torch.testing.assert_close(hatched(x), load(first)(x))


@given(st.integers(1, 300), st.integers(1, 4), st.integers(1, 32), st.integers(1, 8))
def test_widths_never_fall_and_reach_those_of_ensemble_b(blocks, unit, lift, multiple):
    widening, layers = Widening(lift=lift, multiple=multiple), {"a": Layer(blocks * unit, unit)}
    widths = [member_widths(widening, layers, i, gradual=True)["a"] for i in range(7)]
    assert all(a <= b and b % unit == 0 for a, b in pairwise([blocks * unit, *widths]))
    assert widths[4:] == [member_widths(widening, layers, i)["a"] for i in range(4, 7)]


def test_widths_that_fall_are_refused_before_training(cli):
    Path("falling.yaml").write_text("widths:\n  conv1: [12, 10]\n")
    printed = cli(*CHAIN, "widening=falling.yaml", "ensemble_size=2", status=1)
    assert "cannot be narrower" in printed.err and "conv1 is 12 wide" in printed.err


@pytest.mark.parametrize("share", ["none", "1"])
def test_it_can_start_from_a_trained_model(share):
    x = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
    data, sizes = (x, (x[:, 0] > 0).long()), [(4, 16), (16, 16), (16, 2)]
    layers = [part for size in sizes for part in (nn.Linear(*size), nn.ReLU())]
    seednet = hatchrun.fit(nn.Sequential(*layers[:-1]), data, "vanilla").members[0]
    ensemble = hatchrun.hatch(seednet, data, 5, 1, "hatch_chain", share=share)
    assert (ensemble.predict(x).label == data[1]).float().mean() > 0.95


@pytest.mark.parametrize(
    ("typed", "keep"),
    [
        ("train.member_epochs=3", 0.81),
        ("train.epochs=20 budget=1", 0.73),
        ("train.member_epochs=8 task.flip=true", 0.9),
        ("method.keep=0.3", 0.3),
    ],
)
def test_longer_members_keep_less(typed, keep):
    run = planned(*CHAIN, *typed.split())
    assert {member.keep for member in run.plan.members[1:]} == {keep}
    assert (run.defaults | run.identity)["method.keep"] == keep
    assert ("method.keep" in run.changed) == ("method.keep" in typed)


@pytest.mark.parametrize(
    ("typed", "method"),
    [
        ("seed=0", "hatch_chain"),
        ("method.share=none", "hatch_chain"),
        ("method.models=[digitnet,convnet]", "hatch_chain"),
        ("recipe.scratch.chain_from=5000", "hatch_b"),
        ("method.share=relu1 task.layers=[conv2]", "hatch_b"),
        ("method.seednet=paper", "hatch_b"),
        ("validation=folds", "hatch_b"),
        ("method=hatch_b", "hatch_b"),
    ],
)
def test_it_is_the_default_from_scratch_on_enough_data(typed, method):
    run = planned("recipe=fast", "recipe.scratch.chain_from=1000", *typed.split())
    assert run.settings.method.name == method


@pytest.mark.parametrize(
    ("layer", "count", "method"),
    [
        (nn.Conv1d(4, 8, 1), 6000, "hatch_chain"),
        (nn.Conv1d(4, 8, 1), 5000, "hatch_b"),  # of which a tenth is held out
        (nn.Sequential(nn.Flatten(), nn.Linear(4, 8)), 6000, "hatch_b"),
    ],
)
def test_it_is_the_librarys_default_too(tmp_path, layer, count, method):
    x = torch.randn(count, 4, 1, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(layer, nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))
    hatchrun.fit(model, (x, x[:, 0, 0] > 0), ensemble_size=2, epochs=1).save(tmp_path)
    assert manifest(tmp_path)["method"] == method
