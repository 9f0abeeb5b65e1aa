"""Members that share a trunk, through the library."""

import copy
import errno
import os
import shutil
import tempfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support import manifest, needs_onnx, onnx_session, stored, table
from torch import nn

import hatchrun
from hatchrun import HatchrunError, metrics
from hatchrun.inference.onnx.export import export
from hatchrun.tasks.trunk import activations
from hatchrun.utils import checksummed

pytestmark = pytest.mark.usefixtures("no_figures", "in_one_process")
DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images / 16).float()[:, None], torch.tensor(DIGITS.target)
TRAIN, HELD_OUT, TEST = (X[:300], Y[:300]), (X[300:400], Y[300:400]), (X[400:600], Y[400:600])


class Counted(nn.Identity):
    """Records the size of each real batch that passes through any copy of it in this process."""

    sizes: ClassVar[list[int]] = []

    def forward(self, x):
        if not torch.compiler.is_exporting() and len(x) > 3:  # models are traced on up to three
            Counted.sizes.append(len(x))
        return x


def network():
    layers = OrderedDict(count=Counted(), conv1=nn.Conv2d(1, 24, 3, padding=1), act1=nn.ReLU())
    layers |= OrderedDict(conv2=nn.Conv2d(24, 16, 3), norm=nn.BatchNorm2d(16), act2=nn.ReLU())
    layers |= OrderedDict(flatten=nn.Flatten(), hidden=nn.Linear(576, 32), act3=nn.ReLU())
    return nn.Sequential(OrderedDict(layers, head=nn.Linear(32, 10)))


@pytest.fixture(scope="module")
def seednet():
    return hatchrun.fit(network, TRAIN, "vanilla", epochs=3, validation=0).members[0]


def hatch(model, train=TRAIN, **options):
    options = {"ensemble_size": 3, "epochs": 2, "validation_data": HELD_OUT} | options
    Counted.sizes.clear()
    return hatchrun.hatch(model, train, **options)


def inputs_run(model, train=TRAIN, **options):
    """The inputs that go through the first layer, counting those on which `hatch` first scores."""
    hatch(model, train, **options)
    return sum(Counted.sizes)


@needs_onnx
def test_the_trunk_is_kept_saved_and_run_once(seednet, tmp_path):
    ensemble = hatch(seednet, test_data=TEST, output_dir=tmp_path)
    for member in ensemble.members:
        assert member.conv2.weight is ensemble.members[0].conv2.weight
        torch.testing.assert_close(member.norm.state_dict(), seednet.norm.state_dict())
        assert member.hidden.out_features > 32
    Counted.sizes.clear()
    probs = ensemble.predict(TEST[0], calibrated=False).probs
    assert sum(Counted.sizes) == 200
    whole = torch.stack([member(TEST[0]).softmax(1) for member in ensemble.members]).mean(0)
    torch.testing.assert_close(probs, whole)
    assert table(tmp_path).nll.item() == pytest.approx(metrics.nll(probs, TEST[1]), abs=1e-5)
    trunk, tops = (
        64 * 24 * 9 + 36 * 16 * 216,
        sum(586 * x.hidden.out_features for x in ensemble.members),
    )
    assert table(tmp_path, "table2").prediction_multiply_adds.item() == trunk + tops

    ensemble.save(tmp_path / "again")
    for folder in tmp_path.glob("**/manifest.json"):
        assert manifest(folder.parent)["share"] == "flatten"
        files = [x.name for x in folder.parent.iterdir() if b"conv2.weight" in x.read_bytes()]
        assert files == ["trunk.safetensors"]
        loaded = hatchrun.load(folder.parent, network())
        torch.testing.assert_close(loaded.predict(TEST[0], calibrated=False).probs, probs)

    import onnx

    export(loaded, tmp_path / "model.onnx")
    assert [x.op_type for x in onnx.load(tmp_path / "model.onnx").graph.node].count("Conv") == 2
    session = onnx_session(tmp_path / "model.onnx")
    (found,) = session.run(["probs"], {"input": X[:9].numpy()})
    np.testing.assert_allclose(found, ensemble.predict(X[:9]).probs, atol=1e-4)


def test_no_cached_input_goes_through_the_trunk_again(seednet, tmp_path):
    first = inputs_run(seednet, store_dir=tmp_path)
    cached = inputs_run(seednet, store_dir=tmp_path, seed=1, ensemble_size=2)
    assert first - cached == 400 and cached < 300
    ten_more = X[600:610].tolist() + X[:300].tolist(), [*Y[600:610], *Y[:300]]
    assert inputs_run(seednet, ten_more, store_dir=tmp_path) - cached == 10


@pytest.mark.parametrize("trouble", ["interrupted", "damaged"])
def test_only_what_the_cache_lacks_is_computed_again(seednet, tmp_path, monkeypatch, trouble):
    monkeypatch.setattr(activations, "FILE_BYTES", 1)
    expected = hatch(seednet, store_dir=tmp_path).predict(X).probs
    file = min(tmp_path.glob("**/trunks/*/*"), key=lambda file: file.stat().st_size)
    if trouble == "damaged":
        file.write_bytes(file.read_bytes()[:-8] + b"12345678")
    else:
        file.unlink()
    forget_networks(tmp_path)
    again, repairing = hatch(seednet, store_dir=tmp_path), sum(Counted.sizes)
    assert torch.equal(again.predict(X).probs, expected)
    assert 0 < repairing - inputs_run(seednet, store_dir=tmp_path) <= 50


def test_a_second_command_never_replaces_the_files_of_the_first(seednet, tmp_path, monkeypatch):
    expected = hatch(seednet, store_dir=tmp_path).predict(X).probs
    first = {file: file.read_bytes() for file in tmp_path.glob("**/trunks/*/*")}
    with monkeypatch.context() as patch:  # as if it had looked before the first wrote anything
        glob = Path.glob
        patch.setattr(Path, "glob", lambda *x: (f for f in glob(*x) if f not in first))
        hatch(seednet, store_dir=tmp_path, seed=1)
    assert len([*tmp_path.glob("**/trunks/*/*")]) == 2 * len(first)
    assert all(file.read_bytes() == contents for file, contents in first.items())
    forget_networks(tmp_path)
    assert torch.equal(hatch(seednet, store_dir=tmp_path).predict(X).probs, expected)


def forget_networks(store):
    for entry in stored(store):
        shutil.rmtree(entry.parent)


def with_free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


def refuse_new_outputs(monkeypatch, error):
    write = checksummed.write

    def failing(path, *contents):
        if "trunks" in path.parts:
            raise OSError(error, os.strerror(error))
        write(path, *contents)

    monkeypatch.setattr(checksummed, "write", failing)


@pytest.mark.parametrize("trouble", ["read-only", "full"])
def test_a_cache_that_cannot_grow_is_still_read(seednet, tmp_path, monkeypatch, trouble):
    expected = hatch(seednet, store_dir=tmp_path).predict(X).probs
    forget_networks(tmp_path)
    refuse_new_outputs(monkeypatch, errno.EROFS)
    if trouble == "full":
        with_free_bytes(monkeypatch, 1000)
    else:
        monkeypatch.setattr(os, "access", lambda path, _: "trunks" not in Path(path).parts)
    again, inputs = hatch(seednet, store_dir=tmp_path), sum(Counted.sizes)
    assert torch.equal(again.predict(X).probs, expected)
    assert inputs < 300
    ten_more = (X[300:310] + 1).tolist() + X[:300].tolist(), [*Y[300:310], *Y[:300]]
    assert inputs_run(seednet, ten_more, store_dir=tmp_path) < inputs + 100


def test_other_outputs_in_the_cache_are_not_room(seednet, tmp_path, monkeypatch):
    hatch(seednet, (X[600:1600], Y[600:1600]), store_dir=tmp_path)
    files = set(tmp_path.glob("**/trunks/*/*"))
    with_free_bytes(monkeypatch, 100_000)
    assert inputs_run(seednet, store_dir=tmp_path) < 4 * 300  # and not once for each member
    assert set(tmp_path.glob("**/trunks/*/*")) == files


def test_a_disk_that_fills_up_changes_no_result(seednet, monkeypatch, caplog):
    expected = hatch(seednet).predict(X).probs
    refuse_new_outputs(monkeypatch, errno.ENOSPC)
    torch.testing.assert_close(hatch(seednet).predict(X).probs, expected, atol=2e-3, rtol=0)
    assert "No space left" in caplog.text


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.register_buffer("gain", torch.tensor(gain), persistent=False)

    def forward(self, x):
        return self.gain * x


def test_a_trunk_with_another_unsaved_buffer_has_its_own_outputs(seednet, tmp_path):
    def probs(gain, store):
        model = copy.deepcopy(seednet)
        model.count = Gain(gain)
        return hatch(model, store_dir=store).predict(X).probs

    probs(0.5, tmp_path)
    forget_networks(tmp_path)
    assert torch.equal(probs(1.0, tmp_path), probs(1.0, tmp_path / "empty"))


def test_without_a_store_the_cache_is_removed(seednet, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    hatch(seednet)
    assert not list(tmp_path.iterdir())


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(1, 8, 8), Y[index]


@pytest.mark.parametrize("cause", ["augmented", "no room"])
def test_without_a_cache_the_trunk_runs_once_for_each_batch(seednet, monkeypatch, cause):
    if cause == "no room":
        with_free_bytes(monkeypatch, 0)
    data = Jittered() if cause == "augmented" else (X[:96], Y[:96])
    model = nn.Sequential(*copy.deepcopy(seednet))
    model.insert(9, nn.Dropout())
    options = {"batch_size": 32, "validation_data": None}
    three = hatch(model, data, **options)
    # `hatch` tries the model twice and scores it, and then trains two epochs.
    assert Counted.sizes == [6, 6] + [32] * 3 * (1 + 2)
    first, second = (member[7].weight[:32] for member in three.members[:2])
    assert not torch.equal(first, second)
    alone = hatch(model, data, ensemble_size=1, **options)
    torch.testing.assert_close(
        alone.members[0].state_dict(), three.members[0].state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"share": "head"}, "share=head cannot be shared.*none, act1, conv2, flatten, act3"),
        ({"share": "conv9"}, "cannot be shared"),
        ({"share": "act2", "layers": ["conv1"]}, "freezes conv1"),
    ],
)
def test_a_cut_that_cannot_be_shared_is_refused(seednet, options, expected):
    with pytest.raises(HatchrunError, match=expected):
        hatch(seednet, **options)


@pytest.mark.parametrize("options", [{"layers": ["conv1"]}, {"share": "none"}, {"recipe": "paper"}])
def test_these_train_unshared(seednet, options):
    member = hatch(seednet, ensemble_size=1, **options).members[0]
    assert not torch.equal(member.conv1.bias[:24], seednet.conv1.bias)


@pytest.mark.parametrize("method", ["deep_ens", "mc_dropout", "snapshot"])
def test_other_methods_share_trained_weights_too(seednet, method, tmp_path):
    ensemble = hatch(seednet, method=method, test_data=TEST)
    ensemble.save(tmp_path)
    loaded = hatchrun.load(tmp_path, network())
    assert torch.equal(loaded.members[-1].conv2.weight, seednet.conv2.weight)
    nll = metrics.nll(loaded.predict(TEST[0]).probs, TEST[1])
    assert nll == pytest.approx(ensemble.scores["calibrated_nll"], abs=1e-5)


def test_from_scratch_the_trunk_is_the_seednets_even_if_that_is_trained_again(
    tmp_path, monkeypatch
):
    def fit(**options):
        return hatchrun.fit(network, TRAIN, epochs=4, share="act2", store_dir=tmp_path, **options)

    first = fit(ensemble_size=2)
    assert metrics.accuracy(first.predict(TEST[0]).probs, TEST[1]) > 0.7
    shutil.rmtree(next(x for x in stored(tmp_path) if b"conv1.weight" in x.read_bytes()).parent)
    monkeypatch.setattr("hatchrun.train.optim.SGD_RATE_FACTOR", 1.0)  # as another CPU would differ
    second = fit(ensemble_size=2)
    assert not torch.equal(first.members[0].conv1.weight, second.members[0].conv1.weight)
    assert not torch.equal(first.members[1].head.weight, second.members[1].head.weight)
    with pytest.raises(HatchrunError, match="no trunk"):
        fit(method="deep_ens")


def test_a_regression_on_a_table_keeps_its_units_above_a_trunk():
    x = 1000 * torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(
        nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    ensemble = hatchrun.fit(model, (x, 50 + x[:, 0] / 100), ensemble_size=2, epochs=20, share="1")
    assert (ensemble.predict(x).mean[:, 0] - 50 - x[:, 0] / 100).abs().mean() < 1
