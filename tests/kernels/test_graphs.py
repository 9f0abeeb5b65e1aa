"""CUDA graphs' logic without a GPU: a step's operations are recorded on the CPU and replayed."""

import gc
import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_support import GPU, PLAIN, first_job, learn, needs_gpu

from hatchrun.kernels import graphs
from hatchrun.methods import Method
from hatchrun.train import trainer
from hatchrun.utils.errors import warn_once

READS = torch.ops.aten._local_scalar_dense.default
ELSEWHERE = {"steps": 0}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        """As in a graph, each operation reads and writes the tensors that it did at first."""
        for func, args, kwargs, result in self.calls:
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            for old, new in pairs:
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class RecordingRunner(graphs.GraphRunner):
    generator = torch.default_generator
    replays = 0

    def run(self, step, x, y):
        self.step = step
        super().run(step, x, y)

    def capture(self, step):
        assert not gc.isenabled()
        # A capture runs no kernel, so undo what recording did.
        before = [(x, x.clone()) for x in self.step.written()]
        with torch.random.fork_rng([]), Recording() as recording:
            step()
        for tensor, value in before:
            tensor.copy_(value)

        def replay():
            self.replays += 1
            recording.replay()

        return replay

    def synchronises(self, step):
        with Recording() as recording:
            step()
        return any(call[0] is READS for call in recording.calls)


class Stateless(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 10))
        self.steps, self.generator = 0, random.Random(0)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        return super().forward((self.change(x) if self.training else x).flatten(1))

    def change(self, x):
        return x


class Counting(Stateless):
    def change(self, x):
        self.steps += 1
        return x * (2 if self.steps > 30 else 1)  # long after the replay has been checked


class CountingInItsClass(Stateless):
    total = 0

    def change(self, x):
        type(self).total += 1
        return x


class CountingUnseen(Stateless):
    def change(self, x):
        ELSEWHERE["steps"] += 1
        return x * (1 + ELSEWHERE["steps"] % 2)


class OwnGenerator(Stateless):
    def change(self, x):
        return x * self.generator.random()


class Drawing(Stateless):
    def change(self, x):
        return x * random.random()


class Rebinding(Stateless):
    def change(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean()
        return x - self.mean


class Reading(Stateless):
    def change(self, x):
        return x * (1 if x.mean().item() > 0 else 2)


class Scaled(Stateless):
    def change(self, x):
        return x * (1 + self.steps)


class EachEpoch(Method):
    def collect(self, network, batches, progress):
        network.steps += 1


def job_of(kind, **changes):
    job = first_job("train.epochs=2", "train.mixup=0.2", **changes)
    torch.manual_seed(0)
    ELSEWHERE["steps"], model = 0, kind()
    return replace(job, problem=replace(job.problem, template=model, build=lambda _: model))


@pytest.fixture
def train(monkeypatch):
    """Trains with a runner, and checks that the weights are those of eager training."""
    warn_once.cache_clear()

    def with_runner(kind, runner, **changes):
        eager = learn(job_of(kind, **changes), PLAIN).result()[0]
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "runner_for", lambda *_: runner)
            found = learn(job_of(kind, **changes), PLAIN).result()[0]
        torch.testing.assert_close(found, eager, rtol=0, atol=0)
        return runner

    return with_runner


def test_a_replayed_network_is_the_eager_one(train, caplog):
    runner = train(Stateless, RecordingRunner(True))
    assert runner.replays == runner.steps - graphs.WARM_UP
    assert not caplog.messages


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Counting, "state in Python"),
        (CountingInItsClass, "state in Python"),
        (OwnGenerator, "state in Python"),
        (Rebinding, "state in Python"),
        (CountingUnseen, "replay differs"),
        (Drawing, "random numbers"),
        (Reading, "waits for the GPU"),
    ],
)
def test_a_model_that_a_replay_would_freeze_trains_eagerly(train, caplog, kind, reason):
    for _ in range(2):
        assert train(kind, RecordingRunner(True)).replay is None
    (message,) = caplog.messages
    assert reason in message


def test_without_the_checks_the_stand_in_does_freeze_a_model(train, monkeypatch):
    monkeypatch.setattr(graphs, "_python_state", lambda *_: "the same")
    with pytest.raises(AssertionError, match="not equal"):
        train(Counting, RecordingRunner(True))


def test_a_change_between_epochs_ends_the_replay(train, caplog):
    assert train(Scaled, RecordingRunner(True), method=EachEpoch()).replays
    assert "between epochs" in caplog.text


@pytest.mark.parametrize(
    "error", [RuntimeError("not permitted"), torch.OutOfMemoryError("out of memory")]
)
@pytest.mark.parametrize("failing", ["capture", "replay"])
def test_a_failure_loses_no_step(train, caplog, failing, error):
    class Failing(RecordingRunner):
        def capture(self, step):
            if failing == "capture":
                raise error
            real = super().capture(step)

            def replay():
                if self.replays > 10:
                    raise error
                real()

            return replay

    assert train(Stateless, Failing(True)).replay is None
    assert len(caplog.messages) == 1
    assert gc.isenabled()


def test_graphs_can_be_turned_off(train, caplog, cli, monkeypatch, no_figures, in_one_process):
    assert train(Stateless, RecordingRunner(False)).replays == 0
    assert not caplog.messages
    asked = []
    monkeypatch.setattr(trainer, "runner_for", lambda _, x: asked.append(x) or graphs.StepRunner())
    cli("method=vanilla", "train.epochs=1", "train.cuda_graph=false")
    assert asked == [False]


@needs_gpu
@pytest.mark.parametrize("kind", [Stateless, Counting, OwnGenerator, Rebinding, CountingUnseen])
def test_on_a_gpu_only_a_stateless_model_is_replayed(kind):
    assert bool(learn(job_of(kind), PLAIN, GPU).runner.replay) == (kind is Stateless)
