"""Networks that were trained elsewhere keep their classes, and are calibrated without leaks."""

import numpy as np
import pandas as pd
import pytest
import torch
from library_support import blobs, fit, mlp

import hatchrun
from hatchrun import Ensemble, HatchrunError
from hatchrun.targets import Classes

X, Y = blobs(300, seed=1)
NAMES = np.array(["ant", "bee", "cat"])


@pytest.fixture(scope="module")
def members():
    return fit(mlp(), blobs(), size=2).members


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ((X[Y > 0], NAMES[Y[Y > 0]]), "3 classes, but .*_data has only bee, cat"),
        ((X, NAMES[(Y + 1) % 3]), "another order .*ant is its output 2"),
        ((X[Y < 2], Y[Y < 2] + 1), "another order .*1 is its output 0"),
    ],
)
def test_labels_that_would_misname_the_outputs_are_refused(members, data, expected):
    with pytest.raises(HatchrunError, match=expected):
        Ensemble.from_members(members, data)
    with pytest.raises(HatchrunError, match=expected):
        hatchrun.hatch(members[0], data)


def test_categories_numbers_or_train_data_say_which_classes_are_missing(members):
    x, y = X[Y > 0], Y[Y > 0]
    named = Ensemble.from_members(members, (x, pd.Categorical(NAMES[y], NAMES)))
    with_train = Ensemble.from_members(members, (x, NAMES[y]), (blobs()[0], NAMES[blobs()[1]]))
    for ensemble in named, with_train:
        assert (np.array(ensemble.classes)[ensemble.predict(X).label] == NAMES[Y]).mean() > 0.9
    assert Ensemble.from_members(members, (x, y)).classes == [0, 1, 2]


@pytest.mark.parametrize("method", ["batch_ensemble", "mimo", "mc_dropout", "laplace"])
def test_a_network_that_holds_several_members_is_refused(method, tmp_path):
    (trained := fit(mlp(), blobs(), method, 2, 1)).save(tmp_path)
    for ensemble in trained, hatchrun.load(tmp_path):
        with pytest.raises(HatchrunError, match=f"comes from {method}"):
            Ensemble.from_members(ensemble.members, (X, Y))


def test_a_message_names_the_argument_at_fault(members):
    broken = X.where(X < 7, torch.nan), Y
    with pytest.raises(HatchrunError, match=r"NaN .* in validation_data"):
        Ensemble.from_members(members, broken)
    with pytest.raises(HatchrunError, match=r"NaN .* in train_data"):
        Ensemble.from_members(members, (X, Y), broken)


@pytest.mark.parametrize("train_data", [None, blobs()])
@pytest.mark.parametrize("grouped", [False, True])
def test_copies_and_groups_stay_in_one_half(members, train_data, grouped, monkeypatch):
    halves, calibrated = [], Classes.calibrated
    monkeypatch.setattr(Classes, "calibrated", lambda *x: halves.extend(x[1:3]) or calibrated(*x))
    groups = np.arange(900) % 300 // 5 if grouped else None
    ensemble = Ensemble.from_members(
        members, (X.repeat(3, 1), Y.repeat(3)), train_data, "cpu", groups
    )
    tuning, conformal = (set(half.clusters) for half in halves)
    assert not tuning & conformal and len(tuning | conformal) == (60 if grouped else 300)
    assert sum(len(half.targets) for half in halves) == 900
    assert ensemble.predict(blobs(600, seed=2)[0]).unfamiliar.float().mean() < 0.15
