"""`evaluate`: what it leaves out, its scores, its promises and its comparison."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from library_support import blobs, fit, mlp
from marked import marked_folder, trained
from PIL import Image, ImageFilter, ImageOps
from sklearn.metrics import accuracy_score, log_loss, root_mean_squared_error
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import hatchrun

FIXTURES = Path(__file__).parents[1] / "fixtures"


def evaluated(cli, *arguments, status=0):
    printed = cli("evaluate", *arguments, "--output-dir", "found", status=status)
    return json.loads(Path("found/evaluation.json").read_text()), printed


def files_of(saved, *splits):
    rows = pd.read_csv(saved.with_name("split.csv"))
    return [saved.parents[2] / "photos" / file for file in rows.file[rows.split.isin(splits)]]


def test_the_scores_are_those_of_predict_on_what_it_has_not_seen(cli, home, saved):
    seen = files_of(saved, "train")[::40] + files_of(saved, "val")[::30]
    tested = files_of(saved, "test")[::10]
    found, printed = evaluated(cli, saved, home / "new", *seen, *tested, "--max-error", 0.1)
    assert (found["images"], found["seen"]) == (90 + len(seen) + len(tested), len(seen))
    assert f"Left out {len(seen)} images" in printed.out
    new = [*sorted(home.glob("new/*/*")), *tested]
    ensemble = hatchrun.load(saved)
    expected = ensemble.predict(new, max_error=0.1)
    labels = [ensemble.classes.index(file.parent.name) for file in new]
    assert found["acc"] == pytest.approx(accuracy_score(labels, expected.label))
    assert found["nll"] == pytest.approx(log_loss(labels, expected.probs.numpy()), abs=1e-4)
    assert found["promises"][0]["accepted"] == (expected.decision == "accept").sum()
    assert found["promise_held"] is True
    assert found["drift"] is False
    assert pd.read_csv("found/predictions.csv").seen.sum() == len(seen)
    page = Path("found/report.html").read_text()
    assert "No drift" in page
    assert str(home) not in page
    in_python = ensemble.evaluate([home / "new", *seen, *tested], max_error=0.1)
    assert json.loads(json.dumps(in_python)) == found


def test_a_renamed_resaved_or_mirrored_copy_counts_as_seen(home, saved):
    def edited(file, index):
        image = Image.open(file)
        image = ImageOps.mirror(image) if index % 2 else image
        image.save(content := io.BytesIO(), "JPEG", quality=98, subsampling=0)
        return content.getvalue()

    copies = [edited(file, i) for i, file in enumerate(files_of(saved, "train")[:20])]
    new = [file.read_bytes() for file in home.glob("new/*/*")]
    assert hatchrun.load(saved).evaluate(copies + new)["seen"] == 20


def test_predict_leaves_what_it_has_seen_out_of_its_score(cli, home, saved):
    printed = cli("predict", saved, home / "photos", "--score")
    assert len(printed.out.splitlines()) == 331
    assert f"leave out {len(files_of(saved, 'train', 'val'))} images" in printed.err
    assert f"{len(files_of(saved, 'test'))} images: acc" in printed.err


def test_blurred_pictures_have_drifted_and_a_batch_of_one_class_has_not(home, saved, tmp_path):
    ensemble = hatchrun.load(saved)
    blur = ImageFilter.GaussianBlur(0.6)
    blurred = ensemble.evaluate([Image.open(x).filter(blur) for x in home.glob("new/*/*")])
    assert blurred["drift"] is True
    assert "acc" not in blurred
    changes = {change["name"]: change for change in blurred["changes"]}
    assert changes["sharpness"]["size"] < -1
    reds = list(marked_folder(tmp_path, 90, 2, ["red"]))
    for inputs in (reds, [Image.open(file) for file in reds]):  # with labels, and without
        found = ensemble.evaluate(inputs)
        assert (found["drift"], found["shares_changed"]) == (False, True)


def test_a_broken_promise_is_named(cli, home, saved):
    shutil.copytree(home / "new", "new")
    for file in sorted(Path("new/red").iterdir())[:25]:
        file.rename(Path("new/blue", file.name))
    found, printed = evaluated(cli, saved, "new", "--max-error", 0.1, "--show-images")
    assert found["promise_held"] is False
    assert "did not hold" in printed.out
    assert Path("found/report.html").read_text().count("data:image/jpeg") == 20


def test_a_sheet_gives_the_same_as_folders_and_may_have_other_rows(cli, home, saved):
    shutil.copytree(home / "new", "all/new")
    shutil.copytree(home / "new", "all/other")  # the same names, which the sheet labels wrongly
    rows = [(f"new/{x.parent.name}/{x.name}", x.parent.name.upper()) for x in home.glob("new/*/*")]
    rows += [(file.replace("new", "other"), "red") for file, _ in rows]
    pd.DataFrame(rows).to_csv("all/sheet.csv", header=["image", "verdict"], index=False)
    found, _ = evaluated(cli, saved, "all/new", "--labels", "all/sheet.csv")
    assert found["labelled"] == 90
    assert found["nll"] == pytest.approx(hatchrun.load(saved).evaluate(home / "new")["nll"])


def test_a_class_that_it_lacks_is_named_and_an_unreadable_file_is_skipped(cli, home, saved):
    shutil.copytree(home / "new", "new")
    Path("new/red").rename("new/<b>pink")
    Path("new/blue/broken.png").write_text("not a picture")
    found, printed = evaluated(cli, saved, "new", status=1)
    assert (found["images"], found["labelled"]) == (90, 60)
    assert "<b>pink (30)" in printed.out
    assert "broken.png" in printed.err
    assert "<b>pink" not in Path("found/report.html").read_text()


def test_two_ensembles_are_compared_on_what_neither_has_seen(cli, home, saved, tmp_path):
    marked_folder(tmp_path / "few", 30, 3)
    other = trained(tmp_path / "few", tmp_path / "other", **{"train.lr": 1e-5})
    found, _ = evaluated(cli, saved, home / "new", tmp_path / "few", "--against", other)
    against, theirs = found["against"], pd.read_csv(other.with_name("split.csv"))
    assert against["seen"] == (theirs.split != "test").sum()
    assert against["labelled"] == 120 - against["seen"]
    nll = hatchrun.load(other).evaluate([home / "new", tmp_path / "few"])["nll"]
    assert against["nll"]["theirs"] == pytest.approx(nll, abs=1e-5)
    low, high = against["nll"]["interval"]
    assert low < against["nll"]["ours"] - nll < high < 0
    assert (against["nll"]["verdict"], against["acc"]["verdict"]) == ("better", "better")


def test_several_labels_and_a_number_are_scored_from_their_own_columns(cli, sheets):
    root, ensembles = sheets
    rows = pd.read_csv(sheet := root / "new/labels.csv")
    found, _ = evaluated(cli, ensembles["regression"], root / "new", "--labels", sheet)
    values = hatchrun.load(ensembles["regression"]).predict(root / "new").mean
    assert found["rmse"] == pytest.approx(root_mean_squared_error(rows.weight, values), rel=1e-3)
    assert "Predicted against true" in Path("found/report.html").read_text()
    ensemble = hatchrun.load(ensembles["multilabel"])
    truth, predicted = rows[ensemble.classes], ensemble.predict(root / "new")
    forms = {"labels": sheet}, {"labels": sheet, "label_column": "tags"}, {"labels": truth}
    forms += ({"labels": truth.iloc[:, ::-1]},)
    for form in forms:
        found = ensemble.evaluate(root / "new", **form)
        assert found["acc"] == pytest.approx(accuracy_score(truth, predicted.labels))
        nll = log_loss(truth.to_numpy().ravel(), predicted.probs.flatten())
        assert found["nll"] == pytest.approx(nll, abs=1e-4)


def test_an_ensemble_of_tensors_knows_its_rows_too(tmp_path):
    (x, y), (new, labels) = blobs(600), blobs(200, seed=1)
    fit(mlp(), (x, y + 1), size=2, validation=200).save(tmp_path / "saved")
    ensemble = hatchrun.load(tmp_path / "saved")
    both = torch.cat([x[:7], new]), torch.cat([y[:7], labels]) + 1
    found = ensemble.evaluate(both)
    assert (found["seen"], found["drift"]) == (7, False)
    assert found["acc"] == pytest.approx(accuracy_score(labels, ensemble.predict(new).label))
    assert ensemble.evaluate(TensorDataset(*both)) == found
    assert ensemble.evaluate(new + torch.tensor([0, 0, 0, 3]))["drift"] is True
    with pytest.raises(hatchrun.HatchrunError, match="199 labels for 200 inputs"):
        ensemble.evaluate(new, labels[1:] + 1)


@pytest.mark.parametrize("command", ["evaluate", "calibrate", "explain"])
def test_nothing_is_overwritten(cli, home, saved, command):
    before = sorted(saved.rglob("*"))
    printed = cli(command, saved, home / "new", "--output-dir", saved, status=1)
    assert "exists already" in printed.err
    assert sorted(saved.rglob("*")) == before


def test_bad_input_gets_one_message_and_writes_nothing(cli, home, saved, sheets):
    Path("empty").mkdir()
    Path("cats.csv").write_text("file,label\n1_000.png,cat\n1_001.png,dog\n")
    for arguments, message in [
        (["empty"], "no images in empty"),
        (["missing"], "missing does not exist"),
        (files_of(saved, "train")[:3], "all of these 3 images"),
        ([home / "new", "--labels", "missing.csv"], "--labels=missing.csv"),
        ([home / "new", "--labels", "cats.csv"], "ensemble's are blue, green, red"),
        ([home / "new", "--max-error", 5], "between 0 and 1"),
        ([home / "new", "--against", sheets[1]["regression"]], "different targets"),
    ]:
        printed = cli("evaluate", saved, *arguments, "--output-dir", "found", status=1)
        assert message in printed.err
        assert len(printed.err.splitlines()) == 1
        assert not Path("found").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_format_says_what_it_lacks(cli, home, saved, version):
    old, output = FIXTURES / f"format-{version}/run/ensemble", ("--output-dir", "found")
    for arguments in [
        ("evaluate", old, *output),
        ("evaluate", saved, "--against", old, *output),
        ("calibrate", old, *output),
        ("pick", old),
    ]:
        assert "older format" in cli(*arguments, home / "new", status=1).err
    assert "older format" in cli("explain", old, home / "new/red", *output).err
    assert np.load("found/heatmaps.npz")["heatmaps"].shape[0] == 30


def test_a_sheet_for_another_folder_labels_no_namesakes(cli, home, saved):
    shutil.copytree(home / "new", "pictures/feb")
    rows = [(f"jan/{x.parent.name}/{x.name}", "red") for x in home.glob("new/*/*")]
    pd.DataFrame(rows).to_csv("sheet.csv", header=["file", "label"], index=False)
    arguments = saved, "pictures/feb", "--labels", "sheet.csv"
    assert "other folders" in cli("evaluate", *arguments, "--output-dir", "x", status=1).err
    rows += [(f"feb/{x.parent.name}/{x.name}", x.parent.name) for x in home.glob("new/*/*")]
    pd.DataFrame(rows).to_csv("sheet.csv", header=["file", "label"], index=False)
    found, _ = evaluated(cli, *arguments)
    assert found["labelled"] == 90
    assert found["acc"] > 0.9


def test_masks_are_left_out_and_a_repeated_file_keeps_its_places(home, saved, tmp_path):
    shutil.copytree(home / "new", tmp_path / "new")
    for file in list(tmp_path.glob("new/*/*")):
        is_mark = np.ptp(np.asarray(Image.open(file)), axis=2) == 255
        Image.fromarray(is_mark).save(file.with_stem(f"{file.stem}_mask"))
    ensemble = hatchrun.load(saved)
    assert ensemble.evaluate(tmp_path / "new") == ensemble.evaluate(home / "new")
    a, b = sorted(home.glob("new/red/*"))[:2]
    assert ensemble.explain([a, a, b]).paths == [str(a), str(a), str(b)]
    assert {each.index for each in ensemble.pick([a, a, b])} in ({0, 2}, {1, 2})


def test_a_datasets_labels_go_by_their_names(home, saved, tmp_path):
    shutil.copytree(home / "new", tmp_path / "new", ignore=shutil.ignore_patterns("blue"))
    dataset = Subset(ImageFolder(tmp_path / "new", ToTensor()), range(0, 60, 2))
    ensemble = hatchrun.load(saved)
    expected = ensemble.evaluate(sorted(tmp_path.glob("new/*/*"))[::2])["nll"]
    for data in (dataset, DataLoader(dataset, 7, shuffle=True)):
        assert ensemble.evaluate(data)["nll"] == pytest.approx(expected, abs=1e-4)


def test_equal_rows_of_a_table_of_flags_are_not_taken_for_seen_ones():
    x = (torch.rand(800, 4, generator=torch.Generator().manual_seed(0)) > 0.5).float()
    y = x[:, :2].sum(1).long()
    found = fit(mlp(), (x[:400], y[:400])).evaluate((x[400:], y[400:]))
    assert (found["seen"], found["groups"]) == (0, 400)


def test_with_nothing_to_compare_drift_is_unknown():
    ensemble = fit(mlp(), blobs(), validation=0).calibrate(blobs(seed=1))
    assert ensemble.evaluate(blobs(seed=2)[0] + 50)["drift"] is None
