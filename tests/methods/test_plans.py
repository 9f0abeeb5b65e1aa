from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import planned, settings_of

from hatchrun import methods
from hatchrun.methods.planner import Planner
from hatchrun.models.inspection import inspect_model
from hatchrun.models.zoo import catalog
from hatchrun.train.problem import Problem
from hatchrun.utils.errors import HatchrunError

SHAPES = {"lenet": (1, 28), "cifar_vgg11": (3, 32), "cifar_resnet18": (3, 32)}


def plan_without_data(*arguments):
    (settings,) = settings_of(*arguments)
    channels, size = SHAPES[settings.task.model]
    model = catalog.build(settings.task.model, 10, channels, size)
    problem = Problem("", model, None, torch.randn(1, channels, size, size), range(45_000), None)
    info = problem.task_info(
        "scratch",
        lambda: problem.layers(settings.task.layers),
        tuning="held out",
    )
    return methods.plan(Planner(settings, info)), problem


def widths(plan):
    return [tuple(member.widths.values()) for member in plan.members]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("task=mnist_lenet", [(7, 17), (8, 18), (9, 19), (10, 20), (11, 21)]),
        ("task=mnist_lenet method=hatch_a ensemble_size=2", [(9, 19)] * 2),
        ("task=mnist_lenet widening=aligned ensemble_size=2", [(16, 32), (32, 48)]),
        ("task=mnist_lenet recipe=fast", [(12 + i, 28 + i, 256, 128) for i in range(5)]),
        (
            "task=mnist_lenet recipe=fast method=hatch_chain",
            [(*x, 256, 128) for x in [(8, 20), (10, 23), (12, 26), (14, 29), (16, 32)]],
        ),
        ("task=cifar_resnet recipe=fast", [(w,) * 3 for w in range(72, 81, 2)]),
        ("task=cifar_vgg", [(66, 130), (68, 132), (70, 134), (72, 136), (74, 138)]),
        ("task=cifar_vgg method=hatch_a ensemble_size=1", [(70, 134)]),
        ("task=cifar_resnet ensemble_size=7", [(w,) * 3 for w in range(66, 80, 2)]),
        ("task=cifar_resnet widening=ladder ensemble_size=10", [(w,) * 3 for w in range(65, 75)]),
        ("task=cifar_resnet widening=ladder method=hatch_a", [(70,) * 3] * 5),
        ("task=cifar_resnet widening=aligned method=hatch_a", [(80,) * 3] * 5),
    ],
)
def test_widths_are_the_papers(typed, expected):
    assert widths(plan_without_data(*typed.split())[0]) == expected


def test_resnet_is_widened_through_its_whole_first_stage():
    plan, problem = plan_without_data("task=cifar_resnet", "method=hatch_a")
    wide = problem.channels.widen(problem.template, plan.members[0].widths)
    assert {m.out_channels for m in wide.layer1.modules() if hasattr(m, "out_channels")} == {70}
    assert wide.conv1.out_channels == wide.layer2[0].conv1.in_channels == 70
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(wide.eval()(x), problem.template.eval()(x))


@pytest.mark.parametrize(
    ("name", "parameters", "multiply_adds"),
    [
        ("lenet", 156 + 2416 + 51_328 + 8256 + 650, 117_600 + 240_000 + 51_200 + 8192 + 640),
        ("cifar_resnet18", 11_173_962, 555_422_720),  # as published for CIFAR's ResNet-18
        ("cifar_vgg11", 9_228_362, 152_769_536),
    ],
)
def test_architectures(name, parameters, multiply_adds):
    channels, size = SHAPES[name]
    found = inspect_model(
        catalog.build(name, 10, channels, size), torch.zeros(2, channels, size, size)
    )
    assert (found.parameters, found.multiply_adds, found.head) == (
        parameters,
        multiply_adds,
        "head",
    )


def test_hatchnets_train_at_half_the_rate_for_three_fifths_of_the_epochs():
    plan, _ = plan_without_data("task=cifar_resnet")
    seednet, member = plan.networks["SeedNet"].training, plan.members[0].training
    assert (seednet.epochs, seednet.lr, seednet.batch_size) == (200, 0.1, 128)
    assert (member.epochs, member.lr, member.batch_size) == (120, 0.05, 128)


@pytest.mark.parametrize(
    ("typed", "size"), [("task=fashion_lenet", 128), ("task=cifar_resnet", 512)]
)
def test_only_long_fast_runs_take_large_batches(typed, size):
    plan, _ = plan_without_data(typed, "recipe=fast")
    assert {network.training.batch_size for network in plan.networks.values()} == {size}


def test_vanilla_the_first_independent_member_and_the_seednet_are_one_network():
    first = {
        next(iter(planned(f"method={method}").plan.networks.values())).key
        for method in ("vanilla", "deep_ens", "hatch_a", "hatch_b")
    }
    assert len(first) == 1


@given(
    st.sampled_from(["deep_ens", "hatch_a", "hatch_b", "snapshot"]),
    st.sampled_from(["paper", "fast"]),
    st.integers(1, 30),
)
def test_a_member_does_not_depend_on_the_ensembles_size(method, recipe, size):
    run = planned(f"method={method}", f"recipe={recipe}", "ensemble_size=31")
    smaller = run.settings.model_copy(update={"ensemble_size": size})
    members = methods.plan(Planner(smaller, run.task.info)).members
    assert members == run.plan.members[:size]
    assert len({member.key for member in members}) == size


@pytest.mark.parametrize("method", sorted(methods.METHODS.keys() - {"laplace", "mimo"}))
def test_every_method_spends_exactly_its_budget(method):
    plan = planned(f"method={method}", "recipe=fast", "budget=0.4", "train.epochs=10").plan
    assert sum(network.training.epochs for network in plan.networks.values()) == pytest.approx(4)


def test_the_independent_control_has_the_hatchnets_widths():
    hatched, control = (planned("recipe=fast", f"method={m}").plan for m in ("hatch_b", "deep_ens"))
    assert widths(hatched) == widths(control)


def test_an_existing_seednet_is_the_papers_network_and_outside_the_budget():
    plan = planned("recipe=fast", "method.seednet=paper", "budget=0.5").plan
    assert plan.existed
    assert plan.networks["SeedNet"] == planned("method=vanilla").plan.members[0]
    assert sum(member.training.epochs for member in plan.members) == pytest.approx(15)


def test_a_model_that_cannot_be_widened_is_refused_with_the_alternative():
    run = planned()
    with pytest.raises(HatchrunError, match="deep_ens"):
        methods.plan(Planner(run.settings, replace(run.task.info, layers=dict)))


def test_the_recipes_noise_falls_once_copies_outnumber_a_layers_own_units():
    def noises(*typed):
        plan, _ = plan_without_data("task=mnist_lenet", "ensemble_size=24", *typed)
        return [plan.members[index].noise for index in (0, 5, 23)]

    assert noises() == [8, 8, 4]  # LeNet's 6 channels, with 1, 6 and 24 copies
    assert noises("method.noise=8") == [8, 8, 8]


def test_mimo_spends_its_budget_in_multiply_adds_and_laplace_adds_one_forward_pass():
    runs = [
        planned(f"method={x}", "recipe=fast", "budget=0.4") for x in ("vanilla", "mimo", "laplace")
    ]
    plain, mimo, laplace = (
        sum(x.training.epochs * run.task.info.multiply_adds(x) for x in run.plan.networks.values())
        for run in runs
    )
    assert (mimo, laplace) == pytest.approx((plain, plain * (12 + 1 / 3) / 12))
