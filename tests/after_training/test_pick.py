"""`pick` chooses close calls that are new, and its sheet trains once it is filled in."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from library_support import blobs, fit, mlp
from support import image_folder

import hatchrun
from hatchrun.data import list_images


def picked(cli, *arguments):
    return pd.read_csv(io.StringIO(cli("pick", *arguments).out), dtype=str, keep_default_na=False)


def test_the_smallest_margins_come_first_without_copies_or_known_images(cli, home, saved):
    shutil.copytree(home / "new", "pool/a")
    shutil.copytree(home / "new", "pool/b")
    rows = picked(cli, saved, "pool", home / "photos", "--count", 25)
    assert list(rows) == ["file", "label", "suggested_label"]
    assert set(rows.label) == {""}
    ensemble, files = hatchrun.load(saved), sorted(home.glob("new/*/*"))
    first, second = ensemble.predict(files).probs.double().topk(2).values.T
    expected = [files[row].name for row in (first - second).argsort()[:25]]
    assert [Path(file).name for file in rows.file] == expected
    labels = ensemble.predict(list(rows.file)).label
    assert list(rows.suggested_label) == [ensemble.classes[k] for k in labels]
    assert [each.file for each in ensemble.pick(["pool", home / "photos"], 25)] == list(rows.file)
    assert len(ensemble.pick("pool", 1000)) == 90
    assert "no label yet" in cli("pick", saved, home / "photos", status=1).err
    assert "at least 1" in cli("pick", saved, "pool", "--count", 0, status=1).err


def test_a_half_filled_sheet_adds_its_labels_to_the_earlier_split(cli, home, saved, no_figures):
    shutil.copytree(home / "photos", "photos")
    shutil.copytree(home / "new", "photos/new")
    rows = picked(cli, saved, "photos", "--count", 20)
    sheets = f"task.labels=[{saved.with_name('split.csv')},to_label.csv]"
    command = "task=folder", "task.path=photos", "task.model=digitnet", sheets, "budget=0.02"
    rows.to_csv("to_label.csv", index=False)
    assert "to_label.csv has no labels" in cli(*command, status=1).err
    rows.loc[:11, "label"] = [Path(file).parent.name for file in rows.file[:12]]
    rows.to_csv("to_label.csv", index=False)
    cli(*command, "ensemble_size=1", "output_dir=o")
    old, new = (
        pd.read_csv(x) for x in (saved.with_name("split.csv"), *Path().glob("o/*/split.csv"))
    )
    added = new[~new.file.isin(old.file)]
    assert sorted("photos/" + added.file) == sorted(rows.file[:12])
    assert set(added.split) == {"train"}
    assert set(new.file[new.split == "test"]) == set(old.file[old.split == "test"])


@pytest.mark.parametrize("kind", ["multilabel", "regression"])
def test_the_suggestions_of_the_other_kinds_can_be_read_as_labels(cli, sheets, kind):
    root, ensembles = sheets
    rows = picked(cli, ensembles[kind], root / "new", "--count", 60)
    rows.loc[:49, "label"] = rows.suggested_label[:50]
    rows.to_csv("to_label.csv", index=False)
    listing = list_images(root / "new", Path("to_label.csv"))
    assert listing.kind == kind
    assert sorted(listing.paths) == sorted(rows.file[:50])
    ensemble = hatchrun.load(ensembles[kind])
    predicted = ensemble.predict(listing.paths).mean
    expected = predicted.round() if kind == "multilabel" else predicted
    np.testing.assert_allclose(listing.values.of(listing.paths), expected, rtol=1e-5)


def test_the_commands_and_training_share_the_trunks_cache(cli, small_backbone, monkeypatch):
    monkeypatch.setattr("hatchrun.after_training.trunk_cache.WORTH_CACHING", 0)
    image_folder(Path("photos"), (30, 30, 30), size=28)
    image_folder(Path("new"), (10, 10, 10), size=28, seed=1)
    command = "task=folder", "task.path=photos", "task.image_size=28", "ensemble_size=3"
    cli(*command, "output_dir=o")
    (saved,) = Path("o").glob("*/ensemble")

    def cached():
        return {file: file.stat().st_size for file in Path("data").glob("**/trunks/*/*")}

    trained_on = cached()
    cli("evaluate", saved, "photos", "--output-dir", "old")
    assert cached() == trained_on
    for name in ("first", "second"):  # one fills the cache, and the other reads it
        cli("evaluate", saved, "new", "--output-dir", name)
        assert len(cached()) == len(trained_on) + 1
    first, second = (
        json.loads(Path(x, "evaluation.json").read_text()) for x in ("first", "second")
    )
    assert first["nll"] == pytest.approx(second["nll"])
    ensemble = hatchrun.load(saved)
    probs = ensemble.explain("new").prediction.probs
    torch.testing.assert_close(probs.float(), ensemble.predict("new").probs, atol=1e-4, rtol=0)
    filled = cached()
    shutil.copytree("new/red", "photos/red/more")
    cli(*command, "task.group_pattern=(.*)", "--plan")
    assert cached() == filled


def test_a_regression_picks_by_disagreement_even_without_calibration():
    x, new = blobs()[0], blobs(seed=1)[0]
    ensemble = fit(mlp(1), (x, x[:, :1] / 2), size=3, validation=0)
    expected = ensemble.predict(new).disagreement[:, 0].topk(5).indices.tolist()
    assert [each.index for each in ensemble.pick(new, 5)] == expected
