import copy
import multiprocessing
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from library_support import blobs, fit, mlp
from support import ROOT, planned
from torch import nn
from torchvision.transforms.v2 import functional as vision
from training_support import CPU, GPU, PLAIN, first_job, learn, needs_gpu, textbook_losses, trained

from hatchrun.data.batches import augment
from hatchrun.methods import Method
from hatchrun.methods.mc_dropout import MCDropout
from hatchrun.train.initial import load_network, starting_model
from hatchrun.train.job import Job, JobRequest
from hatchrun.train.optim import Optimiser, orthogonalise, rate_at
from hatchrun.train.parallel import device_worker, scheduler
from hatchrun.train.parallel.progress import PendingJob, seconds_left
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import MemoryStore, Store
from hatchrun.train.trainer import Trainer
from hatchrun.utils.machine import cores


@pytest.mark.parametrize("model", ["digitnet", "convnet"])
@pytest.mark.parametrize(
    ("changes", "device", "tolerance"),
    [
        ({}, CPU, 0.01),
        ({"pad_to": 16, "pad_all": True}, CPU, 0.01),
        ({"bf16": True}, CPU, 0.03),
        pytest.param({"compiled": True}, CPU, 0.01, marks=pytest.mark.full),
        pytest.param({}, GPU, 0.05, marks=needs_gpu),
        pytest.param({"bf16": True, "pad_to": 16, "pad_all": True}, GPU, 0.1, marks=needs_gpu),
        pytest.param({"bf16": True, "compiled": True}, GPU, 0.1, marks=needs_gpu),
    ],
)
def test_each_fast_path_follows_the_plain_loss_curve(model, changes, device, tolerance):
    # At a higher rate, rounding alone can move the curve by a tenth.
    typed = ["train.epochs=3", "train.lr=0.005", f"task.model={model}"]
    job = first_job(*typed, widths={"conv1": 35}, keep=0.0)
    trainer = learn(job, replace(PLAIN, **changes), device)
    weights, record = trainer.result()
    losses = [row["loss"] for row in record.history]
    assert losses == pytest.approx(list(textbook_losses(job)), rel=tolerance)
    assert losses[-1] < losses[0]
    assert len(weights["conv1.weight"]) == 35
    assert trainer.train_step.model.conv1.out_channels == (48 if "pad_to" in changes else 35)
    assert device == CPU or trainer.runner.replay


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_network_with_dropout_gets_a_graph(compiled):
    job = first_job("train.epochs=1", method=MCDropout({"dropout": 0.5}))
    assert learn(job, replace(PLAIN, compiled=compiled), GPU).runner.replay


def test_compiled_networks_keep_their_dropout_and_leave_workers_possible():
    """In a process of its own, since compiling leaves threads behind."""
    script = """
import torch
from training_support import *
from hatchrun.methods.mc_dropout import MCDropout, Method
torch.compile = lambda f, real=torch.compile, **_: real(f, backend="eager", dynamic=False)
jobs = [first_job("train.epochs=2", method=m) for m in (Method(), MCDropout({"dropout": 0.5}))]
for compiled in True, False:
    print(*(learn(job, replace(PLAIN, compiled=compiled)).history[1]["loss"] for job in jobs))
scheduler.MIN_PROCESS_WORK = 0
assert scheduler.train(jobs, MemoryStore(), [CPU]) == {}
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests")
    compiled, plain = np.loadtxt(printed.splitlines())
    assert compiled == pytest.approx(plain, rel=1e-4)
    assert plain[0] != pytest.approx(plain[1], rel=0.01)


def test_a_checkpoint_from_more_threads_goes_on_with_as_many(monkeypatch, tmp_path, in_workers):
    job, store = first_job("train.epochs=3"), Store(tmp_path)
    with device_worker.restoring_process_state():
        begun = Trainer(
            JobRequest(job, replace(PLAIN, threads=2), {}, store.checkpoint(job.network)), CPU
        )
        begun._save()
        begun._saving.result()
    monkeypatch.setattr("hatchrun.train.job.cores", lambda: 2)
    assert scheduler.train([job], store, [CPU]) == {}
    assert store.record(job.network).execution["threads"] == 2


def test_networks_on_one_device_divide_its_time_by_their_work():
    def trainer(work, warming_up=False):
        return SimpleNamespace(
            job=SimpleNamespace(step_work=work), runner=SimpleNamespace(warming_up=warming_up)
        )

    assert device_worker._fractions([trainer(1), trainer(3)]) == [0.25, 0.75]
    assert device_worker._fractions([trainer(1, warming_up=True), trainer(3)]) == [1, 0]


def test_padding_stays_zero_under_muon():
    job = first_job("recipe=fast", "train.epochs=2")
    padded = learn(job, replace(PLAIN, pad_to=64, pad_all=True)).train_step.model
    width = job.network.widths["conv2"]
    assert padded.conv2.weight[:width].any()
    assert not padded.conv2.weight[width:].any()


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (16, 16, 1, 1), (32, 8, 1, 1)])
def test_muon_takes_torchs_steps(shape):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(shape[1], shape[0], shape[2], bias=False))
    theirs = nn.Parameter(ours[0].weight.detach().flatten(1).clone())
    start, training = theirs.detach().clone(), first_job("recipe=fast").training
    optimiser = Optimiser(ours, training, {"0": ours[0].weight.shape}, torch.bfloat16)
    optimiser.rate.fill_(0.04)
    muon = torch.optim.Muon([theirs], 0.04, training.weight_decay, training.momentum, ns_steps=3)
    for _ in range(5):
        theirs.grad = torch.randn_like(theirs)
        ours[0].weight.grad = theirs.grad.view(shape).clone()
        optimiser.step()
        muon.step()
    assert (ours[0].weight.flatten(1) - theirs).norm() < 0.02 * (theirs - start).norm()


@given(st.integers(1, 12), st.integers(1, 60), st.integers(0, 1000))
def test_orthogonalising_applies_its_polynomial_to_each_singular_value(rows, columns, seed):
    random = torch.Generator().manual_seed(seed)
    matrix = torch.randn(rows, columns, generator=random) * torch.logspace(0, -4, rows)[:, None]
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = (left * values @ right).float()
    torch.testing.assert_close(orthogonalise(matrix, torch.float32), expected, atol=1e-4, rtol=0)


def test_adamw_takes_torchs_steps():
    ours = nn.Linear(4, 3)
    theirs = copy.deepcopy(ours)
    training = replace(first_job().training, optimizer="adamw", weight_decay=0.5)
    optimiser = Optimiser(ours, training, {}, torch.float32)
    optimiser.rate.fill_(0.01)
    groups = [{"params": theirs.weight, "weight_decay": 0.5}, {"params": theirs.bias}]
    adamw = torch.optim.AdamW(groups, 0.01, weight_decay=0)
    for x in torch.randn(5, 8, 4):
        for model, each in ((ours, optimiser), (theirs, adamw)):
            model.zero_grad()
            model(x).square().sum().backward()
            each.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_schedules():
    paper, fast = first_job().training, first_job("recipe=fast").training
    rates = [rate_at(paper, step, 200) / paper.lr for step in (0, 89, 90, 134, 135, 179, 180)]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01, 0.001])
    rates = [rate_at(fast, step, 200) / fast.lr for step in (0, 9, 10, 105, 200)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0])


@given(st.integers(0, 4), st.integers(0, 2**32 - 1))
def test_batched_augmentation_is_torchvisions(padding, seed):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (5, 6, 7, 3), generator=generator, dtype=torch.uint8)
    offsets = torch.randint(2 * padding + 1, (5, 2), generator=generator)
    flips = torch.rand(5, generator=generator) < 0.5
    results = augment(pixels, offsets, flips, padding)
    for image, (top, left), flip, result in zip(pixels, offsets, flips, results, strict=True):
        expected = vision.crop(vision.pad(image.permute(2, 0, 1), [padding]), top, left, 6, 7)
        assert torch.equal(result.permute(2, 0, 1), expected.flip(2) if flip else expected)


def test_only_training_batches_are_augmented_and_anew_for_each_seed():
    source = planned("task.flip=true", "task.crop=0.125").task.problem.train
    plain, again, one, other = (
        next(source.batches(torch.arange(64), 64, seed))[0] for seed in (None, None, 0, 1)
    )
    assert torch.equal(plain, again)
    assert not torch.equal(one, plain)
    assert not torch.equal(one, other)


def test_a_last_batch_of_one_image_does_not_reach_batchnorm():
    job = first_job("task.model=convnet", "train.epochs=1", "train.batch_size=647")
    assert len(job.problem.train) % 647 == 1
    assert learn(job, PLAIN).step == 3


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=needs_gpu)])
@pytest.mark.parametrize("method", ["hatch_b", "mc_dropout"])
def test_a_network_does_not_depend_on_what_trains_beside_it(monkeypatch, request, method, device):
    run = planned(f"method={method}", "train.epochs=2", "ensemble_size=1", "task.flip=true")
    alone = trained(run, [device], workers=1).weights(run.plan.members[0])

    request.getfixturevalue("in_workers")
    monkeypatch.setattr(device_worker, "TIME_SLICE", 0.005)
    store, jobs = MemoryStore(), []
    for seed in (1, 0):
        other = planned(f"method={method}", "train.epochs=2", f"seed={seed}", "task.flip=true")
        jobs += jobs_of(other.plan, other.task.problem, store)
    assert scheduler.train(jobs, store, [device]) == {}
    torch.testing.assert_close(store.weights(run.plan.members[0]), alone, rtol=0, atol=0)


def test_without_noise_a_hatchnet_starts_as_its_seednet():
    run = planned("task.model=convnet", "train.epochs=1", "method.noise=0", "ensemble_size=1")
    member, problem = run.plan.members[0], run.task.problem
    seednet = load_network(problem, member.parent, trained(run).weights(member.parent)).eval()
    hatched = starting_model(problem, member, lambda _: copy.deepcopy(seednet))
    x = torch.randn(4, 1, 8, 8)
    assert hatched.conv1.out_channels > seednet.conv1.out_channels
    torch.testing.assert_close(hatched(x), seednet(x))


@pytest.mark.parametrize(
    ("typed", "separate"), [("seed=0", True), ("recipe=fast", True), ("method.noise=0", False)]
)
def test_copies_separate_under_the_defaults(typed, separate):
    run = planned("train.epochs=2", "ensemble_size=1", typed)
    filters = trained(run).weights(run.plan.members[0])["conv1.weight"].flatten(1)
    assert (torch.pdist(filters).min() > 0.1 * filters.norm(dim=1).mean()) == separate


def test_match_stops_at_the_seednets_accuracy_but_not_before_the_first_drop():
    run = planned("method.stop=match", "train.epochs=10", "ensemble_size=3")
    store = trained(run)
    target = store.record(run.plan.networks["SeedNet"]).history[-1]["val_acc"]
    records = [store.record(member) for member in run.plan.members]
    for record in records:
        matched = [r["epoch"] for r in record.history if r["val_acc"] >= target and r["epoch"] > 4]
        assert record.epochs == (matched or [10])[0] == record.history[-1]["epoch"]
    assert min(record.epochs for record in records) < 10


def test_a_snapshot_goes_on_from_the_one_before():
    run = planned("method=snapshot", "recipe=fast", "train.epochs=5", "ensemble_size=2")
    (first, second), problem = run.plan.members, run.task.problem
    weights = trained(run).weights(first)
    needed = {first.key: safetensors.torch.save(weights)}
    order = JobRequest(Job(second, problem, ""), PLAIN, needed, None)
    torch.testing.assert_close(dict(Trainer(order, CPU).model.state_dict()), weights)


def run_log(folder):
    return "".join(file.read_text() for file in folder.glob("*/run.log"))


def fit_with(step, size, workers, folder):
    """An ensemble whose loss calls `step` whenever a worker trains."""

    def loss(outputs, y):
        if multiprocessing.parent_process() and len(y) > 8:
            step()
        return nn.functional.cross_entropy(outputs, y)

    options = {"loss": loss, "workers": workers, "output_dir": folder}
    return fit(mlp(), blobs(), size=size, epochs=1, **options)


needs_two_cores = pytest.mark.skipif(cores() < 2, reason="needs two cores")


@needs_two_cores
@pytest.mark.usefixtures("in_workers", "forked_workers", "no_figures")
def test_fewer_train_at_once_when_memory_runs_out(tmp_path):
    def room_for_one():
        if "1 at a time" not in run_log(tmp_path):
            torch.empty(2**60, dtype=torch.uint8)

    assert len(fit_with(room_for_one, 3, 3, tmp_path)) == 3
    assert re.findall(r"(\d) at a time", run_log(tmp_path))[:2] == ["2", "1"]


@needs_two_cores
@pytest.mark.usefixtures("in_workers", "forked_workers", "no_figures")
def test_workers_come_back_after_memory_ran_out_once(tmp_path):
    def fail_once():
        with suppress(FileExistsError):
            (tmp_path / "failed").touch(exist_ok=False)
            raise MemoryError

    fit_with(fail_once, 6, 2, tmp_path / "out")
    _, afterwards = run_log(tmp_path / "out").split("1 at a time")
    events = re.findall("starts|trained in", afterwards)
    # Counting back from the end, when nothing is training.
    running = np.cumsum([-1 if event == "starts" else 1 for event in reversed(events)])
    assert running.max() == 2


def test_a_network_too_large_to_train_alone_fails_with_the_remedy():
    class Greedy(Method):
        def loss(self, network, loss, x, y):
            return torch.empty(2**60, dtype=torch.uint8)

    job = first_job("train.epochs=1", method=Greedy())
    (message,) = scheduler.train([job], MemoryStore(), [CPU]).values()
    assert "memory" in message
    assert "train.batch_size" in message


def test_the_estimate_covers_networks_that_have_not_started():
    run = planned("train.epochs=10", "ensemble_size=4")
    queue = [
        PendingJob(job, PLAIN, True) for job in jobs_of(run.plan, run.task.problem, MemoryStore())
    ]
    for member in queue[1:]:
        member.after = queue[:1]
    assert seconds_left(queue, 2) is None
    queue[0].note(1, 9.0)
    queue[0].note(21, 29.0)  # a second a step, and 21 steps an epoch
    assert seconds_left(queue, 2) == pytest.approx(21 * (9 + 4 * 6 / 2))


def test_normalised_muon_is_for_large_sets_and_keeps_rows_at_norm_one():
    typed = "recipe=fast", "train.epochs=2", "recipe.normalised.min_images=1000"
    assert not first_job(*typed).training.normalised  # digitnet has no BatchNorm
    assert not first_job(*typed[:2], "task.model=convnet").training.normalised
    job = first_job(*typed, "task.model=convnet")
    weights, record = learn(job, replace(PLAIN, pad_to=48, pad_all=True)).result()
    assert weights["conv3.weight"].flatten(1).square().sum(1).mean() == pytest.approx(1, abs=0.02)
    assert record.history[-1]["val_acc"] > 0.5


def test_adamw_from_scratch_has_its_own_rate():
    job = first_job("recipe=fast", "recipe.optimizer=adamw", "train.epochs=20")
    assert job.training.lr < 0.01
    assert learn(job, PLAIN).history[-1]["val_acc"] > 0.9


@pytest.mark.parametrize("ruin", [-1e3, float("nan")])
def test_a_hatchnet_that_diverges_starts_again_with_smaller_steps(tmp_path, ruin):
    job = first_job("train.epochs=7", "recipe.clip=100", noise=1.0)
    tight = learn(first_job("train.epochs=7", "recipe.clip=10", noise=1.0), PLAIN).result()
    request = JobRequest(job, PLAIN, {}, tmp_path / "checkpoint")
    with device_worker.restoring_process_state():
        trainer = Trainer(request, CPU)
        trainer.train_step.model.fc1.bias.data.fill_(ruin)
        while not (trainer.lost_epochs and trainer.step == job.epoch_steps):
            trainer.advance()
        trainer._save()
        trainer._saving.result()
        trainer = Trainer(request, CPU)
        while not trainer.finished:
            trainer.advance()
    weights, record = trainer.result()
    torch.testing.assert_close(weights, tight[0], rtol=0, atol=0)
    assert record.epochs == 7 + (5 if ruin < 0 else 1)  # a collapse shows after 100 steps
