"""The library's data as users have it, and splits that do not leak."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from library_support import Then, accuracy, blobs, fit, mlp
from PIL import Image
from torch import nn
from torch.utils import data as D
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import hatchrun
from hatchrun import HatchrunError
from hatchrun.data import Geometry, list_images, load_folder
from hatchrun.data.tensors import holdout, samples
from hatchrun.runfolder import read_run

X, Y = blobs()
OTHER, TEST = blobs(60, seed=1), blobs(30, seed=2)
WORDS = np.array(["a", "b", "c"])


class Items(D.Dataset):
    def __init__(self, item, count=200):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.item(index)


def pictures(count=60):
    pixels = np.random.default_rng(0).integers(100, size=(count, 4, 4, 3), dtype=np.uint8)
    pixels[range(count), :, :, np.arange(count) % 3] += 150
    return [Image.fromarray(x) for x in pixels], Y[:count]


def image_net(classes=3):
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), *mlp(classes, inputs=12))


@pytest.fixture
def run_of(tmp_path_factory, no_figures):
    """Trains a classifier, and reads the run's record, which says how large each split was."""

    def run_of(model, data, train=hatchrun.fit, test_data=TEST, **options):
        folder = tmp_path_factory.mktemp("output")
        options |= {"method": "deep_ens", "ensemble_size": 1, "epochs": 1, "device": "cpu"}
        train(model, data, test_data=test_data, output_dir=folder, **options)
        (record,) = folder.glob("*/run.json")
        return read_run(record.parent)

    return run_of


FORMS = {
    "whole numbers": (pd.DataFrame((X * 10).long().numpy(), columns=list("abcd")), Y),
    "nullable": (
        pd.DataFrame((X * 10).long().numpy()).astype("Int64"),
        pd.Series(Y, dtype="Int64"),
    ),
    "lists": (X.tolist(), WORDS[Y].tolist()),
    "list of tensors": (list(X), list(Y)),
    "sparse": (scipy.sparse.csr_array(X.numpy()), Y),
    "sparse tensor": (X.to_sparse(), Y),
    "half": (X.half(), Y.byte()),
    "loader": D.DataLoader(D.TensorDataset(X, Y), 16, shuffle=True),
    "words": Items(lambda i: (X[i].numpy(), str(WORDS[Y[i]]))),
    "dicts": Items(lambda i: {"label": int(Y[i]), "row": X[i].tolist()}),
}


@pytest.mark.parametrize("name", FORMS)
def test_data_as_users_have_it(name):
    data = FORMS[name]
    x = data[0] if isinstance(data, tuple) else data.dataset if name == "loader" else data
    assert accuracy(fit(mlp(), data), x, Y) > 0.9


@pytest.mark.parametrize("as_dataset", [False, True])
def test_pil_images_are_read_as_to_tensor_would(as_dataset):
    images, y = pictures()
    data = list(zip(images, y.tolist(), strict=True)) if as_dataset else (images, y)
    ensemble = fit(image_net(), data, epochs=8)
    probs = ensemble.predict(torch.stack([ToTensor()(x) for x in images])).probs
    assert hatchrun.metrics.accuracy(probs, y) > 0.9
    torch.testing.assert_close(ensemble.predict(images).probs, probs)
    torch.testing.assert_close(ensemble.predict(images[0]).probs, probs[:1])


def test_a_loaders_sampler_and_collate_function_are_followed(run_of):
    def collate(items):
        return torch.stack([x for x, _, _ in items]), torch.stack([y for _, _, y in items])

    dataset = Items(lambda i: (X[i], "id", Y[i]))
    train, held = (
        D.DataLoader(dataset, 8, sampler=D.SubsetRandomSampler(rows), collate_fn=collate)
        for rows in (range(150), range(150, 200))
    )
    run = run_of(mlp(), train, validation_data=held)
    assert (run.train_images, run.held_out_images) == (150, 50)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(3, 2, sparse=True), mlp(inputs=6)

    def forward(self, values, token):
        return self.body(torch.cat([values, self.embed(token)], 1))


@pytest.mark.parametrize(
    "wrap", [D.TensorDataset, lambda a, b, y: ((a, b), y), lambda *x: list(zip(*x, strict=True))]
)
def test_a_model_with_two_inputs(wrap, tmp_path):
    noise = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    fit(TwoInputs(), wrap(noise, Y, Y), "hatch_b", epochs=6).save(tmp_path)
    ensemble = hatchrun.load(tmp_path, TwoInputs())
    assert accuracy(ensemble, (noise, Y), Y) > 0.9
    assert accuracy(ensemble, D.TensorDataset(noise, Y, Y), Y) > 0.9
    assert (ensemble.members[0](noise, Y).argmax(1) == Y).float().mean() > 0.9


def tokens():
    return nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), *mlp(inputs=8))


TOKENS = (X.abs().long() % 9).byte()


def test_an_index_beyond_the_embedding_is_named():
    wrong = TOKENS.clone()
    wrong[177, 2] = 9
    with pytest.raises(HatchrunError, match=r"train_data.*from 0 to 8"):
        fit(tokens(), (wrong, Y))
    with pytest.raises(HatchrunError, match="from 0 to 8"):
        fit(tokens(), (TOKENS, Y), epochs=1).predict(wrong)


def test_lazy_layers():
    model = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))
    assert accuracy(fit(model, (X, Y), "hatch_b"), X, Y) > 0.9
    assert nn.parameter.is_lazy(model[0].weight)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (D.TensorDataset(*OTHER, OTHER[1]), "3 items, but the model takes one input"),
        (Items(lambda i: (X[i], Y[i], i)), "3 items"),
        (Items(lambda i: {"a": X[i], "b": Y[i]}), "make it a tuple"),
        (Items(lambda i: (X[i] * (np.nan if i == 150 else 2), Y[i])), "NaN"),
        (Items(lambda i: (X[i, : 3 + i % 2], Y[i])), "one shape"),
        ((OTHER[0].double() * 1e300, OTHER[1]), "too large"),
        ((pd.DataFrame({"city": ["Rome"] * 60}), OTHER[1]), "encode or drop city"),
        ((OTHER[0], WORDS[OTHER[1]]), "in one form"),
        (D.TensorDataset(OTHER[0]), "an input and a target"),
        ((X, Y), "All samples of validation_data are also in train_data"),
        ((X[50:].double().numpy(), Y[50:]), "All samples"),
    ],
)
def test_bad_validation_data_is_refused(data, expected):
    with pytest.raises(HatchrunError, match=expected):
        fit(mlp(), (X, Y), validation_data=data)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: D.Subset(x, range(len(x)))])
def test_folders_classes_are_matched_by_name(tmp_path, wrap):
    for index, (image, label) in enumerate(zip(*pictures(), strict=True)):
        if index < 30 or label > 0:
            folder = tmp_path / ("train" if index < 30 else "val") / WORDS[label]
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{index}.png")
    train, val = (wrap(ImageFolder(tmp_path / split, ToTensor())) for split in ("train", "val"))
    ensemble = fit(image_net(), train, epochs=20, validation_data=val)
    assert ensemble.classes == ["a", "b", "c"]
    assert set(ensemble.calibration.labels) == {1, 2}  # which `val` numbers 0 and 1
    assert ensemble.calibration.confidences and not ensemble.calibration.mistakes
    with pytest.raises(HatchrunError, match="classes that train_data lacks: a"):
        fit(image_net(2), val, validation_data=train)
    with pytest.raises(HatchrunError, match="different classes"):
        fit(image_net(), D.ConcatDataset([train, val]))


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = nn.Linear(2, 3, bias=False), mlp()

    def forward(self, x):
        return self.wide(x[:, :2]) + self.deep(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRU(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.out(self.cell(x)[0][:, -1])


@pytest.mark.parametrize("model", [mlp(), Skip(), nn.Sequential(nn.BatchNorm1d(4), *mlp())])
@settings(max_examples=4)
@given(column=st.integers(0, 3), power=st.integers(-45, 45), offset=st.sampled_from([0, 50, 1e9]))
def test_a_columns_unit_and_offset_do_not_matter(model, column, power, offset):
    x = X[:64].double()
    x[:, column] = (x[:, column] + offset) * 10.0**power
    found, expected = (
        fit(model, (each, Y[:64]), epochs=1).predict(each, calibrated=False).probs.float()
        for each in (x, X[:64])
    )
    assert (found - expected).abs().max() < 0.01


class WithIndex(TwoInputs):
    def forward(self, x):
        return super().forward(x[:, :4], x[:, 4].long())


SMALL = X * 1e-4 + 0.01
CONVOLUTION = nn.Sequential(nn.Conv1d(4, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (Skip(), SMALL),
        (nn.Sequential(nn.LayerNorm(4), *mlp()), X * torch.tensor([1, 1, 1, 1e4])),
        (Recurrent(), SMALL[:, None].repeat(1, 2, 1)),
        (CONVOLUTION, SMALL[..., None].repeat(1, 1, 4)),
        (WithIndex(), torch.cat([SMALL, torch.arange(200)[:, None] // 70], 1)),
    ],
)
def test_scaling_that_no_layer_can_take_is_saved(model, x, tmp_path):
    fit(model, (x, Y), epochs=5).save(tmp_path)
    assert accuracy(hatchrun.load(tmp_path, model), x, Y) > 0.9


@pytest.mark.parametrize("first", [nn.Linear(4, 4), nn.BatchNorm1d(4)])
def test_scaling_and_one_logit_with_a_shared_trunk(first, tmp_path):
    model = nn.Sequential(first, *mlp(8), nn.ReLU(), *mlp(1, inputs=8))
    fit(model, (SMALL, Y > 0), "hatch_b", 2, 6, share="2").save(tmp_path)
    ensemble = hatchrun.load(tmp_path)
    assert accuracy(ensemble, SMALL, Y > 0) > 0.9
    assert (ensemble.members[0](SMALL).argmax(1) == (Y > 0)).float().mean() > 0.9


def test_columns_that_cannot_be_scaled_are_said(caplog):
    fit(nn.Sequential(nn.Tanh(), *mlp()), (SMALL, Y))
    assert "standardise them" in caplog.text


def test_target_columns_are_matched_by_name():
    y = pd.get_dummies(WORDS[Y])
    ensemble = fit(mlp(), (X[:150], y[:150]), test_data=(X[150:], y[150:][["c", "a", "b"]]))
    assert ensemble.classes == ["a", "b", "c"]
    assert ensemble.scores["acc"] == pytest.approx(accuracy(ensemble, X[150:], Y[150:]))
    assert ensemble.scores["acc"] > 0.9


def test_targets_with_a_large_offset():
    y = 1.7e9 + X[:, 0].double()
    assert (fit(mlp(1), (X, y), epochs=6).predict(X).mean[:, 0] - y).abs().mean() < 0.5


def rows_of(source):
    return {tuple(row) for row in source.inputs.tolist()}


@given(copies=st.integers(1, 4), group=st.integers(1, 5), seed=st.integers(0, 99))
def test_copies_and_groups_stay_on_one_side(copies, group, seed):
    rows = np.random.default_rng(seed).permutation(200 * copies) % 200
    x = torch.cat([X, torch.arange(200)[:, None] // group], 1)[rows]
    data = {"train_data": samples.read((x, Y[rows]), "train_data")}
    (train, *held, _), *_ = holdout.divide(data, rows // group, 20 * copies, seed, True)
    groups = [{row[-1] for row in rows_of(split)} for split in (train, *held)]
    assert all(groups) and sum(map(len, groups)) == len(set.union(*groups))
    assert len(train) + sum(map(len, held)) == len(rows)


@pytest.mark.parametrize("targets", [Y, X[:, 0]])
def test_repeated_rows_are_never_held_out_and_trained_on(targets):
    data = {"train_data": samples.read((X.repeat(3, 1), targets.repeat(3)), "train_data")}
    (train, tuning, conformal, _), *_ = holdout.divide(data, None, None, 0, targets is Y)
    assert tuning and conformal
    assert not rows_of(train) & (rows_of(tuning) | rows_of(conformal))


def test_edited_copies_of_images_are_left_out(run_of):
    patches = torch.rand(60, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    x = nn.functional.interpolate(patches, 32, mode="bicubic")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), *image_net())
    data = {"data": (x[:40], Y[:40]), "test_data": (1.1 * x[30:].flip(3), Y[30:60])}
    assert run_of(model, **data).test_images == 20
    assert run_of(model, **data, settings={"task.near_duplicates": False}).test_images == 30


@pytest.mark.parametrize("seed", range(3))
def test_the_hold_out_is_stratified(seed):
    always_0 = Then(2, lambda z, _: z.tanh() + torch.tensor([3, 0]))
    options = {"test_data": blobs(30, 2, seed=2), "settings": {"task.split_seed": seed}}
    ensemble = fit(always_0, (X, torch.arange(200) < 20), epochs=1, **options)
    assert ensemble.scores["val_acc"] == pytest.approx(36 / 40)


@pytest.mark.parametrize(("count", "expected"), [(60, 12), (700, 100), (1200, 120)])
def test_a_folder_and_tensors_hold_out_as_many(tmp_path, run_of, count, expected):
    images, y = pictures(count + 6)[0], torch.arange(count + 6) % 3
    for index, (image, label) in enumerate(zip(images, y, strict=True)):
        folder = tmp_path / "photos" / ("train" if index < count else "test") / WORDS[label]
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index}.png")
    listing = list_images(tmp_path / "photos")
    splits = load_folder(listing, Geometry(4), tmp_path / "cache", near_duplicates=False)
    run = run_of(image_net(), (images[:count], y[:count]), test_data=(images[count:], y[count:]))
    assert len(splits.tuning) + len(splits.conformal) == run.held_out_images == expected


def test_only_pictures_under_two_classes_are_never_held_out(run_of, caplog):
    x = torch.rand(40, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    x, y = torch.cat([x, x[:20]]), torch.cat([Y[:40], (Y[:20] + 1) % 3])

    def held_out_copies(inputs):
        data = {"train_data": samples.read((inputs, y), "train_data")}
        (_, *held, _), *_ = holdout.divide(data, None, 16, 0, True)
        rows = torch.cat([half.inputs for half in held])
        return len(rows) - len(rows.unique(dim=0))

    assert held_out_copies(x) == 0 < held_out_copies(x.flatten(1))
    assert run_of(image_net(), (x[20:40], y[20:40]), test_data=(x[:45], y[:45])).test_images == 15
    assert "copies of a picture in another class" in caplog.text


def test_validation_leaves_a_sample_of_each_class():
    with pytest.raises(HatchrunError, match="validation=197 or less"):
        fit(mlp(), (X, Y), validation=198)


def test_rows_that_repeat_by_chance_are_no_copies(run_of):
    flags = X > 0
    run = run_of(mlp(), (flags[:150], Y[:150]), validation_data=(flags[150:], Y[150:]))
    assert run.held_out_images == 50
    with pytest.raises(HatchrunError, match="All samples"):
        fit(mlp(), (flags, Y), validation_data=(flags, Y))


def test_overlap_is_left_out_and_said(run_of, caplog):
    data = [(X[rows], Y[rows]) for rows in (slice(100), slice(90, 150), slice(130, 200))]
    run = run_of(mlp(), data[0], validation_data=data[1], test_data=data[2])
    assert (run.held_out_images, run.test_images) == (50, 50)
    assert "10 of 60 samples of validation_data" in caplog.text
    assert "20 of 70 samples of test_data" in caplog.text


def test_groups_across_the_splits_and_their_faults(run_of):
    groups = {"train_data": ["a", "b"] * 100, "validation_data": ["b", "c", "d"] * 20}
    options = {"validation_data": OTHER, "groups": groups}
    assert run_of(mlp(), (X, Y), hatchrun.hatch, **options).held_out_images == 40
    assert len(fit(mlp(), (X, Y), epochs=1, **options).calibration.scores) == 20  # one whole group
    with pytest.raises(HatchrunError, match="Every group of the val samples"):
        fit(mlp(), (X, Y), validation_data=OTHER, groups=groups | {"validation_data": ["a"] * 60})
    for wrong, expected in ([1, 2], "one value"), ([1] * 200, "too few"), ([None] * 200, "missing"):
        with pytest.raises(HatchrunError, match=expected):
            fit(mlp(), (X, Y), groups=wrong)


def test_random_transforms_are_said_and_hide_no_overlap(caplog):
    noisy = Items(lambda i: (X[i] + torch.randn(4), Y[i]))
    fit(mlp(), noisy, validation_data=OTHER)
    assert not caplog.text
    fit(mlp(), noisy)
    assert "Pass validation_data with no random transforms" in caplog.text
    with pytest.raises(HatchrunError, match="All samples"):
        fit(mlp(), noisy, validation_data=D.Subset(noisy, range(50, 90)))


@pytest.mark.parametrize("start_method", ["spawn"], indirect=True)
def test_a_dataset_reaches_a_worker_with_its_conversions(start_method, in_one_process, request):
    noisy, calls = Items(lambda i: (1e3 * (X[i] + torch.randn(4)), str(WORDS[Y[i]]))), []

    def loss(outputs, targets):
        calls.append(None)  # a worker has a copy of the list
        return nn.functional.cross_entropy(outputs, targets)

    def trained():
        calls.clear()
        return fit(mlp(), noisy, loss=loss).predict(1e3 * X).probs, len(calls)

    expected, calls_alone = trained()
    request.getfixturevalue("in_workers")
    probs, calls_with_a_worker = trained()
    assert calls_with_a_worker < calls_alone
    assert hatchrun.metrics.accuracy(probs, Y) > 0.9
    torch.testing.assert_close(probs, expected)


def test_hatch_says_when_it_is_uncalibrated(caplog):
    hatchrun.hatch(mlp(), (X, Y), 1, 1, device="cpu", validation_data=OTHER)
    assert "uncalibrated" not in caplog.text
    hatchrun.hatch(mlp(), (X, Y), 1, 1, device="cpu")
    assert "uncalibrated" in caplog.text


def test_two_threads_get_the_results_that_they_would_alone():
    model = nn.Sequential(nn.Dropout(), *mlp())

    def probs(seed):
        return fit(model, (X, Y), seed=seed).predict(X).probs

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(probs, (1, 2)))
    assert all(map(torch.equal, together, map(probs, (1, 2)), strict=False))
