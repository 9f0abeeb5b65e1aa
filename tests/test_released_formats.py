"""What each format stored must open in every later release. Never rewrite the fixtures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from marked import counted_folder
from support import image_folder, predictions, stored, table

import hatchrun
from hatchrun.data import load_dataset
from hatchrun.data.folder import loading
from hatchrun.data.splitting.division import divide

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
    assert ensemble.predict(pixels).unfamiliar is None
    with pytest.raises(hatchrun.HatchrunError, match="format 1"):
        ensemble.predict(pixels, max_error=0.5)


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
    plan = cli(*MADE_BY, "recipe.hatch_clip=1", f"store_dir={old}/store", "output_dir=o").out
    assert ("0 to train, 2 stored" if version == 1 else "2 to train, 0 stored") in plan
    assert before.items() <= stored(old / "store").items()
    listing = cli("store", "--store-dir", old / "store").out
    assert all(f"{file.parent.name} " in listing for file in before)
    assert "damaged" not in listing
    if version == 1:
        expected = predictions(old, "run")["probs"]
        np.testing.assert_allclose(predictions("o")["probs"], expected, atol=1e-6)


def with_photos(version, counts, destination):
    """A copy of a format's fixtures, with the images that its run was trained on."""
    folder = shutil.copytree(FIXTURES.with_name(f"format-{version}"), destination)
    image_folder(folder / "photos", counts, size=8)
    return folder


@pytest.fixture
def second(tmp_path):
    """A run with a shared trunk."""
    return with_photos(2, (60, 60, 40), tmp_path / "second")


def test_a_format_2_ensemble_predicts_and_decides_as_it_did(second):
    expected = table(second / "run", "predictions")
    files = [second / "photos" / path for path in expected.path]
    ensemble = hatchrun.load(second / "run/ensemble")
    raw = ensemble.predict(files, calibrated=False).probs
    np.testing.assert_allclose(raw, predictions(second, "run")["probs"], atol=1e-5)
    found = ensemble.predict(files, max_error=0.1)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-4)
    assert found.unfamiliar.tolist() == list(expected.unfamiliar)
    assert (found.decision == "accept").mean() > 0.5


def test_a_format_2_ensemble_of_the_photo_default_predicts_as_it_did(small_backbone, tmp_path):
    """Its members tuned two blocks, and had no probe on the blocks' summaries."""
    folder = FIXTURES.with_name("format-2") / "dinov2"
    photos = image_folder(tmp_path / "photos", (4, 4, 4), seed=1, size=28)
    expected = dict(np.load(folder / "predictions.npz"))
    hatchrun.load(folder / "ensemble").save(tmp_path / "saved again")
    for path in (folder / "ensemble", tmp_path / "saved again"):
        found = hatchrun.load(path).predict(photos, max_error=0.2)
        np.testing.assert_allclose(found.probs, expected["probs"], rtol=1e-3)
        np.testing.assert_allclose(found.distance, expected["distance"], atol=2e-3)
        assert list(found.decision) == list(expected["decision"])


def test_a_format_2_run_folder_gives_its_report_and_its_store_is_listed(cli, second):
    cli("report", second)
    found, row = predictions(second, "run"), table(second).iloc[0]
    assert row.nll == pytest.approx(hatchrun.metrics.nll(found["probs"], found["labels"]))
    assert row.acc_low < row.acc
    listing = cli("store", "--store-dir", second / "store").out
    assert [f"{file.parent.name} " in listing for file in stored(second / "store")] == [True] * 3
    assert "damaged" not in listing


def test_a_format_2_store_is_used_with_its_shared_trunk(cli, second, no_figures, monkeypatch):
    # A folder was then drawn by position, as tensors still are, and not by its pictures' hashes.
    monkeypatch.setattr(loading, "divide", lambda *given, keys, **named: divide(*given, **named))
    before = stored(second / "store")
    typed = "task=folder", f"task.path={second}/photos", "task.model=digitnet", "method.share=relu1"
    typed += "ensemble_size=2", "budget=0.3", "validation=60", f"store_dir={second}/store"
    assert "0 to train, 3 stored" in cli(*typed, "output_dir=o").out
    assert stored(second / "store") == before
    expected = predictions(second, "run")["probs"]
    np.testing.assert_allclose(predictions("o")["probs"], expected, atol=1e-6)


@pytest.fixture
def third(tmp_path):
    """A run with a shared trunk and groups."""
    return with_photos(3, (120, 120, 80), tmp_path / "third")


def test_a_format_3_ensemble_predicts_as_it_did_and_its_run_gives_its_report(cli, third):
    expected = table(third / "run", "predictions")
    files = [third / "photos" / path for path in expected.path]
    found = hatchrun.load(third / "run/ensemble").predict(files, max_error=0.2)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-4)
    assert found.unfamiliar.tolist() == list(expected.unfamiliar)
    assert (found.decision == "accept").mean() > 0.5
    cli("report", third / "run")
    saved = predictions(third, "run")
    assert table(third / "run").nll.item() == pytest.approx(
        hatchrun.metrics.nll(saved["probs"], saved["labels"])
    )
    listing = cli("store", "--store-dir", third / "store").out
    assert [f"{file.parent.name} " in listing for file in stored(third / "store")] == [True] * 3


@pytest.mark.parametrize("kind", ["multilabel", "regression"])
def test_format_3_runs_of_the_other_targets_open_whole(cli, tmp_path, kind):
    folder = shutil.copytree(FIXTURES.with_name("format-3") / kind, tmp_path / "run")
    photos, expected = counted_folder(tmp_path / "photos", 120, 0), predictions(tmp_path, "run")
    ensemble = hatchrun.load(folder / "ensemble")
    files = [photos / path for path in table(folder, "predictions").path]
    raw = ensemble.predict(files, calibrated=False).mean
    np.testing.assert_allclose(raw, expected.get("probs", expected.get("values")), rtol=1e-4)
    found = ensemble.evaluate(photos, photos / "labels.csv")
    assert (found["seen"], found["drift"]) == (120 - len(files), False)
    cli("report", folder)
    assert table(folder).calibrated_nll.item() == pytest.approx(found["nll"], abs=1e-3)
