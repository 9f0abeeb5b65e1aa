"""The whole pipeline on a GPU: a real one if there is one, and otherwise the simulated one."""

import os
import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from simulated_gpu import simulated_gpu
from sklearn.datasets import load_digits
from support import ROOT, image_folder, table
from torch import nn
from torch.nn import functional
from training_support import GPU, PLAIN, first_job, learn

import hatchrun
from hatchrun.data.batches import ArraySource
from hatchrun.methods import METHODS
from hatchrun.tasks.trunk.activations import TrunkSource
from hatchrun.utils.errors import warn_once

pytestmark = pytest.mark.usefixtures("no_figures")
DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images / 16).float()[:, None], torch.tensor(DIGITS.target)
TRAIN, TEST = (X[:600], Y[:600]), (X[600:900], Y[600:900])


@pytest.fixture
def gpu():
    warn_once.cache_clear()
    with nullcontext() if torch.cuda.is_available() else simulated_gpu():
        yield


def convnet(*middle):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), *middle, nn.Flatten()),
        *(nn.Linear(288, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: functional.cross_entropy(x[None], x[:1].long(), torch.ones(3)),
    ],
)
def test_the_gpu_refuses_what_cuda_refuses(gpu, mistake):
    mistake(torch.zeros(3))
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
        mistake(torch.zeros(3, device="cuda"))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_as_a_graph_and_predicts_the_same_on_a_cpu(
    gpu, method, tmp_path, caplog
):
    ensemble = hatchrun.fit(convnet(), TRAIN, method, 2, 3, test_data=TEST)
    assert ensemble.device == GPU
    assert "CUDA" not in caplog.text
    assert ensemble.scores["acc"] > 0.75
    probs = ensemble.predict(TEST[0], coverage=0.8).probs
    nll = hatchrun.metrics.nll(probs, TEST[1])
    assert ensemble.scores["calibrated_nll"] == pytest.approx(nll, abs=1e-5)
    ensemble.save(tmp_path)
    on_cpu = hatchrun.load(tmp_path).predict(TEST[0]).probs
    torch.testing.assert_close(on_cpu, probs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["together.py:MutualLearning", "distillation.py:Distilled"])
def test_peers_and_teachers_are_on_the_device(gpu, name, caplog):
    ensemble = hatchrun.fit(convnet(), TRAIN, f"{ROOT}/docs/examples/{name}", 2, 3, test_data=TEST)
    assert "CUDA" not in caplog.text
    assert ensemble.scores["acc"] > 0.75


@pytest.mark.parametrize("flip", [False, True])  # with flips, the trunk runs for each batch
def test_the_photo_default_reports_what_a_cpu_predicts(gpu, cli, small_backbone, flip):
    image_folder(Path("photos"), (50, 50, 40), size=32)
    typed = ["task=folder", "task.path=photos", "task.image_size=28", "ensemble_size=2"]
    printed = cli(*typed, f"task.flip={flip}", "budget=0.3", "output_dir=o")
    assert "Device: cuda:0" in printed.out
    assert "dinov2, pretrained" in printed.out
    assert "CUDA" not in printed.err
    assert table("o").acc.item() > 0.9
    (run,) = (file.parent for file in Path("o").glob("*/run.json"))
    scored = table(run, "predictions")
    found = hatchrun.load(run / "ensemble").predict([Path("photos", x) for x in scored.path])
    np.testing.assert_allclose(found.confidence, scored.confidence, atol=1e-4)


def test_a_regression_and_networks_from_elsewhere(gpu):
    torch.manual_seed(0)
    x = torch.randn(600, 3) * torch.tensor([1, 100, 0.01])
    y = 50 * x[:, 0] + x[:, 1]
    model = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))
    fitted = hatchrun.fit(model, (x[:400], y[:400]), ensemble_size=2)
    pooled = hatchrun.Ensemble.from_members(fitted.members, (x[400:], y[400:]))
    assert pooled.device == fitted.device == GPU
    assert (pooled.predict(x, coverage=0.8).mean.flatten() - y).std() < 0.2 * y.std()


class Weighted(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights  # no buffer, so `to` leaves it behind

    def forward(self, outputs, targets):
        return functional.cross_entropy(outputs, targets, self.weights)


LOSSES = {
    "lambda": lambda weights: lambda outputs, y: functional.cross_entropy(outputs, y, weights),
    "partial": lambda weights: partial(functional.cross_entropy, weight=weights),
    "module": Weighted,
    "indexed": lambda weights: (
        lambda outputs, y: (
            (functional.cross_entropy(outputs, y, reduction="none") * weights[y]).sum()
            / weights[y].sum()
        )
    ),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("form", LOSSES)
def test_a_loss_may_hold_a_tensor_on_either_device(gpu, form, device, caplog):
    weights = torch.linspace(0.1, 3, 10)
    found, expected = (
        hatchrun.fit(convnet(), TRAIN, "vanilla", epochs=1, loss=loss, precision="fp32")
        for loss in (LOSSES[form](weights.to(device)), nn.CrossEntropyLoss(weights))
    )
    torch.testing.assert_close(found.predict(X).probs, expected.predict(X).probs, atol=0.01, rtol=0)
    assert "CUDA" not in caplog.text


def test_a_loss_that_writes_to_a_cpu_tensor_fails_and_loses_no_write(gpu):
    def loss(outputs, y):
        losses = torch.zeros(len(y))
        losses.add_(functional.cross_entropy(outputs, y, reduction="none"))
        return outputs.sum() * losses.mean()

    with pytest.raises(hatchrun.HatchrunError, match="same device"):
        hatchrun.fit(convnet(), TRAIN, "vanilla", epochs=1, loss=loss)


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = torch.full((8, 1, 1), 0.5)

    def forward(self, x):
        return x - self.centre


def test_a_model_may_hold_a_tensor_that_is_no_buffer(gpu, tmp_path):
    ensemble = hatchrun.fit(convnet(Centring()), TRAIN, ensemble_size=1, epochs=3, test_data=TEST)
    assert ensemble.scores["acc"] > 0.75
    ensemble.save(tmp_path)
    loaded = hatchrun.load(tmp_path, convnet(Centring()), "cuda")
    torch.testing.assert_close(loaded.predict(X).probs, ensemble.predict(X).probs)


def noting(model, note):
    """The model adds `note(module)` to the returned set whenever it runs on the GPU."""
    notes = set()
    model[0].register_forward_hook(lambda m, x, _: notes.add(note(m)) if x[0].is_cuda else None)
    return notes


@pytest.mark.parametrize(("precision", "in_training"), [("fp32", False), ("auto", True)])
def test_tf32_is_only_for_training_at_the_automatic_precision(gpu, precision, in_training):
    def note(module):  # a model is also tried on one or two inputs, whose results are not used
        return module.training, torch.backends.cudnn.allow_tf32

    model, settings = convnet(), {"train.cuda_graph": False}
    notes = noting(model, note)
    ensemble = hatchrun.fit(model, TRAIN, "vanilla", 1, 1, precision=precision, settings=settings)
    assert {tf32 for training, tf32 in notes if training} == {in_training}
    ensemble.predict(X)
    notes.clear()
    ensemble.predict(X)
    assert notes == {(False, False)}
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.filterwarnings("ignore:.*does not have a deterministic implementation")
@pytest.mark.parametrize(("middle", "last_mode"), [((), 2), ((nn.AdaptiveMaxPool2d(6),), 1)])
def test_steps_are_strictly_deterministic_where_pytorch_can_be(gpu, middle, last_mode):
    model, modes = convnet(*middle), []
    noting(model, lambda x: x.training and modes.append(torch.get_deterministic_debug_mode()))
    ensemble = hatchrun.fit(
        model, TRAIN, "vanilla", 1, 3, test_data=TEST, settings={"train.cuda_graph": False}
    )
    assert ensemble.scores["acc"] > 0.75
    assert (modes[0], modes[-1]) == (2, last_mode)  # 2 raises, and 1 warns
    assert not torch.are_deterministic_algorithms_enabled()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 96), nn.Linear(32, 2)

    def forward(self, x):
        query, key, value = self.embed(x)[:, None].chunk(3, -1)
        return self.head(functional.scaled_dot_product_attention(query, key, value).mean((1, 2)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_with_attention_repeats(precision):
    torch.manual_seed(0)
    model, x = Attending(), torch.randn(200, 1024, 4)
    first, second = (
        hatchrun.fit(model, (x, x[:, 0, 0] > 0), "vanilla", 1, 2, precision=precision).state_dict()
        for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_trunks_batch_waits_for_its_stream_and_is_kept_for_the_next():
    with simulated_gpu() as gpu:
        source = TrunkSource(ArraySource(*TRAIN), lambda x: 2 * x).to(GPU)
        streams = [torch.cuda.Stream() for _ in range(3)]
        found = []
        for stream in streams[:2]:
            with torch.cuda.stream(stream):
                x, y = next(source.batches(torch.arange(8), 8))
                found.append(x + 0)
        with torch.cuda.stream(streams[2]), pytest.raises(AssertionError, match="another stream"):
            x + 0
        assert {id(x), id(y)} == {id(kept) for kept, stream in gpu.kept_for if stream is streams[1]}


def test_a_step_that_reads_a_value_back_is_not_a_graph(gpu, caplog):
    def reading_back(logits, labels):
        return functional.cross_entropy(logits, labels) * (1 + 0 * logits.sum().item())

    job = first_job("train.epochs=3")
    trainer = learn(replace(job, problem=replace(job.problem, loss=reading_back)), PLAIN, GPU)
    assert trainer.runner.replay is None
    assert "waits for the GPU" in caplog.text
    assert trainer.history[-1]["val_acc"] > 0.8


@dataclass
class NoisyDigits:
    """Leaves a file for each process that reads it."""

    folder: Path
    extra: object = None
    only_in: int | None = None

    def __len__(self):
        return 300

    def __getitem__(self, row):
        (self.folder / str(os.getpid())).touch()
        assert self.only_in in (None, os.getpid())
        return X[row] + 0.1 * torch.randn(1, 8, 8), Y[row]


@pytest.mark.parametrize(
    ("changes", "said"),
    [({"extra": threading.Lock()}, "cannot be pickled"), ({"only_in": os.getpid()}, "fails or")],
)
def test_readers_start_once_and_change_no_result(gpu, tmp_path, caplog, changes, said):
    def fit(dataset):
        return hatchrun.fit(convnet(), dataset, "deep_ens", 2, 2).predict(X).probs

    with_readers = fit(NoisyDigits(tmp_path))
    assert 1 <= len(list(tmp_path.iterdir())) - 2 <= 4  # without the caller and the trial
    assert "slower" not in caplog.text
    assert torch.equal(fit(NoisyDigits(tmp_path, **changes)), with_readers)
    assert said in caplog.text
