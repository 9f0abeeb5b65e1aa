"""`calibrate` gives new promises that hold, and leaves the members as they were."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from library_support import blobs, fit, mlp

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
    assert before["conformal_coverage"] < 0.9 <= after["conformal_coverage"]
    assert before["unfamiliar"] > 0.3
    assert after["unfamiliar"] == pytest.approx(0.05, abs=0.02)
    (promise,) = after["promises"]
    assert promise["accepted"] > 1000
    assert promise["wrong"] <= 0.05 * promise["accepted"]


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
    for images, message in [(["loose"], "needs labels"), (few, "there are 10")]:
        assert message in cli("calibrate", saved, *images, "--output-dir", "again", status=1).err
    assert not Path("again").exists()
