"""No result is lost: not to a later one in the same folder, and not to a write that fails."""

import errno
from pathlib import Path

import pytest
import torch
from library_support import blobs, fit, mlp

import hatchrun
from hatchrun import HatchrunError, TrainingError

pytestmark = pytest.mark.usefixtures("no_figures")
X = blobs(20, seed=2)[0]


def fit_into(folder, model=None, **options):
    options = {"test_data": blobs(60, seed=1), "output_dir": folder} | options
    return fit(model or mlp(), blobs(), size=2, epochs=1, **options)


def saved(folder):
    return [hatchrun.load(path) for path in sorted(folder.glob("*/ensemble"))]


def same(a, b):
    return torch.allclose(a.predict(X).probs, b.predict(X).probs, atol=1e-6)


def fill_disk(monkeypatch, names):
    """No file can be written whose name has one of `names` in it."""

    def open_unless_full(path, mode="r", *arguments, real=Path.open, **options):
        if "r" not in mode and any(name in path.name for name in names):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_unless_full)


def test_the_same_call_again_leaves_one_result(tmp_path):
    first = fit_into(tmp_path)
    fit_into(tmp_path)
    (only,) = saved(tmp_path)
    assert same(only, first)


@pytest.mark.parametrize("options", [{}, {"test_data": None}])
def test_another_model_never_replaces_the_first(tmp_path, options):
    first = fit_into(tmp_path, **options)
    other = mlp()
    other[1] = torch.nn.Tanh()
    try:
        second = fit_into(tmp_path, other, **options)
    except HatchrunError as error:
        assert "output_dir" in str(error)
    else:
        assert any(same(each, second) for each in saved(tmp_path))
    assert any(same(each, first) for each in saved(tmp_path))


def test_a_different_result_under_the_same_name_is_kept_beside_the_new(
    tmp_path, monkeypatch, caplog
):
    first = fit_into(tmp_path)
    # As with another release of PyTorch: training changes, and no key shows it.
    monkeypatch.setattr("hatchrun.train.optim.SGD_RATE_FACTOR", 0.1)
    monkeypatch.setattr(torch, "__version__", "99")
    second = fit_into(tmp_path)
    fit_into(tmp_path)
    monkeypatch.undo()
    (new,), (old,) = saved(tmp_path), saved(tmp_path / "earlier")
    (kept,) = tmp_path.glob("earlier/*/environment.json")
    assert same(old, first) and same(new, second) and not same(old, new)
    assert torch.__version__ in kept.read_text()
    assert str(kept.parent) in caplog.text


@pytest.mark.parametrize("name", ["member-2", "history.csv", "run.json", "table1", "report.html"])
def test_the_ensemble_comes_with_the_error_of_a_failed_write(tmp_path, monkeypatch, name):
    expected = fit_into(None)
    fill_disk(monkeypatch, [name])
    with pytest.raises(TrainingError, match=r"No space left.*all the members") as caught:
        fit_into(tmp_path)
    assert same(caught.value.ensemble, expected)
    assert caught.value.ensemble.scores == expected.scores


def test_the_ensemble_outlives_any_fault_in_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr("hatchrun.report.figures.charts.draw", lambda *_: 1 / 0)
    with pytest.raises(TrainingError, match="report failed: ZeroDivisionError") as caught:
        fit_into(tmp_path)
    assert same(caught.value.ensemble, *saved(tmp_path))


def test_a_failed_write_leaves_the_earlier_result_whole(tmp_path, monkeypatch):
    fit_into(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*/**/*.json")}
    fill_disk(monkeypatch, ["history.csv"])
    with pytest.raises(TrainingError):
        fit_into(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/**/*.json")} == before


@pytest.mark.parametrize("names", [["network", "outputs-"], ["outputs-"]])
def test_a_full_store_or_log_does_not_stop_a_call(tmp_path, monkeypatch, caplog, names):
    expected = fit_into(None, method="hatch_b")
    fill_disk(monkeypatch, [*names, "run.log"])
    found = fit_into(tmp_path / "out", method="hatch_b", store_dir=tmp_path / "store")
    assert same(found, expected)
    assert "No space left" in caplog.text
