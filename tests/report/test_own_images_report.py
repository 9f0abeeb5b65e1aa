"""What the page and the terminal tell the owner of the images."""

import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn.metrics import confusion_matrix
from synthetic_results import calibrated, make_result, own_result, write_runs

from hatchrun import report
from hatchrun.report import details
from hatchrun.report.figures import confusion
from hatchrun.runfolder import read_run


@pytest.fixture
def build(tmp_path, no_figures):
    """Returns the terminal's text on one line, and the page's body."""

    def build(*results):
        write_runs(tmp_path, *results)
        terminal = report.build(tmp_path)
        assert max(map(len, terminal.splitlines())) <= 100
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        return " ".join(terminal.split()), page.partition("</h1>")[2]

    return build


def test_it_opens_with_what_predict_will_give(build, tmp_path):
    result = own_result(classes=["<b>", "b", "c", "rare"], skill=2)
    terminal, page = build(result)
    run = read_run(tmp_path / "run0")
    rule = next(row for row in run.acceptance if row["max_error"] == 0.1)
    for text in (terminal, html.unescape(page)):
        opening = re.split("Table", text)[0]
        assert f"{run.scores['acc']:.1%} of 200 test images" in opening
        assert f"NLL {run.scores['calibrated_nll']:.3f} (" in opening
        assert f"({rule['wrong']} of {rule['accepted']})" in opening
        assert "Weakest: " in opening
        assert "guessing" not in text
    assert "pooled: rare." in page and "pooled" not in terminal
    assert "<b>" not in page and "<img" not in page
    assert run.mistakes[0]["path"] in html.unescape(page) and "&lt;b&gt;/odd0.png" in page
    assert result.notes[0] in page and "left_out.csv" in page
    assert re.findall(r"Table (\d)", page) == ["4"]
    assert (tmp_path / "table1.csv").exists() and (tmp_path / "table1.tex").exists()


def changed(result, change):
    """`result` with `change` applied to its outputs on every split, and calibrated again."""
    splits = {name: change(getattr(result, name)) for name in ("tuning", "conformal", "test")}
    return calibrated(replace(result, **splits))


def test_no_class_is_named_where_none_is_often_accepted_wrongly(build):
    result = own_result(classes=["a", "b", "c", "rare"], skill=5)
    assert "Often accepted" not in build(result)[0]


def test_it_names_a_class_that_the_rule_lets_through_on_the_test_images(build):
    result = own_result(classes=["a", "b", "c", "rare"], skill=5)
    labels = result.labels.copy()
    labels[np.flatnonzero(labels == 0)[:6]] = 3
    terminal, page = build(replace(result, test=result.test._replace(targets=labels)))
    wrong, images = re.search(r"under a wrong label: rare \((\d) of (\d+)\)", terminal).groups()
    assert int(wrong) >= 4 and int(images) == np.count_nonzero(labels == 3)
    assert "Accepted wrongly at" in page and f"{int(wrong) / int(images):.1%}" in page


def test_with_a_bias_the_scores_are_those_of_the_labels_that_predict_gives(build, tmp_path):
    def skewed(outputs):
        return outputs._replace(pooled=log_softmax(outputs.pooled + np.array([6, 0, 0, 0]), axis=1))

    result = changed(own_result(skill=2), skewed)
    terminal, _ = build(result, own_result(method="deep_ens", skill=2))
    rows = pd.read_csv(tmp_path / "run0/predictions.csv")
    accuracy = (rows.label == rows.true_label).mean()
    assert accuracy > (result.test.pooled.argmax(1) == result.labels).mean() + 0.1
    table = pd.read_csv(tmp_path / "table1.csv", index_col="method")
    assert table.acc["hatch_b"] == pytest.approx(accuracy) and f"{accuracy:.4f}" in terminal
    (difference,) = pd.read_csv(tmp_path / "differences.csv").itertuples()
    assert difference.acc_difference == pytest.approx(accuracy - table.acc["deep_ens"])


@pytest.mark.parametrize("groups", [3, 8])
def test_few_groups_are_counted_and_widen_every_interval(build, tmp_path, groups):
    def grouped(outputs):
        """Each group is as hard as it can be, or as easy."""
        order = np.argsort(outputs.pooled[np.arange(len(outputs.targets)), outputs.targets])
        return outputs._replace(clusters=np.argsort(order) * groups // len(order))

    results = [own_result(skill=2), own_result(method="deep_ens", skill=1.5)]
    terminal, _ = build(*(changed(result, grouped) for result in results))
    assert f"200 test images in {groups} groups" in terminal
    assert "too few held-out groups: needs 45" in terminal
    assert ("Only accuracy has an interval" in terminal) == (groups == 3)
    table = pd.read_csv(tmp_path / "table1.csv")
    assert (table.acc_high - table.acc_low).min() > 0.35
    assert table.nll_low.isna().all() == (groups == 3)
    assert pd.read_csv(tmp_path / "differences.csv").verdict.tolist() == ["tie"]
    assert (
        max(np.ptp(x["recall_interval"]) for x in read_run(tmp_path / "run0").per_class[:3]) > 0.35
    )


def test_several_setups_keep_the_papers_tables_and_images_show_when_given(build):
    page = build(own_result(pictures=True, skill=1), own_result(method="deep_ens", skill=0.9))[1]
    assert re.findall(r"Table (\d)", page) == ["1", "2", "3", "4"]
    assert page.count("data:image/jpeg") == 40


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"held_out": 60}, "needs 114 accepted"),
        ({"skill": 1}, "too many held-out mistakes"),
        ({"tuning": None, "conformal": None}, "uncalibrated: NLL"),
        ({"images": 12}, "Without test images: class 3"),
    ],
)
def test_what_cannot_be_promised_is_said(build, changes, said):
    assert all(said in text for text in build(own_result(**changes)))


@pytest.mark.parametrize("make", [own_result, make_result])
def test_guessing_comes_first(build, make):
    terminal, page = build(make(skill=0, task="zebras"), own_result())
    assert terminal.startswith("No better than guessing: Hatch Ens B ×3 on zebras")
    assert re.search("<strong>(.*)", page)[1].startswith("No better than guessing")
    assert "train.epochs" in terminal.partition("folder,")[0]


@pytest.mark.parametrize("root", ["/home/ann/photos/", "C:\\Users\\ann\\photos\\"])
def test_no_absolute_path_is_shown(build, root):
    result = own_result(skill=2)
    paths = [root + path for path in result.test_paths]
    suspects = [result.suspects[0]._replace(path=paths[0])]
    page = build(replace(result, test_paths=paths, suspects=suspects))[1]
    assert not re.search(r"\bann\b", page) and f">{result.test_paths[0]}<" in page


@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 20, 21, 200]))
def test_the_confusion_matrix_keeps_the_worst_pair_and_true_counts(seed, classes):
    true, predicted = np.random.default_rng(seed).integers(classes, size=(2, 300))
    true[:30], predicted[:30] = classes - 1, 0
    full = confusion_matrix(true, predicted, labels=range(classes))
    rows, columns = np.nonzero(full)
    stored = {"true": rows, "predicted": columns, "images": full[rows, columns]}
    counts, names = confusion.matrix(stored, list(range(classes)))
    kept = names[:20]
    assert len(names) == min(classes, 21) and {0, classes - 1} <= set(kept)
    assert np.array_equal(counts[:20, :20], full[np.ix_(kept, kept)])
    assert np.array_equal(counts[:20].sum(1), full[kept].sum(1))


def test_a_share_is_not_rounded_to_perfection():
    assert list(map(details.percent, [0, 1e-5, 0.99999, 1])) == ["0.0%", "0.1%", "99.9%", "100.0%"]
