"""The store, the tables and the report, through the library."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from support import image_folder, predictions, stored, table
from torch import nn

import hatchrun
from hatchrun import HatchrunError, metrics

pytestmark = pytest.mark.usefixtures("no_figures")
X = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)
TRAIN, TEST = (X[:200], Y[:200]), (X[200:], Y[200:])


def mlp(activation=nn.ReLU, outputs=3):
    return nn.Sequential(nn.Linear(3, 16), activation(), nn.Linear(16, outputs))


def test_fit_writes_the_tables_the_report_and_the_ensemble(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    ensemble = hatchrun.fit(
        mlp(), (50 * X[:200], Y[:200]), test_data=(50 * X[200:], Y[200:]), output_dir=tmp_path
    )
    (folder,) = (file.parent for file in tmp_path.glob("*/run.json"))
    probs = ensemble.predict(50 * X[200:]).probs
    assert table(tmp_path).calibrated_nll.item() == pytest.approx(metrics.nll(probs, Y[200:]), 1e-4)
    assert "Hatch Ens B" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert table(folder, "history").val_acc.iloc[-1] > 0.7
    assert "member 5 trained" in (folder / "run.log").read_text()
    assert "member 5 trained" not in caplog.text
    assert torch.equal(hatchrun.load(folder / "ensemble").predict(50 * X[200:]).probs, probs)


def test_a_regression_is_scored_and_saved(tmp_path):
    y = 100 * X[:, :1]
    ensemble = hatchrun.fit(
        mlp(outputs=1), (X[:200], y[:200]), test_data=(X[200:], y[200:]), output_dir=tmp_path
    )
    errors = hatchrun.load(next(tmp_path.glob("*/ensemble"))).predict(X[200:]).mean - y[200:]
    assert ensemble.scores["rmse"] == pytest.approx(errors.square().mean().item() ** 0.5, rel=1e-3)


def networks(store, model, data=TRAIN, train=hatchrun.fit, **options):
    train(model, data, method="deep_ens", ensemble_size=1, epochs=1, store_dir=store, **options)
    return stored(store)


def test_the_store_answers_for_the_same_contents(tmp_path):
    before = networks(tmp_path, mlp())
    again = networks(tmp_path, mlp(), (X[:200].numpy(), Y[:200].tolist()), test_data=TEST)
    assert again == before


class Scaled(nn.Sequential):
    def __init__(self, factor):
        super().__init__(*mlp())
        self.factor = torch.tensor(factor)  # neither a parameter nor a buffer

    def forward(self, x):
        return super().forward(x) * self.factor


def weighted(*weights):
    return lambda out, y: nn.functional.cross_entropy(out, y, torch.tensor(weights))


def test_whatever_changes_training_changes_the_key(tmp_path):
    changed = X[:200].clone()
    changed[137, 1] += 1e-3
    calls = [
        {"model": mlp()},
        {"model": mlp(nn.Tanh)},
        {"model": Scaled(1.0)},
        {"model": Scaled(2.0)},
        {"model": mlp(), "data": (changed, Y[:200])},
        {"model": mlp(), "data": (X[:200], Y[:200].flip(0))},
        {"model": mlp(), "loss": weighted(1.0, 1.0, 1.0)},
        {"model": mlp(), "loss": weighted(1.0, 2.0, 1.0)},
        {"model": mlp(), "loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
        {"model": mlp(), "loss": nn.CrossEntropyLoss(label_smoothing=0.2)},
    ]
    assert [len(networks(tmp_path, **call)) for call in calls] == list(range(1, len(calls) + 1))


def test_hatch_is_keyed_by_the_models_weights(tmp_path):
    model = mlp()
    counts = [len(networks(tmp_path, x, train=hatchrun.hatch)) for x in (model, model, mlp())]
    assert counts == [2, 2, 4]


class Rows(torch.utils.data.Dataset):
    def __init__(self, noise, last=0.0):
        self.noise, self.last = noise, last

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return X[index] + self.noise * torch.randn(3) + self.last * (index == 99), Y[index]


def test_a_dataset_is_keyed_by_its_samples_or_if_those_are_random_by_the_caller(tmp_path):
    assert [len(networks(tmp_path, mlp(), Rows(0, x))) for x in (0, 0, 1)] == [1, 1, 2]
    with pytest.raises(HatchrunError, match="data_key"):
        networks(tmp_path, mlp(), Rows(0.1))
    assert [len(networks(tmp_path, mlp(), Rows(0.1), data_key=x)) for x in "aab"] == [3, 3, 4]


def test_a_name_and_a_folder_give_the_command_lines_ensemble(cli):
    image_folder(Path("photos"))
    ensemble = hatchrun.fit("convnet", "photos", ensemble_size=2, settings={"budget": 0.2})
    assert list(Path().iterdir()) == [Path("photos")]
    typed = ("task.model=convnet", "ensemble_size=2", "budget=0.2", "output_dir=o")
    cli("task=folder", "task.path=photos", *typed)
    theirs = hatchrun.load(next(Path("o").glob("*/ensemble")))
    assert torch.equal(ensemble.predict("photos").probs, theirs.predict("photos").probs)

    before, folders = stored(), {"store_dir": "outputs/store", "output_dir": "again"}
    hatchrun.fit("convnet", "photos", ensemble_size=2, settings={"budget": 0.2}, **folders)
    assert stored() == before
    np.testing.assert_array_equal(predictions("again")["probs"], predictions("o")["probs"])


@pytest.mark.parametrize(("model", "data"), [("convnet", TRAIN), (mlp(), "photos")])
def test_a_name_goes_with_a_folder(model, data):
    with pytest.raises(HatchrunError, match="name with a folder"):
        hatchrun.fit(model, data)
