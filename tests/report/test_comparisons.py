"""Differences with their intervals, and labels and costs that do not mislead."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import ROOT, image_folder, planned, predictions, table
from synthetic_results import make_result, write, write_runs
from torch import nn

from hatchrun import report
from hatchrun.cli.compose import compose
from hatchrun.experiment.planning import plan_runs
from hatchrun.models.inspection import inspect_model
from hatchrun.report import setups
from hatchrun.report.differences import Difference, Interval, interval
from hatchrun.report.figures import canvas, charts
from hatchrun.report.setups import ranked
from hatchrun.report.summary import answer


@given(st.integers(0, 1000), st.integers(2, 50))
def test_with_one_seed_it_is_the_paired_t_interval(seed, images):
    ours, theirs = np.random.default_rng(seed).exponential(size=(2, 1, images))
    expected = stats.ttest_rel(ours[0], theirs[0]).confidence_interval()
    assert interval(ours, theirs, True)[1:] == pytest.approx(expected)


def test_where_only_seeds_differ_it_is_welchs_interval():
    ours, theirs = np.array([1.0, 2, 4]), np.array([0.0, 1, 1, 3])
    expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert interval(*(np.tile(x[:, None], 9) for x in (ours, theirs)), False)[1:] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("between_seeds", [0, 0.03, 0.3])
def test_equal_methods_tie_about_95_times_in_100(between_seeds):
    random = np.random.default_rng(0)

    def scores(difficulty):
        own = random.normal(0, 0.3, 200) + random.normal(0, between_seeds, (3, 1))
        return difficulty + own + random.normal(0, 0.3, (3, 200))

    ties = [interval(scores(x), scores(x), True).is_tie for x in random.exponential(5, (600, 200))]
    assert 0.92 < np.mean(ties) < 0.995


def test_the_report_tests_each_setup_against_the_best(cli, no_figures):
    typed = (
        "method=vanilla",
        "recipe=fast",
        "budget=0.1",
        "train.lr=0.0001,0.04,0.0401",
        "seed=0,1,2",
    )
    assert "By NLL" in cli("-m", *typed, "output_dir=out").out
    rows, scores = table("out", "differences"), table("out").set_index("train.lr")
    assert rows["verdict"].tolist() == ["worse", "tie"]
    gaps = scores["nll"][rows["train.lr"]] - scores["nll"][scores["val_nll"].idxmin()]
    assert rows["nll_difference"].tolist() == pytest.approx(gaps.tolist())
    lines = Path("out/table1.tex").read_text().splitlines()
    bold = {
        rate: line.count(r"\textbf") for line in lines for rate in re.findall(r"lr=([\d.]+)", line)
    }
    assert bold == {"0.0001": 0, "0.04": 2, "0.0401": 2}
    assert ": a tie." in Path("out/report.html").read_text()
    for file in Path("out").glob("*/predictions.npz"):
        file.unlink()
    cli("report", "out")
    assert "it is untested" in Path("out/report.html").read_text()


def test_a_swept_setting_is_an_axis_and_is_in_the_legends(cli, no_figures, monkeypatch):
    cli("-m", "method=vanilla", "train.epochs=1", "train.lr=0.01,0.02", "output_dir=out")
    found, draw = setups.load(Path("out"), None)[0], charts.draw
    monkeypatch.undo()
    assert charts.draw is not draw
    drawn = {name: figure for name, figure, _ in charts.draw(found, canvas.palette([]))}
    assert drawn["nll_against_setting"].axes[0].get_xlabel() == "train.lr"
    assert "multiply-adds" in drawn["nll_against_cost"].axes[0].get_xlabel()
    for name in ("nll_against_cost", "risk_coverage"):
        (legend,) = drawn[name].legends
        assert ["train.lr=0.01" in text.get_text() for text in legend.texts[:2]] == [True, False]
        assert len({line.get_color() for line in legend.get_lines()[:2]}) == 2


def test_labels_say_what_was_done_and_multiply_adds_lead(cli, no_figures):
    typed = "method=hatch_b,mc_dropout", "recipe=paper,fast", "train.epochs=1", "ensemble_size=2"
    cli("-m", *typed, "method.samples=64", "output_dir=out")
    labels = [setup.label() for setup in setups.load(Path("out"), None)[0]]
    assert ["partly re-initialised" in label for label in labels] == [False, False, False, True]
    assert labels[0].startswith("MC-Dropout, 64 samples")
    heading = next(x for x in cli("report", "out").out.splitlines() if x.startswith("Cost"))
    assert heading.index("mult-adds") < heading.index("Seconds") < heading.index("Epochs")


@pytest.mark.parametrize(
    ("method", "recipe", "settings", "label"),
    [
        ("mc_dropout", "paper", {}, "MC-Dropout, 256 samples"),
        ("mc_dropout", "paper", {"method.samples": 64}, "MC-Dropout, 64 samples"),
        ("hatch_b", "paper", {}, "Hatch Ens B ×5"),
        ("hatch_b", "fast", {}, "Hatch Ens B ×5 (recipe=fast, partly re-initialised)"),
        ("hatch_b", "fast", {"method.keep": 1}, "Hatch Ens B ×5 (recipe=fast)"),
        ("hatch_b", "fast", {"task.checkpoint": "best.pt"}, "Hatch Ens B ×5 (recipe=fast)"),
        ("hatch_b", "fast", {"task.model": "timm/resnet18.a1"}, "Hatch Ens B ×5 (recipe=fast)"),
        ("deep_ens", "fast", {}, "Deep Ens ×5 (recipe=fast)"),
    ],
)
def test_a_format_1_run_keeps_its_label(tmp_path, no_figures, method, recipe, settings, label):
    """That format left out `method.samples` and `method.keep` where they had their defaults."""
    record = json.loads((ROOT / "tests/fixtures/format-1/run/run.json").read_text())
    record |= {"method": method, "recipe": recipe, "ensemble_size": 5, "shortened": False}
    record["settings"] |= settings
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert [setup.label() for setup in setups.load(tmp_path, None)[0]] == [label]
    report.build(tmp_path)
    assert label in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_one_network_stops_before_it_overfits_unless_told_otherwise():
    def epochs(*typed):
        return planned("method=vanilla", "recipe=fast", *typed).plan.members[0].training.epochs

    assert (epochs(), epochs("budget=1"), epochs("task.flip=true")) == (7.5, 30, 30)
    usual, told = (planned("method=vanilla", "recipe=fast", *x) for x in ((), ("budget=1",)))
    assert (usual.changed, told.changed) == ({}, {"budget": 1})


def test_a_folders_summary_is_what_predict_gives(cli, no_figures):
    image_folder(Path("photos"), (30, 30, 30))
    printed = cli("task=folder", "task.path=photos", "train.epochs=3", "output_dir=out").out
    (row,) = table("out").itertuples()
    assert f"{row.calibrated_nll:.4f}" in printed.partition("As predict gives it")[2]
    assert (
        f"a calibrated test NLL of {row.calibrated_nll:.4f}" in Path("out/report.html").read_text()
    )
    assert len(predictions("out")["labels"]) == 18


@pytest.mark.parametrize(
    ("typed", "shortened"),
    [
        ("seed=0", False),
        ("train.epochs=3", True),
        ("budget=0.5", True),
        ("budget=2", False),
        ("train.epochs=500", False),
    ],
)
def test_a_folder_run_that_trains_less_is_marked(tmp_path, typed, shortened):
    places = [f"task.path={image_folder(tmp_path / 'photos')}", f"data_dir={tmp_path / 'data'}"]
    runs, _ = plan_runs(compose(["task=folder", *places, typed], False, None, "config").settings)
    assert runs[0].shortened == shortened


def test_attention_counts_in_the_multiply_adds():
    layer, tokens, width = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 10, 16
    expected = tokens * (4 * width**2 + 2 * width * 64 + 2 * tokens * width)
    assert inspect_model(layer, torch.randn(1, tokens, width)).multiply_adds == expected


def test_tiny_imagenet_c_is_not_passed_off_as_the_test_images_corrupted(tmp_path, no_figures):
    result = make_result(extras=True)
    shift = [row | {"source": "TinyImageNet-C"} for row in result.shift]
    write(tmp_path / "run", replace(result, shift=shift))
    report.build(tmp_path)
    assert "other images than the clean test set" in (tmp_path / "report.html").read_text()


def test_a_tie_that_scores_below_a_loser_is_not_recommended(tmp_path):
    write_runs(
        tmp_path, *(make_result(method=x) for x in ("deep_ens", "hatch_b", "snapshot", "swag"))
    )
    found = ranked(setups.load(tmp_path, None)[0])
    best, close, loser, erratic = found
    erratic.run.cost["relative_multiply_adds"] = 1e-3

    def said(gap):
        gaps = Interval(0.01, -0.1, 0.1), Interval(0.2, 0.1, 0.3), Interval(gap, -1, 2)
        pairs = zip((close, loser, erratic), gaps, strict=True)
        return " ".join(answer(found, [Difference(setup, best, x, x) for setup, x in pairs]))

    advice = f"The cheapest of the tie is {erratic.label()}"
    assert advice in said(0.1) and advice not in said(0.5)
