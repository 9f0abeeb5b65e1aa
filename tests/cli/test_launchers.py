import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, finish, predictions, start, stored, table, wait_for

SWEEP = ("-m", "method=vanilla,hatch_a,hatch_b", "ensemble_size=2", "output_dir=o")
# Training repeats bit for bit, so a network that is trained twice writes its lines twice.
RECORDING = """
import hashlib
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, num_classes))

    def forward(self, x):
        outputs = super().forward(x)
        if self.training and len(x) > 3:
            with open("steps", "a") as file:
                file.write(hashlib.sha256(outputs.detach().numpy()).hexdigest() + "\\n")
        return outputs
"""


def test_joblib_jobs_share_a_seednet_and_report_their_failures(cli, tmp_path, no_figures):
    Path("net.py").write_text(RECORDING)
    job = "task.model=net.py:Net", "task.layers=null", "train.epochs=3", "method.noise=1"
    sweep = (*SWEEP, *job, "train.lr=0.05,1e20")
    _, err = finish(start(*sweep, "hydra/launcher=joblib", cwd=tmp_path), status=1)
    assert err.count("hatchrun: ") == 3
    assert sorted(table("o").method) == ["hatch_a", "hatch_b", "vanilla"]
    assert len(stored()) == 5
    in_the_sweep = Counter(Path("steps").read_text().split())

    Path("steps").unlink()
    cli("ensemble_size=2", *job, "store_dir=s", "output_dir=alone")
    _, *steps = Path("steps").read_text().split()  # the jobs that diverge take the first one too
    assert {in_the_sweep[step] for step in steps} == {1}
    (shared,) = [file.parent.name for file in tmp_path.glob("o/*hatch_b*/run.json")]
    np.testing.assert_array_equal(predictions("o", shared)["probs"], predictions("alone")["probs"])


def test_slurm_is_asked_for_where_there_is_none(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sbatch" in cli("hydra/launcher=submitit_slurm", status=1).err


@pytest.fixture
def slurm(monkeypatch):
    if os.geteuid() != 0 or not shutil.which("sbatch"):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    with tempfile.TemporaryDirectory() as folder:  # short, since a socket's path must be
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        try:
            subprocess.run([ROOT / "scripts/local-slurm", "start", folder], check=True)
            yield
        finally:
            subprocess.run([ROOT / "scripts/local-slurm", "stop", folder], check=True)


@pytest.mark.full
def test_a_slurm_job_requeues_at_its_time_limit_and_resumes(cli, tmp_path, slurm, no_figures):
    job = ("train.epochs=400", "recipe.hatch_epochs=0.02")
    process = start(*SWEEP, *job, "hydra/launcher=submitit_slurm", cwd=tmp_path)
    wait_for(lambda: list(tmp_path.glob("outputs/store/*/checkpoint.safetensors")))
    # The warning that Slurm sends shortly before a time limit.
    running = ["squeue", "--noheader", "--states=RUNNING", "--format=%A"]
    ids = subprocess.check_output(running, text=True).split()
    subprocess.run(["scancel", "--signal=USR2", *ids], check=True)
    finish(process, patience=600)

    assert "Requeued job" in "".join(f.read_text() for f in tmp_path.glob("o/.jobs/**/*.out"))
    assert " resumes" in "".join(file.read_text() for file in tmp_path.glob("o/*/run.log"))
    assert len(table("o")) == 3
    assert len(stored()) == 5
    cli(*job, "ensemble_size=2", "store_dir=s", "output_dir=alone")
    on_slurm = predictions("o", "*hatch_b*")["probs"]
    np.testing.assert_array_equal(on_slurm, predictions("alone")["probs"])
