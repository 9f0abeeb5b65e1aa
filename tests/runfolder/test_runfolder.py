import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.metrics import log_loss, roc_auc_score
from synthetic_results import make_result, write_runs

from hatchrun import metrics, runfolder
from hatchrun.runfolder import RUN_FILE, read_pictures, read_run, write_run
from hatchrun.runfolder.result import Outputs
from hatchrun.utils.errors import HatchrunError


def written(folder, result):
    write_run(folder, result)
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
    test = Outputs(members[0], members, np.zeros(1))
    run = written(tmp_path, make_result(size=2, images=1, k=2, test=test))
    assert [row["nll"] for row in run.by_size] == pytest.approx([200, 200 + np.log(2)])


def test_calibration_never_sees_the_test_labels(tmp_path):
    result = make_result()
    first = written(tmp_path, result).scores
    second = written(tmp_path, replace(result, labels=result.labels[::-1])).scores
    for name in ("temperature", "conformal_set_size", "val_nll"):
        assert first[name] == second[name]
    log_probs, labels = map(np.concatenate, zip(result.tuning, result.conformal, strict=True))
    assert first["val_nll"] == pytest.approx(log_loss(labels, np.exp(log_probs)))


def test_foreign_images_are_the_positives(tmp_path):
    result = make_result(extras=True)
    rows = {row["score"]: row for row in written(tmp_path, result).ood["mnist"]["scores"]}
    confidence = np.r_[result.test.log_probs.max(1), result.ood[1].log_probs.max(1)]
    expected = roc_auc_score(np.repeat([0, 1], 200), -confidence)
    assert rows["max_probability"]["auroc"] == pytest.approx(expected)
    assert set(rows) == {"max_probability", "entropy", "mutual_information"}
    assert all(row["auroc"] > 0.7 for row in rows.values())


def test_history_has_a_row_for_each_epoch(tmp_path):
    write_run(tmp_path, make_result(size=1))
    history = pd.read_csv(tmp_path / "history.csv")
    assert history.groupby("network")["epoch"].max().to_dict() == {"SeedNet": 10, "member 1": 6}


def test_pictures_are_kept_only_when_given(tmp_path):
    result = make_result(size=2, extras=True, features=[np.eye(8), np.eye(8)[:, :3]])
    pictures = read_pictures(written(tmp_path, result))
    most_uncertain = metrics.entropy(np.exp(result.test.log_probs)).argmax()
    assert np.array_equal(pictures["images"][0], result.test_images[most_uncertain])
    assert pictures["tsne"].shape == (2, 8, 2)
    assert read_pictures(written(tmp_path, make_result())) == {}


def test_numpy_scalars_are_written_as_numbers(tmp_path):
    assert written(tmp_path, make_result(train_images=np.int64(7))).train_images == 7


def test_a_failed_write_leaves_no_finished_run(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    write_run(tmp_path, make_result())
    monkeypatch.setattr(runfolder.np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_run(tmp_path, make_result(seed=1))
    assert {path.name for path in tmp_path.iterdir()} == {"history.csv", "predictions.npz"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: json.dumps(record | {"format_version": 2}), "Upgrade hatchrun"),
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
