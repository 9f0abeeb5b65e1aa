"""What format 1 stored must open in every later release. Never rewrite its fixtures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import predictions, stored, table

import hatchrun
from hatchrun.data import load_dataset

FIXTURES = Path(__file__).parent / "fixtures/format-1"
MADE_BY = ("task.subset=100", "train.epochs=10", "ensemble_size=1", "report.images=false")


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "old")


def test_the_ensemble_predicts_as_it_did(old):
    ensemble = hatchrun.load(old / "run/ensemble")
    pixels = load_dataset("digits", Path(), subset=100).test[:]
    raw = ensemble.predict(pixels, calibrated=False).probs
    np.testing.assert_allclose(raw, predictions(old, "run")["probs"], atol=1e-5)
    assert ensemble.classes == list("0123456789")
    assert len(ensemble.calibration.scores) == 5


def test_the_run_folder_gives_its_report(cli, old):
    cli("report", old)
    found = predictions(old, "run")
    assert table(old).nll.item() == pytest.approx(
        hatchrun.metrics.nll(found["probs"], found["labels"])
    )
    assert table(old, "table2").relative_cost.item() == pytest.approx(1.6)


@pytest.mark.parametrize("version", [1, 2])
def test_the_store_is_listed_and_used_while_training_is_the_same(
    cli, old, no_figures, monkeypatch, version
):
    monkeypatch.setattr("hatchrun.methods.spec.TRAINING_VERSION", version)
    before = stored(old / "store")
    plan = cli(*MADE_BY, f"store_dir={old}/store", "output_dir=o").out
    assert ("0 to train, 2 stored" if version == 1 else "2 to train, 0 stored") in plan
    assert before.items() <= stored(old / "store").items()
    listing = cli("store", "--store-dir", old / "store").out
    assert all(f"{file.parent.name} " in listing for file in before)
    assert "damaged" not in listing
    if version == 1:
        expected = predictions(old, "run")["probs"]
        np.testing.assert_allclose(predictions("o")["probs"], expected, atol=1e-6)
