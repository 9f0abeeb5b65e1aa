"""Damage, failure and scale."""

import json
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from support import stored, table
from torch import nn

import hatchrun
from hatchrun import HatchrunError
from hatchrun.data.batches import ArraySource
from hatchrun.experiment import evaluate, pipeline
from hatchrun.train import problem
from hatchrun.train.store import Store
from hatchrun.train.trainer import Trainer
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


def test_the_members_that_finished_outlive_one_that_diverges(monkeypatch):
    def advance(self, original=Trainer.advance):
        if self.job.network.index == 1:
            self.train_step.total_loss += torch.nan
        original(self)

    monkeypatch.setattr(Trainer, "advance", advance)
    with pytest.raises(HatchrunError, match=r"member 2.*NaN.*lower lr.*`ensemble`") as caught:
        fit()
    assert len(caught.value.ensemble) == 2
    assert caught.value.ensemble.predict(X, coverage=0.8).sets.any(1).all()


def test_a_path_in_a_library_error_stays_as_it_is():
    def loss(outputs, y):
        if torch.is_grad_enabled() and len(y) > 8:
            raise FileNotFoundError("/data/train.csv")
        return nn.functional.cross_entropy(outputs, y)

    with pytest.raises(HatchrunError, match=r"/data/train\.csv"):
        fit(loss=loss)


def test_a_run_is_written_before_the_rest_of_its_sweep_trains(cli, monkeypatch):
    written = []

    def advance(self, original=Trainer.advance):
        written.append(len(list(Path("o").glob("*/run.json"))))
        original(self)

    monkeypatch.setattr(Trainer, "advance", advance)
    cli("-m", "method=vanilla", "train.epochs=1", "seed=0,1,2", "output_dir=o")
    assert set(written) == {0, 1, 2}


def test_scoring_takes_smaller_batches_when_memory_runs_out(cli, monkeypatch):
    typed = ("-m", "method=vanilla", "train.epochs=1", "seed=0,1")
    cli(*typed, "output_dir=plenty", "store_dir=a")

    def step(self, spec, module, original=evaluate.Evaluator._step):
        def limited(x):
            if len(x) > (40 if spec.seed == 0 else 0):
                raise MemoryError
            return original(self, spec, module)(x)

        return limited

    monkeypatch.setattr(evaluate.Evaluator, "_step", step)
    assert "seed1" in cli(*typed, "output_dir=short", "store_dir=b", status=1).err
    (plenty,) = Path("plenty").glob("*seed0*/run.json")
    expected = json.loads(plenty.read_text())["scores"]["nll"]
    assert table("short").nll.item() == pytest.approx(expected, rel=1e-5)


def test_emptying_the_store_spares_a_running_command(cli, monkeypatch):
    cli("method=vanilla", "train.epochs=1", "seed=7")

    def finish_run(*arguments, original=pipeline.finish_run):
        other = Store(Path("outputs/store"))
        assert sum(other.remove(entry.key) for entry in other.entries()) == 1
        return original(*arguments)

    monkeypatch.setattr(pipeline, "finish_run", finish_run)
    cli("train.epochs=1", "ensemble_size=2", "output_dir=o")
    assert len(stored()) == 3
    assert "Removed 3" in cli("store", "remove", "--all").out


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
