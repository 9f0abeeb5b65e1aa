"""A method from a file of the user's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, image_folder, planned, predictions, stored, table

import hatchrun
from hatchrun.data import load_dataset

EXAMPLE = ROOT / "docs/examples/own_method.py"
SHORT = "train.epochs=1", "ensemble_size=2"
NOISY = "method.name=mine.py:NoisyInputs", *SHORT
HEADER = """
from dataclasses import replace
import torch
from hatchrun.methods import METHODS, Method, Plan
"""
pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def mine(cli):
    return Path(shutil.copy(EXAMPLE, "mine.py"))


def test_the_manuals_example_runs_in_a_sweep(cli, mine):
    manual = (ROOT / "docs/own-method.md").read_text(encoding="utf-8")
    command = "-m method.name=deep_ens,mine.py:NoisyInputs method.sigma=0.1,0.5"
    assert EXAMPLE.read_text() in manual
    assert f"hatchrun {command}" in manual
    printed = cli(*command.split(), *SHORT, "output_dir=out").out
    assert "NoisyInputs ×2 (sigma=0.5, shortened)" in " ".join(printed.split())
    rows = table("out")
    assert list(rows["method"]) == ["deep_ens", "NoisyInputs", "NoisyInputs"]
    assert rows["nll"].nunique() == 3
    mine.unlink()  # it changes only training, so its ensemble opens without it
    assert len(hatchrun.load(next(Path("out").glob("*NoisyInputs*/ensemble")))) == 2


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"], indirect=True)
def test_it_trains_the_same_in_a_new_process(cli, mine, request, start_method):
    Path("random.py").write_text("raise ImportError('this is not the standard module')")
    cli(*NOISY, "ensemble_size=1", "output_dir=here")
    request.getfixturevalue("in_workers")
    printed = cli(*NOISY, "ensemble_size=1", "output_dir=there", "store_dir=other")
    assert "Training in one process" not in printed.err
    np.testing.assert_array_equal(predictions("here")["probs"], predictions("there")["probs"])


@pytest.mark.parametrize("start_method", ["spawn"], indirect=True)
def test_where_no_worker_can_start_the_caller_trains(cli, monkeypatch, in_workers, start_method):
    Path("broken/torch").mkdir(parents=True)
    Path("broken/torch/__init__.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(Path("broken").absolute())
    assert "Training in one process" in cli(*SHORT).err


def test_an_edit_trains_anew_but_a_comment_does_not(cli, mine):
    cli(*NOISY, "output_dir=first")
    mine.write_text("# a remark\n" + mine.read_text())
    cli(*NOISY)
    assert len(stored()) == 2
    mine.write_text(mine.read_text().replace("x + self", "x - self"))  # the same size and second
    cli(*NOISY, "output_dir=edited")
    assert len(stored()) == 4
    assert not np.array_equal(predictions("first")["probs"], predictions("edited")["probs"])


def test_a_subclass_of_a_built_in_method_has_its_source_in_its_key(cli, mine):
    keys = set()
    for factor in (1, 2):
        mine.write_text(f"""{HEADER}
class Mine(METHODS["mc_dropout"]):
    def loss(self, network, loss, x, y):
        return {factor} * loss(network(x), y)
""")
        cli("method.name=mine.py:Mine", "train.epochs=1")
        keys |= set(stored())
    assert len(keys) == 2


def test_one_that_changes_the_network_is_opened_only_with_its_code(cli, mine):
    mine.write_text(f"""{HEADER}
class Sharper(Method):
    settings = {{"factor": 2}}

    def plan(self, planner):
        return Plan([planner.single()])

    def build(self, model, head):
        model.register_forward_hook(lambda _, x, y: self.options["factor"] * y)
        return model
""")
    image_folder(Path("photos"))
    typed = {"task.model": "convnet", "method.factor": 3}
    ensemble = hatchrun.fit("convnet", "photos", "mine.py:Sharper", epochs=1, settings=typed)
    ensemble.save("saved")
    assert "--method FILE.py:Sharper" in cli("predict", "saved", "photos", status=1).err
    assert cli("predict", "saved", "photos", "--method", "mine.py:Sharper").out.count("\n") == 45
    loaded = hatchrun.load("saved", method="mine.py:Sharper")
    assert torch.equal(loaded.predict("photos").probs, ensemble.predict("photos").probs)


def test_members_with_different_parents_count_each_network_once(cli, mine):
    mine.write_text(f"""{HEADER}
class TwoSeedNets(Method):
    def plan(self, planner):
        parents = [planner.independent(index) for index in range(2)]
        hatched = [planner.hatchnet(parents[i % 2], i, planner.widths(i)) for i in range(3)]
        return Plan([*hatched, parents[0]])
""")
    typed = "method.name=mine.py:TwoSeedNets", "train.epochs=1"
    assert [*planned(*typed).plan.networks] == ["SeedNet", *(f"member {i}" for i in range(1, 5))]
    cli(*typed, "output_dir=out")
    assert table("out", "table2")["epochs"].item() == pytest.approx(2 + 3 * 0.6)


@pytest.mark.parametrize(
    ("typed", "code", "message"),
    [
        ("method.sigmo=1", "", "There is no setting method.sigmo. Did you mean method.sigma?"),
        ("method.sigma=high", "", "method.sigma=high is not allowed: it should be a valid number"),
        ("method.name=mine.py:NoisyInput", "", "Did you mean NoisyInputs?"),
        ("method.name=gone.py:Mine", "", "gone.py does not exist"),
        ("method.name=mine.py:randn_like", "", "must be a subclass"),
        ("seed=0", "def (", "SyntaxError"),
        ("seed=0", "NoisyInputs.plan = lambda *_: 1 / 0", "mine.py:16)"),
        ("seed=0", "NoisyInputs.plan = lambda *_: []", "must return a Plan"),
        ("seed=0", "NoisyInputs.plan = lambda _, p: Plan([p.single()] * 2)", "no two may be"),
        ("seed=0", "NoisyInputs.body = lambda *_: None", "samples=..."),
        (
            "seed=0",
            "NoisyInputs.plan = lambda _, p: Plan([p.single()], samples=9)",
            "member_outputs",
        ),
        ("seed=0", "NoisyInputs.build = lambda *_: None", "must return the model"),
        ("method=mine.py:NoisyInputs", "", "typed as method.name=mine.py:NoisyInputs"),
    ],
)
def test_a_mistake_is_named(cli, mine, typed, code, message):
    mine.write_text(mine.read_text() + code)
    assert message in cli(*NOISY, typed, status=1).err


def test_a_built_in_method_takes_no_unknown_setting(cli):
    assert "Did you mean method.noise?" in cli("method.nosie=1", status=1).err


def test_its_loss_need_not_be_the_tasks(cli, mine):
    own = "torch.nn.functional.multi_margin_loss(network"
    mine.write_text("import torch\n" + mine.read_text().replace("loss(network", own))
    cli(*NOISY, "train.epochs=5", "output_dir=out")
    assert table("out")["acc"].item() > 0.5


SAMPLED = f"""{HEADER}
class Sampled(Method):
    def plan(self, planner):
        return Plan([planner.single()], samples=8)

    def draw(self, spec, samples, head):
        return {{"noise": torch.randn(samples, 1, head.out_features)}}

    def member_outputs(self, outputs, head, draws):
        return outputs + 0.5 * draws.get("noise", 0)
"""


def test_a_saved_sampled_ensemble_is_the_one_that_was_scored_or_is_refused(cli, mine):
    mine.write_text(SAMPLED)
    cli("method.name=mine.py:Sampled", *SHORT, "output_dir=out")
    (folder,) = Path("out").glob("*/ensemble")
    mine.write_text(SAMPLED + "unrelated = 1")
    ensemble, pixels = (
        hatchrun.load(folder, method="mine.py:Sampled"),
        load_dataset("digits", Path()).test[:],
    )
    np.testing.assert_allclose(
        ensemble.predict(pixels, calibrated=False).probs, predictions("out")["probs"], atol=1e-5
    )
    mine.write_text(SAMPLED.replace("0.5", "0.7"))
    with pytest.raises(hatchrun.HatchrunError, match="no longer gives"):
        hatchrun.load(folder, method="mine.py:Sampled")


@pytest.mark.parametrize(("share", "shares"), [("auto", False), ("1", True)])
def test_its_loss_gets_the_inputs_unless_a_trunk_is_named(mine, share, shares):
    layers = [torch.nn.Linear(*shape) for shape in ((400, 400), (400, 90), (90, 90), (90, 2))]
    model, x = torch.nn.Sequential(layers[0], torch.nn.Tanh(), *layers[1:]), torch.randn(64, 400)
    for method, expected in (("mine.py:NoisyInputs", shares), ("deep_ens", True)):
        hatchrun.hatch(model, (x, x[:, 0] > 0), 1, 1, method, share=share).save("saved")
        assert Path("saved/trunk.safetensors").exists() == expected
