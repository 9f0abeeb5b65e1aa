"""Real commands, stopped in every way that a machine stops them."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import finish, predictions, table, wait_for

from hatchrun.train import trainer
from hatchrun.utils import checksummed

# Dropout, BatchNorm, augmentation and both optimisers all have state that a resumed run needs.
JOB = ("method=mc_dropout", "recipe=fast", "task.model=convnet", "task.flip=true", "task.crop=0.2")
JOB += ("train.epochs=8", "method.samples=8", "output_dir=o")
EAGER = """
import hatchrun.cli, hatchrun.report.figures.charts, hatchrun.train.trainer, signal, torch
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
torch.set_num_threads(1)  # as in the tests' own process, since threads change how scoring rounds
hatchrun.train.trainer.SAVE_EVERY = 0
hatchrun.report.figures.charts.draw = lambda *_: []
hatchrun.cli.main()
"""

pytestmark = pytest.mark.usefixtures("no_figures")


def begin(folder):
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", EAGER, *JOB]
    return psutil.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True)


def checkpoints(folder=Path()):
    return list(folder.glob("outputs/store/*/checkpoint.safetensors"))


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    finish(begin(folder))
    return folder / "o"


def assert_same(uninterrupted):
    np.testing.assert_array_equal(predictions("o")["probs"], predictions(uninterrupted)["probs"])
    ours, theirs = (table(next(x.glob("digits*")), "history") for x in (Path("o"), uninterrupted))
    assert ours.drop(columns="seconds").equals(theirs.drop(columns="seconds"))
    assert not checkpoints()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_the_same_command_carries_on_bit_for_bit(cli, tmp_path, uninterrupted, stop, status):
    process = begin(tmp_path)
    wait_for(checkpoints)
    workers = process.children(recursive=True)
    process.send_signal(stop)
    finish(process, status)
    assert workers
    wait_for(lambda: all(map(is_gone, workers)))

    saved = checksummed.peek(checkpoints()[0])
    assert "to resume" in cli(*JOB).out
    assert_same(uninterrupted)
    kept = table(next(Path("o").glob("digits*")), "history").seconds[0]
    assert kept == pytest.approx(saved["history"][0]["seconds"])  # so it was not trained again


def test_a_dead_worker_is_replaced(cli, tmp_path, uninterrupted):
    process = begin(tmp_path)
    wait_for(checkpoints)
    process.children(recursive=True)[-1].kill()
    assert "worker died" in finish(process)[1]
    assert_same(uninterrupted)


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("victim", ["checkpoint", "network", "outputs", "member", "table1"])
def test_a_full_disk_is_explained_and_loses_nothing(cli, monkeypatch, uninterrupted, victim):
    def write_half(path, content, write=Path.write_bytes):
        if path.name.startswith(f".{victim}"):
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as full:
        full.setattr(trainer, "SAVE_EVERY", 0)
        full.setattr(Path, "write_bytes", write_half)
        finishes = victim in ("network", "outputs")  # what the store cannot take stays in memory
        assert "No space left" in cli(*JOB, status=int(not finishes)).err
    assert "damaged" not in cli(*JOB).err
    assert_same(uninterrupted)
    assert not list(Path().glob("**/*.draft"))


def test_a_damaged_checkpoint_is_named_and_not_used(cli, tmp_path, uninterrupted):
    process = begin(tmp_path)
    (file,) = wait_for(checkpoints)
    process.terminate()
    finish(process, 143)
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert f"{file} is damaged" in cli(*JOB).err
    assert_same(uninterrupted)
