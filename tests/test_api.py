import copy
import doctest
import inspect
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, load_wine
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import hatchrun
from hatchrun import HatchrunError, metrics
from hatchrun.api.options import FitOptions
from hatchrun.models.forward import prediction_batch_size
from hatchrun.models.inspection import inspect_model
from hatchrun.models.zoo.builtin import digitnet

DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images / 16).float()[:, None], torch.tensor(DIGITS.target)
TRAIN, HELD_OUT, TEST = (X[:900], Y[:900]), (X[900:1200], Y[900:1200]), (X[1200:], Y[1200:])


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8)
        self.hidden, self.out = nn.Linear(288, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        return self.out(self.hidden(x.view(x.size(0), -1)).relu())  # fails under channels_last


def mlp(inputs=3, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


@pytest.fixture(scope="module")
def fitted():
    return hatchrun.fit(Custom(), TRAIN, ensemble_size=3, epochs=3)


def test_fit_gives_a_calibrated_ensemble_of_different_widths(fitted):
    found = fitted.predict(TEST[0], coverage=0.9)
    assert metrics.accuracy(found.probs, TEST[1]) > 0.9
    assert len({member.conv.out_channels for member in fitted.members}) == len(fitted) == 3
    assert fitted.calibration.confidences
    assert found.sets.shape == found.probs.shape
    torch.testing.assert_close(found.entropy, torch.special.entr(found.probs).sum(1))

    with torch.no_grad():
        members = torch.stack([member(TEST[0]).softmax(1) for member in fitted.members])
    raw = fitted.predict(TEST[0], calibrated=False)
    torch.testing.assert_close(raw.probs, members.mean(0))
    expected = raw.entropy - torch.special.entr(members).sum(2).mean(0)
    torch.testing.assert_close(raw.mutual_information, expected)


@pytest.mark.parametrize(
    "wrap", [torch.Tensor.numpy, TensorDataset, lambda x: DataLoader(x, 7), torch.Tensor.double]
)
def test_predict_takes_what_users_have(fitted, wrap):
    torch.testing.assert_close(fitted.predict(wrap(X[:20])).probs, fitted.predict(X[:20]).probs)


def test_the_callers_model_and_random_state_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Custom()
    before, state, python = copy.deepcopy(model), torch.get_rng_state(), random.getstate()
    results = [hatchrun.fit(model, TRAIN, ensemble_size=2, epochs=1, seed=s) for s in (0, 0, 1)]
    hatchrun.hatch(model, TRAIN, ensemble_size=1, epochs=1)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)
    assert random.getstate() == python
    assert not list(tmp_path.iterdir())
    same, again, other = (result.predict(X).probs for result in results)
    assert torch.equal(same, again)
    assert not torch.equal(same, other)


def test_hatch_improves_on_a_trained_model_and_calibrates_only_on_unseen_data():
    seednet = hatchrun.fit(digitnet(10, 1, 8), TRAIN, "vanilla", epochs=5, recipe="paper").members[
        0
    ]
    plain = hatchrun.hatch(seednet, TRAIN)
    single = metrics.nll(seednet(TEST[0]).softmax(1), TEST[1])
    assert metrics.nll(plain.predict(TEST[0]).probs, TEST[1]) < single
    assert plain.calibration.temperature == 1
    with pytest.raises(HatchrunError, match="held-out"):
        plain.predict(X, coverage=0.9)
    calibrated = hatchrun.hatch(seednet, TRAIN, 2, validation_data=HELD_OUT)
    assert len(calibrated.calibration.scores) == 150


def test_ensemble_gives_reinitialised_copies():
    torch.manual_seed(0)
    members = hatchrun.ensemble(model := mlp(), num_members=4)
    assert isinstance(members, nn.ModuleList)
    assert len({each[0].weight.sum().item() for each in [model, *members]}) == 5


@pytest.mark.parametrize(
    ("scale", "shape"), [(1, (-1, 1)), (1, (-1,)), (1e4, (-1, 1)), (1e-3, (-1, 1))]
)
def test_regression_in_any_units(scale, shape):
    torch.manual_seed(0)
    x = torch.randn(400, 3)
    y = ((x[:, 0] - x[:, 1] + 5) * scale).view(shape)
    ensemble = hatchrun.fit(mlp(), (x, y), ensemble_size=3, epochs=15)
    near, far = ensemble.predict(x), ensemble.predict(x * 10)
    assert (near.mean.flatten() - y.flatten()).square().mean() < 0.02 * y.var()
    assert far.disagreement.mean() > 5 * near.disagreement.mean()
    members = torch.stack([member(x) for member in ensemble.members]).detach()
    torch.testing.assert_close(near.disagreement, members.var(0, correction=0))
    hatched = hatchrun.hatch(ensemble.members[0], (x, y), 2).predict(x)
    assert (hatched.mean.flatten() - y.flatten()).square().mean() < 0.05 * y.var()


class Ending(nn.Module):
    def __init__(self, end, outputs=1):
        super().__init__()
        self.body, self.end = mlp(3, outputs), end

    def forward(self, x):
        return self.end(self.body(x))


@pytest.mark.parametrize(
    ("model", "loss", "scale"),
    [
        (Ending(torch.squeeze), None, 1000),
        (Ending(torch.relu_), None, 1),
        (nn.Sequential(*mlp()[:2], nn.Linear(32, 1, bias=False)), None, 1000),
        (mlp(), nn.MSELoss(), 1000),
        (mlp(), nn.functional.l1_loss, 1e-3),
    ],
)
def test_regression_however_the_model_ends_and_whatever_the_loss(model, loss, scale):
    x = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] + 4) * scale
    ensemble = hatchrun.fit(model, (x, y), ensemble_size=2, epochs=15, loss=loss)
    assert (ensemble.predict(x, batch_size=399).mean.flatten() - y).square().mean() < 0.05 * y.var()


def test_targets_that_the_model_cannot_reach_are_refused():
    x = torch.randn(50, 3)
    with pytest.raises(HatchrunError, match="Scale them"):
        hatchrun.fit(Ending(nn.Softplus()), (x, x[:, 0] + 5000))


def test_a_frozen_backbone_stays_as_it_is():
    backbone = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8)).requires_grad_(False)
    backbone[1].running_mean.fill_(0.3)
    x = torch.randn(100, 3)
    for train in (hatchrun.fit, hatchrun.hatch):
        ensemble = train(nn.Sequential(backbone, mlp(8, 3)), (x, x.argmax(1)), epochs=1)
        torch.testing.assert_close(ensemble.members[0][0].state_dict(), backbone.state_dict())


def test_other_methods_keep_the_architecture():
    member = hatchrun.fit(Custom(), TRAIN, "deep_ens", 1, epochs=1).members[0]
    assert repr(member) == repr(Custom())


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(9, 8), nn.Linear(8, 2)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        return self.out(self.encoder(self.embed(x), src_key_padding_mask=x == 0).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_with_a_padding_mask(tmp_path):
    x = torch.randint(1, 9, (200, 4), generator=torch.Generator().manual_seed(0))
    y = (x == 1).any(1)
    hatchrun.fit(Tokens(), (x, y), ensemble_size=2).save(tmp_path)
    ensemble = hatchrun.load(tmp_path, Tokens())
    assert metrics.accuracy(ensemble.predict(x).probs, y.long()) > 0.9
    assert ensemble.predict(x[:, :3]).probs.shape == (200, 2)


def test_a_table_of_numbers_and_flags():
    frame = pd.DataFrame({"a": np.linspace(-1, 1, 200), "b": 1, "c": np.arange(200) % 2 == 0})
    found = hatchrun.fit(mlp(3, 2), (frame, frame.c), ensemble_size=1).predict(frame[::-1])
    assert found.label.tolist() == frame.c[::-1].tolist()


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (X * torch.nan, "NaN"),
        (X.byte(), "uint8"),
        (X[0], "Expected inputs"),
        (X.permute(0, 2, 3, 1), "Expected inputs"),
        ((X, Y), "numbers"),
        ([], "nothing"),
        ("photo.png", "tensors"),
    ],
)
def test_predict_refuses_what_it_would_get_wrong(fitted, x, expected):
    with pytest.raises(HatchrunError, match=expected):
        fitted.predict(x)


def test_the_wrong_model_of_the_right_shape_is_refused(tmp_path):
    x = torch.randn(50, 3)
    hatchrun.hatch(nn.DataParallel(Ending(torch.tanh, 3)), (x, x.argmax(1)), 1).save(tmp_path)
    assert len(hatchrun.load(tmp_path, Ending(torch.tanh, 3), torch.device("cpu"))) == 1
    with pytest.raises(HatchrunError, match="computes something else"):
        hatchrun.load(tmp_path, Ending(torch.sigmoid, 3))


def test_inputs_that_nobody_standardised():
    x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0)) * 100
    model = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 2))
    labels = (x[:, 0] > x[:, 1]).long()
    found = hatchrun.fit(model, (x, labels), ensemble_size=2).predict(x)
    assert metrics.accuracy(found.probs, labels) > 0.95


def test_a_loss_of_ones_own():
    weighted = nn.CrossEntropyLoss(torch.tensor([0.0] + [1.0] * 9))
    found = hatchrun.fit(Custom(), TRAIN, "vanilla", epochs=2, loss=weighted).predict(
        X, calibrated=False
    )
    assert set(found.label.tolist()) == set(range(1, 10))


class Noisy(Dataset):
    def __init__(self, seen):
        self.seen = seen

    def __len__(self):
        return 32

    def __getitem__(self, index):
        draws = (torch.rand(()).item(), random.random(), np.random.rand())
        self.seen.append(draws)
        return torch.tensor(draws), index % 2


def test_a_dataset_stays_random_across_epochs_and_members_yet_repeats_by_seed():
    first, second = [], []
    for seen in (first, second):
        hatchrun.fit(mlp(3, 2), Noisy(seen), "deep_ens", 2, epochs=3, validation=0)
    draws = np.array(first[-2 * 3 * 32 :])  # two members of three epochs
    assert len(np.unique(draws)) == draws.size
    assert first == second


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ((X, Y[:5]), {}, "N targets"),
        ((X, Y + (Y > 0) * (Y < 5) * 10 * (torch.arange(len(Y)) % 2)), {}, "labels from 0 to 14"),
        ((X, Y + 0.5), {}, "Cannot tell what to learn"),
        (([["a"]] * len(X), Y), {}, "numbers"),
        ((X * torch.nan, Y), {}, "NaN"),
        ((X.flatten(1), Y), {}, r"fails on an input of shape \[64\]"),
        (iter(TRAIN), {}, "must be an .x, y. pair"),
        (TRAIN, {"method": "hatch"}, "hatch_"),
        (TRAIN, {"ensemble_size": 0}, "ensemble_size"),
        (TRAIN, {"epochs": -1}, "epochs"),
        (TRAIN, {"layers": ["out"]}, "Cannot widen out"),
        (TRAIN, {"lr": 1e25}, "NaN.*lower lr"),
    ],
)
def test_bad_input_is_explained(data, options, expected):
    with pytest.raises(HatchrunError, match=expected):
        hatchrun.fit(Custom(), data, **{"epochs": 1, "ensemble_size": 1} | options)


def test_a_custom_class_is_loaded_only_with_its_model(fitted, tmp_path):
    fitted.save(tmp_path / "saved")
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    with pytest.raises(HatchrunError, match="model="):
        hatchrun.load(moved)
    with pytest.raises(HatchrunError):
        hatchrun.load(moved, model=digitnet(10, 1, 8))
    assert torch.equal(hatchrun.load(moved, Custom()).predict(X).probs, fitted.predict(X).probs)


@pytest.mark.parametrize("method", ["hatch_a", "mc_dropout"])
def test_standard_layers_load_by_themselves(tmp_path, method):
    ensemble = hatchrun.fit(digitnet(10, 1, 8), TRAIN, method, 2, epochs=1)
    ensemble.save(tmp_path)
    ensemble.save(tmp_path)  # an ensemble may replace an ensemble
    assert torch.equal(hatchrun.load(tmp_path).predict(X).probs, ensemble.predict(X).probs)


def test_a_torchvision_model_loads_by_itself(tmp_path):
    from torchvision.models import squeezenet1_1

    x, y = torch.randn(8, 3, 32, 32), torch.arange(8) % 2
    ensemble = hatchrun.hatch(squeezenet1_1(num_classes=2), (x, y), 1, epochs=1)
    ensemble.save(tmp_path)
    assert torch.equal(hatchrun.load(tmp_path).predict(x).probs, ensemble.predict(x).probs)


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_saving_never_replaces_other_files(fitted, tmp_path, name):
    (tmp_path / name).write_text("years of work")
    with pytest.raises(HatchrunError, match="new folder"):
        fitted.save(tmp_path)
    assert (tmp_path / name).read_text() == "years of work"


@pytest.mark.parametrize(
    "architecture",
    [
        {"name": "planted:build", "classes": 2, "channels": 1, "size": 8},
        {"name": "timm/hf-hub:planted", "classes": 2, "channels": 1, "size": 8},
        {"layer": "functional", "arguments": {}},
        {"custom": "planted:build"},
        {"layer": "Linear"},
    ],
)
def test_opening_an_ensemble_runs_no_code_that_it_names(
    fitted, tmp_path, monkeypatch, architecture
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    fitted.save("saved")
    manifest = tmp_path / "saved/manifest.json"
    values = json.loads(manifest.read_text()) | {"architecture": architecture, "format_version": 1}
    del values["checksum"]
    manifest.write_text(json.dumps(values))
    with pytest.raises(HatchrunError, match=r"custom class|timm has no|architecture"):
        hatchrun.load("saved")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("manifest.json", "{", "damaged"),
        ("manifest.json", '{"format_version": 1}', "damaged"),
        ("manifest.json", '{"format_version": 99}', "later hatchrun"),
        ("member-2.safetensors", "x", "member-2.safetensors is damaged"),
    ],
)
def test_a_damaged_ensemble_is_refused(fitted, tmp_path, file, content, expected):
    fitted.save(tmp_path)
    (tmp_path / file).write_text(content)
    with pytest.raises(HatchrunError, match=expected):
        hatchrun.load(tmp_path, Custom())


NOTEBOOK = """
import multiprocessing, sys, torch, hatchrun, hatchrun.train.parallel.scheduler
print("cell ran")
hatchrun.train.parallel.scheduler.MIN_PROCESS_WORK = 0

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(2, 8), torch.nn.Linear(8, 2)
    def forward(self, x):
        return self.b(self.a(x).relu())

torch.manual_seed(0)
x = torch.randn(200, 2)
def fit(method):
    multiprocessing.set_start_method(method, force=True)
    loss = lambda out, y: torch.nn.functional.cross_entropy(out, y)
    return hatchrun.fit(Net(), (x, x[:, 0] > 0), ensemble_size=1, loss=loss).predict(x).probs
assert torch.equal(fit("spawn"), fit(None))
assert not {"hydra", "omegaconf"} & set(sys.modules)
"""


@pytest.mark.parametrize("as_script", [True, False])
def test_spawned_workers_take_a_class_from_a_notebook_or_an_unguarded_script(tmp_path, as_script):
    (tmp_path / "script.py").write_text(NOTEBOOK)
    command = [sys.executable, *(["script.py"] if as_script else ["-c", NOTEBOOK])]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "cell ran\n"), done.stderr


def test_a_tables_columns_are_matched_by_name(tmp_path):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    y, shuffled = (x.a > 0).astype(int), x[["c", "a", "b"]].assign(note="text")
    arguments = mlp(3, 2), (x[:150], y[:150]), "deep_ens", 1, 2
    clean = hatchrun.fit(*arguments, validation_data=(x[150:], y[150:]))
    hatchrun.fit(*arguments, validation_data=(shuffled[150:], y[150:])).save(tmp_path)
    loaded = hatchrun.load(tmp_path)
    torch.testing.assert_close(loaded.predict(shuffled).probs, clean.predict(x.to_numpy()).probs)
    with pytest.raises(HatchrunError, match=r"lacks columns .*: b"):
        loaded.predict(x.drop(columns="b"))


@pytest.mark.parametrize("method", ["deep_ens", "mc_dropout"])
@pytest.mark.parametrize("shape", [(7,), (7, 2)])
def test_regression_at_each_step_of_a_sequence(method, shape):
    x = torch.randn(200, 7, 3, generator=torch.Generator().manual_seed(0))
    y = 50 + 10 * (x[..., 0] if len(shape) == 1 else x[..., :2])
    model = nn.Sequential(*mlp(), nn.Flatten()) if len(shape) == 1 else mlp(3, 2)
    found = hatchrun.fit(model, (x, y), method, 2, 10).predict(x)
    assert found.mean.shape == found.variance.shape == y.shape
    assert (found.mean - y).abs().mean() < 3


def test_a_network_that_collapses_is_not_averaged_in():
    model = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10))
    nn.init.constant_(model[0].bias, -1e3)
    with pytest.raises(HatchrunError, match=r"collapsed.*noise"):
        hatchrun.hatch(model, (X.flatten(1), Y), 1, 2)


def test_an_interrupted_save_keeps_the_ensemble_that_was_there(fitted, tmp_path, monkeypatch):
    fitted.save(tmp_path / "e")
    rename, calls = Path.replace, []

    def stop_at_the_new_folder(self, target):
        if target == tmp_path / "e" and not calls:
            calls.append(target)
            raise KeyboardInterrupt
        return rename(self, target)

    monkeypatch.setattr(Path, "replace", stop_at_the_new_folder)
    with pytest.raises(KeyboardInterrupt):
        fitted.save(tmp_path / "e")
    assert len(hatchrun.load(tmp_path / "e", Custom())) == 3


def test_a_network_that_is_rightly_constant_on_most_inputs_is_kept():
    model = nn.Sequential(nn.Linear(1, 8), nn.Identity(), nn.Linear(8, 1), nn.ReLU())
    for layer, bias in ((model[0], -0.99), (model[2], 0.0)):
        nn.init.ones_(layer.weight), nn.init.constant_(layer.bias, bias)
    x = torch.linspace(0, 1, 1000)[:, None]
    hatched = hatchrun.hatch(model, (x, model(x).detach()), 1, 4, noise=0, lr=1e-6)
    torch.testing.assert_close(hatched.predict(x).mean, model(x).detach(), atol=0.01, rtol=0)


def test_fractions_beside_class_labels_are_refused_before_training():
    with pytest.raises(HatchrunError, match=r"labels from 0 to 9\.5"):
        hatchrun.fit(Custom(), TRAIN, validation_data=(TEST[0], TEST[1] + 0.5))


def test_the_callers_choice_of_tf32_is_left_alone():
    script = """
import hatchrun, torch
torch.backends.cudnn.conv.fp32_precision = "ieee"
hatchrun.fit(torch.nn.Linear(2, 1), (torch.rand(9, 2), torch.rand(9)), "vanilla", epochs=1)
print(torch.backends.cudnn.conv.fp32_precision)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ieee\n"


def test_large_inputs_are_predicted_in_small_batches_however_small_the_model():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    measured = inspect_model(model, torch.zeros(1, 3, 1024, 1024))
    assert prediction_batch_size(measured, torch.device("cpu")) <= 16


@pytest.mark.parametrize("method", ["hatch_b", "mc_dropout"])
def test_a_table_in_its_own_units(method):
    x, y = load_wine(return_X_y=True, as_frame=True)  # columns from 0.1 to 1,680
    model = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 3))
    fitted = hatchrun.fit(model, (x, y), method, 2, validation=0)
    standard = (x - x.mean()) / x.std()
    expected = hatchrun.fit(model, (standard, y), method, 2, validation=0).predict(standard).probs
    assert metrics.accuracy(fitted.predict(x).probs, y) > 0.95
    assert (fitted.predict(x).probs - expected).abs().mean() < 0.01


def test_a_model_that_scales_its_own_columns_gets_them_as_they_are():
    class Scaling(nn.Sequential):
        def forward(self, x):
            return super().forward(x.log())

    x = torch.linspace(1, 100, 200)[:, None]
    fitted = hatchrun.fit(Scaling(nn.Linear(1, 1)), (x, 3 * x.log()), "vanilla", epochs=40)
    torch.testing.assert_close(fitted.predict(x).mean, 3 * x.log(), atol=0.3, rtol=0)


@pytest.mark.parametrize("name", ["fit", "hatch", "ensemble", "widen", "load"])
def test_a_public_function_explains_each_argument_and_has_an_example_that_runs(name):
    function = getattr(hatchrun, name)
    names = set(inspect.signature(function).parameters)
    if name == "fit":  # `hatch` refers to it for the options
        names = names - {"options"} | FitOptions.__optional_keys__
    assert [x for x in names if f" {x}: " not in function.__doc__] == []
    (test,) = doctest.DocTestFinder().find(function)
    assert test.examples
    assert not doctest.DocTestRunner().run(test).failed
