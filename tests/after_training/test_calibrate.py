"""`calibrate` gives new promises that hold, and leaves the members as they were."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from library_support import blobs, fit, mlp
from marked import marked_folder, trained

import hatchrun


def test_the_new_ensemble_has_the_same_members_and_knows_the_new_images(cli, home, saved):
    manifest = (saved / "manifest.json").read_bytes()
    printed = cli("calibrate", saved, home / "new", home / "photos/red", "--output-dir", "again")
    assert "that it was trained or calibrated on" in printed.out
    assert (saved / "manifest.json").read_bytes() == manifest
    old, new = hatchrun.load(saved), hatchrun.load("again")
    raw = [x.predict(home / "new", calibrated=False).probs for x in (old, new)]
    torch.testing.assert_close(*raw, rtol=0, atol=0)
    assert new.calibration != old.calibration
    assert new.calibration == old.calibrate([home / "new", home / "photos/red"]).calibration
    with pytest.raises(hatchrun.HatchrunError, match="all of these 90 images"):
        new.evaluate(home / "new")


def test_after_a_change_the_promises_hold_again():
    def noisier(count, seed):
        x, y = blobs(count, seed=seed)
        return x + 2 * torch.randn(x.shape, generator=torch.Generator().manual_seed(-seed)), y

    old = fit(mlp(), blobs(900), size=2, validation=300)
    new = old.calibrate(noisier(1500, 1))
    before, after = (x.evaluate(noisier(4000, 2), max_error=0.05) for x in (old, new))
    assert (before["drift"], after["drift"]) == (True, False)
    assert after["nll"] < 0.9 * before["nll"]
    assert after["conformal_coverage"] == pytest.approx(0.9, abs=0.02)
    assert before["unfamiliar"] > 0.3
    assert after["unfamiliar"] == pytest.approx(0.05, abs=0.02)
    (promise,) = after["promises"]
    assert promise["accepted"] > 1000
    assert promise["wrong"] <= 0.06 * promise["accepted"]  # with the test sample's own error


def test_a_regression_keeps_its_unit_and_gets_intervals_for_the_new_noise(sheets):
    root, ensembles = sheets
    old = hatchrun.load(ensembles["regression"])
    weights = pd.read_csv(root / "new/labels.csv").weight
    new = old.calibrate(root / "new", weights + np.random.default_rng(0).normal(0, 300, 100))
    before, after = (x.predict(root / "new", coverage=0.8) for x in (old, new))
    torch.testing.assert_close(after.mean, before.mean)
    assert float((after.upper - after.mean).mean()) == pytest.approx(1.28 * 300, rel=0.3)


def test_too_few_labels_are_refused(cli, home, saved):
    shutil.copytree(home / "new/red", "loose")
    few = sorted(home.glob("new/*/*"))[::9]
    for images, message in [
        (["loose"], "needs labels"),
        (few, "there are 10"),
        ([home / "new/red"], "blue, green"),
    ]:
        assert message in cli("calibrate", saved, *images, "--output-dir", "again", status=1).err
    assert not Path("again").exists()


@pytest.mark.parametrize("source", ["subfolders", "pattern", "sheet"])
def test_new_images_are_grouped_as_the_training_images_were(cli, tmp_path, source):
    def patients(name, count, seed):
        """Five images of each, and the options that give their labels."""
        rows = []
        for index, file in enumerate(marked_folder(tmp_path / name, 5 * count, seed)):
            patient = f"smith{index // 5}"
            steps = {"subfolders": f"{patient}/{index}", "pattern": f"{patient}_{index}"}
            moved = file.parent / f"{steps.get(source, index)}.png"
            moved.parent.mkdir(exist_ok=True)
            rows.append((file.rename(moved), file.parent.name, patient))
        pd.DataFrame(rows, columns=["file", "label", "who"]).to_csv(f"{name}.csv", index=False)
        return [name, "--labels", f"{name}.csv"] if source == "sheet" else [name]

    patients("photos", 24, 0)
    settings = {
        "pattern": {"task.group_pattern": r"(smith\d+)_"},
        "sheet": {"task.labels": "photos.csv", "task.columns.group": "who"},
    }
    saved = trained(tmp_path / "photos", tmp_path / "o", **settings.get(source, {}))
    new = patients("new", 12, 1)
    assert "there are 12" in cli("calibrate", saved, *new, "--output-dir", "x", status=1).err
    Path("new/red").rename("new/other")
    Path("new/blue").rename("new/red")  # so that there are mistakes to list
    cli("evaluate", saved, *new, "--output-dir", "found")
    assert "smith" not in Path("found/report.html").read_text()
