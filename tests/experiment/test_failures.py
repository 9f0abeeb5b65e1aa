"""Damage, failure and scale."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from support import Guarded, finish, image_folder, start, stored, table
from torch import nn

import hatchrun
from hatchrun import HatchrunError
from hatchrun.data.batches import ArraySource
from hatchrun.methods import Method, Plan
from hatchrun.train import problem
from hatchrun.utils import machine

pytestmark = pytest.mark.usefixtures("no_figures")
X = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
DATA = X, X.argmax(1)


def fit(**options):
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 3))
    return hatchrun.fit(model, DATA, **{"ensemble_size": 3, "epochs": 2} | options)


@pytest.mark.parametrize("field", ["temperature", "format_version"])
def test_a_changed_manifest_is_refused(tmp_path, field):
    fit().save(tmp_path)
    values = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(values, indent=4, sort_keys=True))
    assert len(hatchrun.load(tmp_path)) == 3
    (values if field in values else values["calibration"])[field] = 1
    (tmp_path / "manifest.json").write_text(json.dumps(values))
    with pytest.raises(HatchrunError, match="checksum"):
        hatchrun.load(tmp_path)


class SecondDiverges(Method):
    def plan(self, planner):
        first, second, third = (plan := planner.hatched(range(3))).members
        return replace(plan, members=[first, replace(second, method=self), third])

    def loss(self, network, loss, x, y):
        return loss(network(x), y) * torch.nan


def test_the_members_that_finished_outlive_one_that_diverges():
    with pytest.raises(HatchrunError, match=r"member 2.*NaN.*lower lr.*`ensemble`") as caught:
        fit(method=f"{__name__}:SecondDiverges", validation=60)
    assert len(caught.value.ensemble) == 2
    sets = caught.value.ensemble.predict(X, coverage=0.8).sets
    assert sets[range(200), DATA[1]].float().mean() > 0.7 and not sets.all()


def test_a_path_in_a_library_error_stays_as_it_is():
    def loss(outputs, y):
        if torch.is_grad_enabled() and len(y) > 8:
            raise FileNotFoundError("/data/train.csv")
        return nn.functional.cross_entropy(outputs, y)

    with pytest.raises(HatchrunError, match=r"/data/train\.csv"):
        fit(loss=loss)


class CountsFinishedRuns(Method):
    def plan(self, planner):
        return Plan([planner.single()])

    def collect(self, network, batches, progress):
        with Path("counts").open("a") as file:
            print(len(list(Path("o").glob("*/run.json"))), file=file)


def test_a_run_is_written_before_the_rest_of_its_sweep_trains(cli, in_one_process):
    method = f"method.name={__name__}:CountsFinishedRuns"
    cli("-m", method, "train.epochs=1", "seed=0,1,2", "output_dir=o")
    assert Path("counts").read_text().split() == ["0", "1", "2"]


class ShortOfMemory(Guarded):
    settings: ClassVar = {"room": 0}  # the most inputs that it can score at once

    def guard(self, x):
        if len(x) > self.options["room"]:
            Path(f"ran-out-{self.options['room']}").touch()
            raise MemoryError
        return x


def test_scoring_takes_smaller_batches_when_memory_runs_out(cli):
    typed = f"method.name={__name__}:ShortOfMemory", "method.room=0,40,9999", "train.epochs=1"
    assert "Scoring it failed" in cli("-m", *typed, "output_dir=o", status=1).err
    assert {file.name for file in Path().glob("ran-out-*")} == {"ran-out-0", "ran-out-40"}
    nll = table("o").set_index("method.room").nll
    assert sorted(nll.index) == [40, 9999]
    assert nll[40] == pytest.approx(nll[9999], rel=1e-5)


class Wraps(Guarded):
    def body(self, network, head):
        return nn.Sequential(network)


class Raises(Guarded):
    def guard(self, x):
        raise KeyError("mine")


@pytest.mark.parametrize("shift", ["false", "true"])
def test_any_error_in_finishing_a_run_fails_that_run_alone(cli, shift):
    methods = f"method.name={__name__}:Raises,{__name__}:Wraps,vanilla"
    typed = "train.epochs=1", "task.subset=200", f"shift={shift}", "output_dir=o"
    assert "KeyError: 'mine' (" in cli("-m", methods, *typed, status=1).err
    assert "vanilla" in set(table("o").method)
    assert "mine" in next(Path("o").glob("*Raises*/run.log")).read_text()


def test_a_probe_that_fails_does_not_end_the_sweep(cli, small_backbone, monkeypatch):
    monkeypatch.setattr("hatchrun.train.probe_jobs.fit_probes", lambda *_, **__: 1 / 0)
    image_folder(Path("photos"), size=28)
    typed = "task=folder", "task.path=photos", "task.image_size=28", "ensemble_size=2"
    sweep = "-m", "task.model=dinov2,convnet", "train.epochs=1", "output_dir=o"
    assert "ZeroDivisionError" in cli(*typed, *sweep, status=1).err
    assert len(table("o")) == 1


class EmptiesTheStore(Guarded):
    """Once its network is trained and is being scored, another command empties the store."""

    def guard(self, x):
        if not Path("removed").exists():
            Path("removed").write_text(finish(start("store", "remove", "--all", cwd="."))[0])
        return x


def test_emptying_the_store_spares_a_running_command(cli):
    cli("method=vanilla", "train.epochs=1", "seed=7")
    before = stored()
    cli(f"method.name={__name__}:EmptiesTheStore", "train.epochs=1", "output_dir=o")
    assert "Removed 1" in Path("removed").read_text() and "Left 1" in Path("removed").read_text()
    assert len(stored()) == 1 and stored().keys() != before.keys()
    assert "Removed 1" in cli("store", "remove", "--all").out


def test_a_containers_limits_are_respected(tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib reads this as it reads a cgroup's quota
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    limit = machine.free_memory() // 2
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    assert machine.cores() == 1
    assert machine.free_memory() < limit


@pytest.mark.parametrize("room", [1000, 10**9])
def test_tensors_go_through_shared_memory_only_if_there_is_room(monkeypatch, room):
    monkeypatch.setattr(problem, "shared_memory", lambda: room)
    source = ArraySource(X.clone(), DATA[1].clone())
    sent = ForkingPickler.dumps(problem.Problem("", nn.Identity(), None, X[:1], source, None))
    assert torch.equal(pickle.loads(sent).train.inputs, X)
    assert source.inputs.is_shared() == (room > X.nbytes)


def test_public_modules_are_attributes_of_the_package():
    code = "import hatchrun as h; h.widening.pad, h.runfolder.FinishedRun, h.methods.Method"
    subprocess.run([sys.executable, "-c", code], check=True)
