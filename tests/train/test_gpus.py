"""What can go wrong on a GPU, with stand-ins for one. The graphs' own tests are in kernels/."""

import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from library_support import blobs, fit, mlp
from support import planned
from torch import nn
from training_support import CPU, GPU, PLAIN, first_job, learn, needs_gpu

import hatchrun
from hatchrun.kernels import cuda_graph
from hatchrun.kernels.determinism import deterministic
from hatchrun.models.zoo import catalog
from hatchrun.train import step
from hatchrun.train.job import JobRequest
from hatchrun.train.parallel import device_worker, scheduler, workers
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import MemoryStore, Store
from hatchrun.train.trainer import Trainer
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError, warn_once

GB = 2**30
NO_KERNELS = RuntimeError("CUDA error: no kernel image is available for execution on the device")


@pytest.fixture(autouse=True)
def nothing_said_yet():
    warn_once.cache_clear()


@pytest.fixture
def gpus(monkeypatch):
    """Pretend to have these: each is its free memory, or what using it raises."""

    def pretend(*states):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(states))
        probe = MagicMock(side_effect=lambda gpu: MagicMock(side_effect=[states[gpu.index]])())
        monkeypatch.setattr(machine, "_free_gpu_memory", probe)

    return pretend


def test_a_gpu_without_kernels_gives_way_to_the_cpu(gpus, caplog):
    gpus(NO_KERNELS)
    assert machine.devices("auto") == machine.devices("auto") == [CPU]
    (message,) = caplog.messages
    assert "has no kernels for it. Using the CPU" in message
    with pytest.raises(HatchrunError, match="has no kernels for it"):
        machine.devices("cuda")


def test_full_gpus_are_left_out_and_the_freest_scores(gpus, caplog):
    gpus(GB // 4, RuntimeError("CUDA error: out of memory"), 10 * GB, 70 * GB)
    assert [device.index for device in machine.devices("auto")] == [3, 2]
    assert "cuda:1 cannot be used: it is full. cuda:0 is nearly full" in caplog.text
    assert machine.devices("cuda:0") == [GPU]


def test_a_gpu_that_fills_up_hands_its_networks_to_the_others(monkeypatch, caplog):
    class OnCpu(workers.Worker):
        def __init__(self, device):
            super().__init__(CPU)
            self.device = device

        def statuses(self):
            if self.device.index:
                return super().statuses()
            keys = [request.job.network.key for request in self._requests]
            return [device_worker.JobStatus(key, error="full", out_of_memory=True) for key in keys]

    monkeypatch.setattr(scheduler, "ProcessWorker", OnCpu)
    monkeypatch.setattr(scheduler.Job, "execution", lambda *_: PLAIN)
    run, store = planned("method=deep_ens", "train.epochs=1"), MemoryStore()
    jobs = jobs_of(run.plan, run.task.problem, store)
    assert scheduler.train(jobs, store, [GPU, torch.device("cuda", 1)]) == {}
    assert all(map(store.record, run.plan.members))
    assert "cuda:0 is full" in caplog.text


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_a_librarys_own_lack_of_memory_is_retried(in_one_process, message):
    errors = [RuntimeError(message)]

    def loss(outputs, y):
        if errors and outputs.requires_grad and len(y) > 8:
            raise errors.pop()
        return nn.functional.cross_entropy(outputs, y)

    assert len(fit(mlp(), blobs(), epochs=1, loss=loss)) == 1
    assert not errors


def test_without_streams_no_capture_is_tried(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "default_generators", [MagicMock()])
    monkeypatch.setattr(torch.cuda, "Stream", MagicMock(side_effect=RuntimeError("no stream")))
    assert not any(cuda_graph.runner_for(GPU, True).enabled for _ in range(2))
    (message,) = caplog.messages
    assert "no stream" in message


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failed_compilation_trains_eagerly_and_says_so_once(monkeypatch, caplog, phase):
    def fail(*_):
        raise RuntimeError("no compiler\nat all")

    def compiled(*arguments):
        loss, outputs = fail() if phase == "forward" else step._forward(*arguments)
        loss.register_hook(fail)
        return loss, outputs

    monkeypatch.setattr(step, "_compiled_forward", lambda: compiled)
    job = first_job("train.epochs=1")
    eager, *others = (learn(job, replace(PLAIN, compiled=x)).result()[0] for x in (0, 1, 1))
    torch.testing.assert_close(others, [eager, eager], rtol=0, atol=0)
    assert caplog.messages == ["Training without torch.compile, which failed: no compiler"]


def test_compiling_is_asked_to_be_deterministic(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda _, **options: options)
    monkeypatch.setattr("torch._dynamo.config", SimpleNamespace(accumulated_recompile_limit=1))
    assert step._compiled_forward.__wrapped__()["options"] == {"deterministic": True}


@needs_gpu
def test_a_compiled_network_is_the_same_each_time():
    job, execution = (
        first_job("train.epochs=2", "task.model=convnet"),
        replace(PLAIN, compiled=True),
    )
    found = []
    for _ in range(2):
        torch.compiler.reset()
        with deterministic(GPU, strict=False):
            found.append(learn(job, execution, GPU).result()[0])
    torch.testing.assert_close(*found, rtol=0, atol=0)


class Naming(nn.Sequential):
    def __init__(self, device="cuda"):
        super().__init__(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        self.device = device

    def forward(self, x):
        x = x.to(self.device) + torch.zeros(4, device="cuda:0") + torch.zeros(4).cuda()
        return super().forward(x)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=needs_gpu)])
def test_a_model_that_names_its_device_trains_and_loads(on_gpu, tmp_path):
    torch.manual_seed(0)
    model, x = Naming(None).cuda() if on_gpu else Naming(), torch.randn(300, 4)
    ensemble = hatchrun.fit(model, (x, x[:, 0] > 0), ensemble_size=2, epochs=3)
    assert (ensemble.predict(x).label == (x[:, 0] > 0)).float().mean() > 0.9
    ensemble.save(tmp_path)
    loaded = hatchrun.load(tmp_path, model).predict(x).probs
    torch.testing.assert_close(loaded, ensemble.predict(x).probs, atol=1e-3, rtol=0)
    assert torch.overrides._get_current_function_mode() is None


def test_a_bf16_run_goes_on_in_fp32_where_there_is_none(monkeypatch, tmp_path, caplog):
    job, store = first_job("train.epochs=3", "train.precision=bf16"), Store(tmp_path)
    monkeypatch.setattr("hatchrun.train.job.has_bf16", lambda _: False)
    on_old_gpu = job.execution(GPU, False)
    assert not on_old_gpu.bf16
    with device_worker.restoring_process_state():
        begun = replace(on_old_gpu, bf16=True, pad_to=16)
        first = Trainer(JobRequest(job, begun, {}, store.checkpoint(job.network)), CPU)
        first._save()
        first._saving.result()
    monkeypatch.setattr(scheduler.Job, "execution", lambda *_: on_old_gpu)
    with caplog.at_level(logging.WARNING):
        assert scheduler.train([job], store, [CPU]) == {}
    assert store.record(job.network).execution["bf16"] is False
    assert "goes on in fp32" in caplog.text


@pytest.mark.parametrize(
    ("name", "size"), [("vit_b_16", 224), ("vit_b_16.IMAGENET1K_SWAG_E2E_V1", 384)]
)
def test_a_vision_transformer_is_built_for_its_weights_size(name, size):
    with torch.device("meta"):
        assert catalog.build(name, 2, 3, 0).image_size == catalog.preprocessing(name).size == size
