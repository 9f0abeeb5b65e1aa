"""One set of checks for every method: train, resume, save, load and export."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support import needs_onnx, onnx_session
from torch import nn

import hatchrun
from hatchrun.inference.onnx.export import export
from hatchrun.methods import METHODS, Method, Plan
from hatchrun.train import trainer

DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images / 16).float()[:, None], torch.tensor(DIGITS.target)


class Averaged(Method):
    """Uses every training part: it keeps a buffer, changes the loss and collects."""

    name = "averaged"

    def plan(self, planner):
        return Plan([replace(planner.single(), method=self)])

    def build(self, model, head):
        model.register_buffer("progress", torch.zeros(2))
        return model

    def loss(self, network, loss, x, y):
        return loss(2 * network(x), y)

    def collect(self, network, batches, progress):
        network.progress += torch.tensor([progress, sum(len(y) for _, y in batches)])


def fit(method, **options):
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    return hatchrun.fit(
        hatchrun.ensemble(model, 1, 0)[0], (X[:600], Y[:600]), method, 2, 3, **options
    )


@pytest.fixture(scope="module", params=[*METHODS, "averaged"])
def method(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(METHODS, "averaged", Averaged)
        yield request.param


@pytest.fixture(scope="module")
def ensemble(method):
    return fit(method, test_data=(X[600:], Y[600:]))


def test_it_learns_and_reports_what_predict_gives(ensemble):
    probs = ensemble.predict(X[600:]).probs
    assert ensemble.scores["acc"] > 0.8
    assert ensemble.scores["calibrated_nll"] == pytest.approx(
        hatchrun.metrics.nll(probs, Y[600:]), abs=1e-5
    )


def test_it_resumes_bit_for_bit(method, ensemble, tmp_path, monkeypatch):
    steps, advance = [], trainer.Trainer.advance

    def stop_once(self):
        steps.append(self.step)
        if self.step == self.job.epoch_steps + 1 and steps.count(self.step) == 1:
            self._saving.result()
            raise KeyboardInterrupt
        advance(self)

    monkeypatch.setattr("hatchrun.train.parallel.scheduler.MIN_PROCESS_WORK", float("inf"))
    monkeypatch.setattr(trainer, "SAVE_EVERY", 0)
    monkeypatch.setattr(trainer.Trainer, "advance", stop_once)
    with pytest.raises(KeyboardInterrupt):
        fit(method, store_dir=tmp_path)
    resumed = fit(method, store_dir=tmp_path)
    assert steps.count(0) == len(list(tmp_path.glob("*/network.safetensors")))
    assert torch.equal(resumed.predict(X).probs, ensemble.predict(X).probs)


def test_it_is_saved_as_it_is_after_more_tuning(ensemble, tmp_path):
    ensemble.save(tmp_path)
    tuned = hatchrun.load(tmp_path)
    assert torch.equal(tuned.predict(X).probs, ensemble.predict(X).probs)
    optimiser = torch.optim.SGD(tuned.parameters(), 0.1)
    nn.functional.nll_loss(tuned(X[:50])[0].log(), 9 - Y[:50]).backward()
    optimiser.step()
    tuned.save(tmp_path)
    assert not torch.equal(tuned.predict(X).probs, ensemble.predict(X).probs)
    assert torch.equal(hatchrun.load(tmp_path).predict(X).probs, tuned.predict(X).probs)


@needs_onnx
def test_it_exports(ensemble, tmp_path):
    ensemble.save(tmp_path / "saved")
    export(hatchrun.load(tmp_path / "saved"), tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    (probs,) = session.run(["probs"], {"input": X[:7].numpy()})
    np.testing.assert_allclose(probs, ensemble.predict(X[:7]).probs, atol=1e-4)


def test_a_methods_training_parts_are_called_and_are_in_its_key(monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "averaged", Averaged)
    own, plain = (fit(name, store_dir=tmp_path).members[0] for name in ("averaged", "vanilla"))
    assert own.progress.tolist() == pytest.approx([(1 + 2 + 3) / 3, 3 * 540])
    assert own(X).std() < 0.8 * plain(X).std()
