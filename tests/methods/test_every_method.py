"""One set of checks for every method: train, resume, save, load and export."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support import needs_onnx, onnx_session, wait_for
from torch import nn

import hatchrun
from hatchrun.inference.onnx.export import export
from hatchrun.methods import METHODS, Method, Plan

DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images / 16).float()[:, None], torch.tensor(DIGITS.target)


class Averaged(Method):
    """Uses every training part: it keeps a buffer, changes the loss and collects."""

    def plan(self, planner):
        return Plan([replace(planner.single(), method=self)])

    def build(self, model, head):
        model.register_buffer("progress", torch.zeros(2))
        return model

    def loss(self, network, loss, x, y):
        return loss(2 * network(x), y)

    def collect(self, network, batches, progress):
        network.progress += torch.tensor([progress, sum(len(y) for _, y in batches)])


AVERAGED = f"{__name__}:Averaged"


def load(folder, method):
    return hatchrun.load(folder, method=method if method == AVERAGED else None)


def fit(method, **options):
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    model = hatchrun.ensemble(model, 1, 0)[0]
    return hatchrun.fit(model, (X[:600], Y[:600]), method, 2, 3, validation=60, **options)


@pytest.fixture(scope="module", params=[*METHODS, AVERAGED])
def method(request):
    return request.param


@pytest.fixture(scope="module")
def ensemble(method):
    return fit(method, test_data=(X[600:], Y[600:]))


def test_it_learns_and_reports_what_predict_gives(ensemble):
    probs = ensemble.predict(X[600:]).probs
    assert ensemble.scores["acc"] > 0.8
    assert ensemble.scores["calibrated_nll"] == pytest.approx(
        hatchrun.metrics.nll(probs, Y[600:]), abs=1e-5
    )


def test_it_resumes_bit_for_bit(method, ensemble, tmp_path, monkeypatch, in_one_process):
    batches, interrupts = [], [KeyboardInterrupt]
    labels_per_epoch = 540 * (2 if method == "mimo" else 1)  # its one network learns for both

    def loss(outputs, y):
        """Interrupts the first step of the second epoch."""
        if outputs.requires_grad and len(y) > 8:
            batches.append(y.tolist())
            if interrupts and sum(map(len, batches[:-1])) >= labels_per_epoch:
                wait_for(lambda: list(tmp_path.glob("*/checkpoint.safetensors")))
                raise interrupts.pop()
        return nn.functional.cross_entropy(outputs, y)

    monkeypatch.setattr("hatchrun.train.trainer.SAVE_EVERY", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(method, loss=loss, store_dir=tmp_path)
    interrupted = batches.pop()
    batches.clear()
    resumed = fit(method, loss=loss, store_dir=tmp_path)
    assert batches[0] == interrupted
    assert torch.equal(resumed.predict(X).probs, ensemble.predict(X).probs)


def test_it_is_saved_as_it_is_after_more_tuning(method, ensemble, tmp_path):
    ensemble.save(tmp_path)
    tuned = load(tmp_path, method)
    assert torch.equal(tuned.predict(X).probs, ensemble.predict(X).probs)
    optimiser = torch.optim.SGD(tuned.parameters(), 0.1)
    nn.functional.nll_loss(tuned(X[:50])[0].log(), 9 - Y[:50]).backward()
    optimiser.step()
    tuned.save(tmp_path)
    assert not torch.equal(tuned.predict(X).probs, ensemble.predict(X).probs)
    assert torch.equal(load(tmp_path, method).predict(X).probs, tuned.predict(X).probs)


@needs_onnx
def test_it_exports(method, ensemble, tmp_path):
    ensemble.save(tmp_path / "saved")
    export(load(tmp_path / "saved", method), tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    (probs,) = session.run(["probs"], {"input": X[:7].numpy()})
    np.testing.assert_allclose(probs, ensemble.predict(X[:7]).probs, atol=1e-4)


def test_a_methods_training_parts_are_called_and_are_in_its_key(tmp_path):
    own, plain = (fit(name, store_dir=tmp_path).members[0] for name in (AVERAGED, "vanilla"))
    assert own.progress.tolist() == pytest.approx([(1 + 2 + 3) / 3, 3 * 540])
    assert own(X).std() < 0.8 * plain(X).std()
