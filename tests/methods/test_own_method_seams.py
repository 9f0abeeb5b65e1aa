"""A user's methods whose networks depend on several others, and what their steps cost."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, planned, predictions, stored, table
from torch import nn

import hatchrun

SHORT = "recipe=fast", "budget=0.5", "ensemble_size=2"
HEADER = """
from dataclasses import replace
import copy, torch
from hatchrun.methods import Method, Plan
"""
pytestmark = pytest.mark.usefixtures("no_figures")


def example(name):
    file = ROOT / f"docs/examples/{name}.py"
    assert file.read_text() in (ROOT / "docs/own-method.md").read_text(encoding="utf-8")
    return shutil.copy(file, "mine.py")


def costs(folder="out"):
    return table(folder, "table2").set_index("method")


def test_members_that_train_together_cost_as_many_and_open_without_the_code(cli):
    example("together")
    cli("-m", "method.name=deep_ens,mine.py:MutualLearning", *SHORT, "output_dir=out")
    for column in ("relative_cost", "relative_multiply_adds", "prediction_parameters"):
        found = costs()[column]
        assert found["MutualLearning"] == pytest.approx(found["deep_ens"], rel=0.01), column
    assert table("out")["acc"].min() > 0.93 and table("out", "table3")["mean_jsd"].min() > 0
    Path("mine.py").unlink()
    assert len(hatchrun.load(next(Path("out").glob("*Mutual*/ensemble"))).members) == 2


def test_with_separate_losses_the_first_peer_trains_as_it_would_alone(cli):
    """Only the order of the batches and the clipping are common to the peers."""
    Path("mine.py").write_text(f"""{HEADER}
class Apart(Method):
    def plan(self, planner):
        seednet, _ = planner.seednet()
        peers = [planner.hatchnet(seednet, i, planner.widths(i)) for i in range(planner.size)]
        return planner.together(peers, self)

    def loss(self, networks, loss, x, y):
        return sum(loss(network(x), y) for network in networks)
""")
    typed = "method.name=mine.py:Apart", "recipe=fast", "budget=0.1", "recipe.clip=null"
    for size in (1, 2):
        cli(*typed, f"ensemble_size={size}", f"output_dir={size}")
    alone, first = (hatchrun.load(next(Path(x).glob("*/ensemble"))).members[0] for x in "12")
    torch.testing.assert_close(first.state_dict(), alone.state_dict())


def test_a_student_learns_from_its_teachers_and_pays_for_them(cli):
    example("distillation")
    cli("-m", "method.name=deep_ens,mine.py:Distilled", *SHORT, "output_dir=out")
    assert len(stored()) == 3  # the teachers are the Deep Ensemble's members
    ensemble, student = predictions("out", "*deep_ens*"), predictions("out", "*Distilled*")
    assert np.mean(ensemble["probs"].argmax(1) == student["probs"].argmax(1)) > 0.95
    # A step also runs two teachers forward, each at about a third of the student's own cost.
    own = costs()["relative_cost"]["Distilled"] - costs()["relative_cost"]["deep_ens"]
    assert own == pytest.approx(0.1 * (1 + 2 / 3), rel=0.15)


def test_a_student_is_trained_again_if_a_teacher_changes(cli):
    example("distillation")
    students = [
        planned("method.name=mine.py:Distilled", *SHORT[:2], f"ensemble_size={size}").plan
        for size in (2, 3)
    ]
    assert [*students[0].networks] == ["teacher 1", "teacher 2", "member 1"]
    assert students[0].members[0].key != students[1].members[0].key


@pytest.mark.parametrize("name", ["together:MutualLearning", "distillation:Distilled"])
def test_the_examples_run_in_the_library_and_in_workers(cli, in_workers, name):
    file, title = name.split(":")
    x = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    y, model = (x[:, 0] > 0).long(), nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    ensemble = hatchrun.fit(model, (x, y), f"{example(file)}:{title}", 2)
    assert (ensemble.predict(x).label == y).float().mean() > 0.9


@pytest.mark.parametrize(
    ("body", "cost"),
    [
        ("loss(network(x), y)", 1),
        ("sum(loss(network(x + i), y) for i in range(3))", 3),
        ("loss(network(x[::2]), y[::2])", 0.5),
    ],
)
def test_the_cost_is_that_of_the_step_that_runs(cli, body, cost):
    Path("mine.py").write_text(f"""{HEADER}
class Mine(Method):
    def plan(self, planner):
        return Plan([planner.single()])

    def loss(self, network, loss, x, y):
        return {body}
""")
    cli("method.name=mine.py:Mine", "train.epochs=1", "output_dir=out")
    assert costs()["relative_multiply_adds"].item() == pytest.approx(cost, rel=0.03)


REGRESSIONS = """
class Squares(Method):
    def plan(self, planner):
        return Plan([planner.independent(0)])

    def loss(self, network, loss, x, y):
        return (network(x) - y).square().mean()

class Student(Method):
    def plan(self, planner):
        teacher = planner.independent(0)
        return Plan([replace(teacher, role="student", teachers=[teacher])])

    def loss(self, network, loss, x, y):
        return loss(network(x), self.teachers[0](x))
"""


@pytest.mark.parametrize("title", ["Squares", "Student"])
@pytest.mark.parametrize(("shift", "scale", "shape"), [(1000, 200, (-1,)), (0, 3, (-1, 1))])
def test_a_regressions_targets_are_like_its_outputs(cli, title, shift, scale, shape):
    Path("mine.py").write_text(HEADER + REGRESSIONS)
    x = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
    y = (shift + scale * x[:, 0]).view(shape)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    ensemble = hatchrun.fit(
        model, (x[:500], y[:500]), f"mine.py:{title}", test_data=(x[500:], y[500:])
    )
    assert ensemble.scores["rmse"] < 0.2 * scale


def test_held_out_data_does_not_reach_batchnorms_statistics(cli):
    Path("mine.py").write_text(f"""{HEADER}
class Looks(Method):
    def plan(self, planner):
        return Plan([planner.single()])

    def tune(self, network, batches):
        for x, _ in batches:
            network(x)
""")
    typed = "task.model=convnet", "train.epochs=1", "task.subset=300"
    cli("-m", "method.name=vanilla,mine.py:Looks", *typed, "output_dir=out")
    plain, looked = (predictions("out", f"*{name}*")["probs"] for name in ("vanilla", "Looks"))
    np.testing.assert_allclose(looked, plain, atol=1e-3)
