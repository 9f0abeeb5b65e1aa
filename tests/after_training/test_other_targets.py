"""Several labels and a number, from a sheet to a report, predictions and an ONNX file."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from marked import COLOURS, counted_folder
from sklearn import metrics
from support import needs_onnx, onnx_session, predictions, table

import hatchrun

LABELS = list(COLOURS)


def predicted(cli, *arguments):
    return pd.read_csv(io.StringIO(cli("predict", *arguments).out))


def test_several_labels_are_predicted_calibrated_and_decided(cli, sheets):
    root, ensembles = sheets
    found = predicted(cli, ensembles["multilabel"], root / "new", "--probs", "--max-error", 0.1)
    columns = [f"p_{name}" for name in LABELS]
    assert list(found) == ["path", "labels", *columns, "unfamiliar", "decision"]
    marks = found[columns].to_numpy() > 0.5
    assert [*map(json.loads, found.labels)] == [np.array(LABELS)[row].tolist() for row in marks]
    right = (marks == pd.read_csv(root / "new/labels.csv")[LABELS]).all(axis=1)
    assert (found.decision == "accept").mean() > 0.6
    assert right[found.decision == "accept"].mean() >= 0.9
    refusal = cli("predict", ensembles["multilabel"], root / "new", "--coverage", 0.9, status=1)
    assert "max_error" in refusal.err
    assert not refusal.out


def test_a_number_comes_in_its_own_unit_with_intervals_that_hold(cli, sheets):
    root, ensembles = sheets
    found = predicted(cli, ensembles["regression"], root / "new", "--coverage", 0.9)
    assert list(found) == ["path", "value", "std", "unfamiliar", "lower", "upper"]
    truth = pd.read_csv(root / "new/labels.csv").weight
    assert metrics.root_mean_squared_error(truth, found.value) < 0.4 * truth.std()
    assert 0.8 <= truth.between(found.lower, found.upper).mean() <= 0.99
    for option in ("--probs", "--score", "--max-error=0.1"):
        assert not cli("predict", ensembles["regression"], root / "new", option, status=1).out


def test_the_runs_scores_are_scikit_learns_and_its_report_can_be_rebuilt(cli, sheets):
    root, _ = sheets
    for kind in ("multilabel", "regression"):
        shutil.copytree(root / kind, Path("both", kind))
    saved, row = predictions("both/multilabel"), table("both/multilabel").iloc[0]
    assert row.nll == pytest.approx(
        metrics.log_loss(saved["labels"].ravel(), saved["probs"].ravel())
    )
    np.testing.assert_allclose(saved["member_probs"].mean(0), saved["probs"], atol=1e-6)
    saved, row = predictions("both/regression"), table("both/regression").iloc[0]
    pair = saved["labels"], saved["values"]
    assert row.rmse == pytest.approx(metrics.root_mean_squared_error(*pair))
    assert row.mae == pytest.approx(metrics.mean_absolute_error(*pair))
    assert row.rmse_low < row.rmse < row.rmse_high
    np.testing.assert_allclose(saved["member_values"].mean(0), saved["values"], rtol=1e-6)
    printed = cli("report", "both").out
    assert "all their labels right" in printed.replace("\n", " ")
    assert "root mean squared error" in printed.replace("\n", " ")
    assert "Predicted against true" in Path("both/report.html").read_text()


@needs_onnx
@pytest.mark.parametrize(("kind", "output"), [("multilabel", "probs"), ("regression", "mean")])
def test_the_onnx_file_gives_what_predict_does(cli, sheets, kind, output):
    root, ensembles = sheets
    options = ["--max-error=0.1"] * (kind == "multilabel")
    cli("export", ensembles[kind], "m.onnx", *options, "--check", root / "new")
    ensemble = hatchrun.load(ensembles[kind])
    x = torch.cat(list(ensemble.batches(root / "new"))).contiguous().numpy()
    (found,) = onnx_session("m.onnx").run([output], {"input": x})
    np.testing.assert_allclose(found, ensemble.predict(root / "new").mean, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", ["auto", "digitnet"])
@pytest.mark.parametrize("column", ["tags", "weight"])
def test_wrong_labels_are_suspects_until_they_are_checked(
    cli, small_backbone, no_figures, model, column
):
    rows = pd.read_csv(counted_folder(Path("photos"), 200, 0) / "labels.csv")[["file", column]]
    wrong = rows.index[5::50]
    opposite = [";".join(x for x in LABELS if x not in str(y)) for y in rows[column][wrong]]
    rows.loc[wrong, column] = opposite if column == "tags" else rows[column][wrong] + 700
    command = "task=folder", "task.path=photos", "task.labels=labels.csv", f"task.model={model}"
    command += (
        "ensemble_size=3",
        "task.image_size=28",
        *["task.label_separator=;"] * (column == "tags"),
    )

    def suspects(output):
        rows.to_csv("labels.csv", index=False)
        printed = cli(*command, f"output_dir={output}").out
        assert ("in 5 folds" in printed) == (model == "auto")
        return list(table(next(Path(output).glob("*/run.json")).parent, "suspects").path)

    found = suspects("first")
    assert len(set(found[:20]) & set(rows.file[wrong])) >= 3
    rows["checked"] = np.where(rows.file == found[0], "x", "")
    assert suspects("second") == found[1:]
    split = pd.read_csv(next(Path("second").glob("*/split.csv")))
    assert list(split.file[split.checked == "x"]) == found[:1]


def test_a_sweep_compares_regressions_and_refuses_what_needs_classes(cli, sheets, no_figures):
    command = "task=folder", f"task.path={sheets[0]}/new", "task.labels=labels.csv"
    command += "task.columns.label=weight", "task.model=digitnet", "ensemble_size=2", "budget=0.2"
    cli("-m", *command, "method=hatch_b,mc_dropout,batch_ensemble,snapshot", "output_dir=o")
    assert (table("o").rmse < 200).all()
    assert table("o", "differences").nll_difference.notna().sum() == 3
    for setting in ("shift=true", "method=laplace", "method.stop=match"):
        assert "class" in cli(*command, setting, status=1).err
