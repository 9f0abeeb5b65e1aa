import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.metrics import confusion_matrix, log_loss, precision_score, recall_score, roc_auc_score
from synthetic_results import make_result, own_result, write, write_runs

from hatchrun import metrics
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import Outputs
from hatchrun.runfolder import RUN_FILE, read_pictures, read_run, scores
from hatchrun.runfolder.result import Suspect
from hatchrun.utils.errors import HatchrunError


def written(folder, result):
    write(folder, result)
    return read_run(folder)


def test_scores_can_be_recomputed_from_the_predictions(tmp_path):
    run = written(tmp_path, make_result())
    with np.load(tmp_path / "predictions.npz") as arrays:
        labels, probs, members = arrays["labels"], arrays["probs"], arrays["member_probs"]
    assert members.shape == (3, 200, 4)
    assert probs == pytest.approx(members.mean(0), abs=1e-6)
    assert run.scores["nll"] == pytest.approx(metrics.nll(probs, labels), rel=1e-12)
    assert run.scores["single_nll"] == pytest.approx(log_loss(labels, members[0]))
    assert run.by_size[1]["nll"] == pytest.approx(log_loss(labels, members[:2].mean(0)))
    assert run.jsd[2][0] == pytest.approx(metrics.jsd(members[0], members[2]), rel=1e-5)


def test_first_members_average_probabilities_in_log_space(tmp_path):
    members = log_softmax(np.array([[[0, 200]], [[0, 300]]], dtype="float32"), axis=2)
    test = Outputs(members[0], np.zeros(1, int), disagreement=np.zeros(1), members=members)
    run = written(tmp_path, make_result(size=2, images=1, k=2, test=test, conformal=None))
    assert [row["nll"] for row in run.by_size] == pytest.approx([200, 200 + np.log(2)])


def test_calibration_never_sees_the_test_labels(tmp_path):
    result = make_result()
    first = written(tmp_path, result).scores
    relabelled = result.test._replace(targets=result.labels[::-1])
    second = written(tmp_path, replace(result, test=relabelled)).scores
    assert first["nll"] != second["nll"]
    for name in ("temperature", "conformal_set_size", "val_nll"):
        assert first[name] == second[name]
    log_probs, labels = (np.r_[result.tuning[i], result.conformal[i]] for i in (0, 1))
    assert first["val_nll"] == pytest.approx(log_loss(labels, np.exp(log_probs)))


def test_out_of_distribution_images_are_the_positives(tmp_path):
    result = make_result(extras=True)
    rows = {row["score"]: row for row in written(tmp_path, result).ood["mnist"]["scores"]}
    confidence = np.r_[result.test.pooled.max(1), result.ood[1].pooled.max(1)]
    expected = roc_auc_score(np.repeat([0, 1], 200), -confidence)
    assert rows["max_probability"]["auroc"] == pytest.approx(expected)
    assert set(rows) == {"max_probability", "entropy", "mutual_information"}
    assert all(row["auroc"] > 0.7 for row in rows.values())


def test_the_distance_is_a_score_for_out_of_distribution_images():
    result = own_result()
    far = result.test._replace(distances=result.test.distances + 0.5)
    row = scores.evaluate(replace(result, ood=("far", far)))["ood"]["far"]["scores"][-1]
    expected = roc_auc_score(np.repeat([0, 1], 200), np.r_[result.test.distances, far.distances])
    assert (row["score"], row["auroc"]) == ("distance", pytest.approx(expected))


def test_the_csv_files_agree_with_scikit_learn_and_each_other(tmp_path):
    result = own_result(classes=["=1+1", "b", 'é,"', "rare"], skill=2)
    run = written(tmp_path, result)
    classes, rows, suspects, left_out = (
        pd.read_csv(tmp_path / f"{name}.csv")
        for name in ("classes", "predictions", "suspects", "left_out")
    )
    names = ["'=1+1", *result.classes[1:]]
    assert " ".join(classes) == "class images precision recall coverage"
    assert (
        " ".join(rows)
        == "path true_label label confidence entropy mutual_information unfamiliar set distance"
    )
    assert " ".join(suspects) == "path label suggested_label score"
    assert suspects.iloc[0].tolist() == ["'=1+1/odd0.png", "'=1+1", "b", 1]
    assert left_out.to_numpy().tolist() == [list(result.left_out[0])]
    assert classes["class"].tolist() == names

    pair, options = (rows.true_label, rows.label), {"average": None, "zero_division": np.nan}
    for column, reference in [("precision", precision_score), ("recall", recall_score)]:
        np.testing.assert_allclose(classes[column], reference(*pair, labels=names, **options))
    matrix = np.zeros((4, 4))
    matrix[run.confusion["true"], run.confusion["predicted"]] = run.confusion["images"]
    assert np.array_equal(matrix, confusion_matrix(*pair, labels=names))
    covered = [
        result.classes[k] in json.loads(s) for k, s in zip(result.labels, rows.set, strict=True)
    ]
    assert classes.coverage.tolist() == pytest.approx(
        pd.Series(covered).groupby(result.labels).mean().tolist()
    )

    logits = result.test.pooled / run.scores["temperature"] + np.array(run.bias)
    calibrated = np.exp(log_softmax(logits, axis=1))
    assert rows.confidence.tolist() == pytest.approx(calibrated.max(1), rel=1e-5)
    wrong = rows[rows.label != rows.true_label]
    assert [m["index"] for m in run.mistakes] == wrong.confidence.nlargest(20).index.tolist()
    rule = Calibration.fit(result.tuning, result.conformal).accept_from(0.1)
    accepted = (calibrated.max(1) >= rule) & ~rows.unfamiliar
    (row,) = (row for row in run.acceptance if row["max_error"] == 0.1)
    assert (row["accepted"], row["wrong"]) == (accepted.sum(), accepted[wrong.index].sum())
    assert 0 < row["wrong"] < row["accepted"] < 200 - rows.unfamiliar.sum() < 200
    assert run.pooled_classes == [3]


@pytest.mark.parametrize(
    ("share", "signal", "prior", "beaten"),
    [(0.5, 0, 0.5, False), (0.05, 0, 0.05, False), (0.05, 1, 0.05, True), (0.05, 1.5, 0.5, True)],
)
def test_guessing_is_told_from_learning(share, signal, prior, beaten):
    """The last two have no better accuracy than the commonest class, yet have learnt."""
    rng = np.random.default_rng(0)
    labels = (rng.random(2000) < share).astype(int)
    odds = max(signal, 0.2) * (signal * (labels - 0.5) + rng.normal(size=2000))
    log_probs = log_softmax(np.c_[0 * odds, odds + np.log(prior / (1 - prior))], axis=1)
    test = Outputs(log_probs, labels, disagreement=np.zeros(2000), members=[log_probs])
    result = make_result(size=1, images=2000, k=2, test=test, tuning=None)
    found = scores.evaluate(result)["guessing"]
    assert found["beaten"] == beaten
    assert found["nll"] == pytest.approx(log_loss(labels, np.full(2000, labels.mean())))


def test_chunks_change_nothing_and_bound_the_memory(tmp_path, monkeypatch):
    result = own_result(k=200, images=2000, held_out=60)
    whole = written(tmp_path / "whole", result)
    listed = result.test._replace(members=list(result.test.members))
    monkeypatch.setattr("hatchrun.runfolder.chunks._VALUES_AT_ONCE", 30_000)
    tracemalloc.start()
    write(tmp_path, replace(result, test=listed))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 200 * 8  # one copy of the probabilities
    chunked = read_run(tmp_path)
    assert (chunked.scores, chunked.by_size) == (whole.scores, whole.by_size)
    np.testing.assert_allclose(chunked.jsd, whole.jsd)
    for name in ("predictions.csv", "classes.csv"):
        assert (tmp_path / name).read_bytes() == (whole.folder / name).read_bytes()
    with np.load(tmp_path / "predictions.npz") as arrays:
        np.testing.assert_allclose(arrays["member_probs"], np.exp(result.test.members), rtol=1e-6)


def test_writing_again_clears_old_files_and_drafts_but_not_the_users(tmp_path):
    write(tmp_path, own_result(pictures=True))
    mine = {"predictions.csv": "path,label\n", ".notes.draft": ""}
    for name, text in (mine | {".predictions.npz.0123abcd.draft": ""}).items():
        (tmp_path / name).write_text(text)
    write(tmp_path, make_result())
    ours = {RUN_FILE, "history.csv", "classes.csv", "predictions.npz"}
    assert {path.name for path in tmp_path.iterdir()} == ours | set(mine)


def test_a_path_that_is_not_unicode_keeps_its_bytes(tmp_path):
    run = written(tmp_path, own_result(suspects=[Suspect("caf\udce9.png", "a", "b", 1.0)]))
    assert run.suspects[0]["path"] == "caf?.png"
    assert b"caf\xe9.png" in (tmp_path / "suspects.csv").read_bytes()


def test_history_has_a_row_for_each_epoch(tmp_path):
    write(tmp_path, make_result(size=1))
    history = pd.read_csv(tmp_path / "history.csv")
    assert history.groupby("network")["epoch"].max().to_dict() == {"SeedNet": 10, "member 1": 6}


def test_pictures_are_kept_only_when_given(tmp_path):
    result = make_result(size=2, extras=True, features=[np.eye(8), np.eye(8)[:, :3]])
    pictures = read_pictures(written(tmp_path, result))
    most_uncertain = metrics.entropy(np.exp(result.test.pooled)).argmax()
    assert np.array_equal(pictures["images"][0], result.test_images[most_uncertain])
    assert pictures["tsne"].shape == (2, 8, 2)
    result = own_result(pictures=True, skill=2)
    run = written(tmp_path, result)
    pictures = read_pictures(run)
    assert np.array_equal(pictures["mistakes"][1], result.test_images[run.mistakes[1]["index"]])
    assert np.array_equal(pictures["suspects"], result.suspect_images[:20])
    assert read_pictures(written(tmp_path, own_result())) == {}


def test_numpy_scalars_are_written_as_numbers(tmp_path):
    assert written(tmp_path, make_result(train_images=np.int64(7))).train_images == 7


def test_a_failed_write_leaves_no_finished_run(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    write(tmp_path, make_result())
    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path, make_result(seed=1))
    assert {path.name for path in tmp_path.iterdir()} == {
        "history.csv",
        "classes.csv",
        "predictions.npz",
    }


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: json.dumps(record | {"format_version": 4}), "Upgrade hatchrun"),
        (lambda record: json.dumps(record | {"notes": None}), "`notes` is missing"),
        (lambda record: json.dumps(record | {"scores": None}), "`scores` is missing"),
        (lambda record: json.dumps(record | {"scores": {}}), "damaged"),
        (lambda record: json.dumps(record | {"by_size": [1]}), "damaged"),
        (lambda record: json.dumps(record)[:500], "damaged"),
        (lambda record: "[]", "damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused_by_name(tmp_path, edit, message):
    (folder,) = write_runs(tmp_path, make_result())
    path = folder / RUN_FILE
    path.write_text(edit(json.loads(path.read_text())))
    with pytest.raises(HatchrunError, match=f"run0.*{message}"):
        read_run(folder)
