"""What is learnt follows from the outputs, the targets and the loss, however they are written."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from library_support import Then, accuracy, blobs, fit, mlp
from torch import nn
from torch.nn import functional as F

import hatchrun
from hatchrun import HatchrunError

X, Y = blobs()
X2, Y2 = blobs(classes=2)
HOT = F.one_hot(Y).float()
Pair = namedtuple("Pair", "features logits")


def then(outputs, finish):
    return Then(outputs, lambda z, _: finish(z))


TWO_CLASSES = {
    "one logit": (mlp(1), Y2, None),
    "float column": (mlp(1), Y2.float()[:, None], None),
    "flags": (then(1, torch.squeeze), Y2.bool(), None),
    "sigmoid": (mlp(1, nn.Sigmoid()), Y2.float(), None),
    "sigmoid and BCE": (then(1, lambda z: z.sigmoid().view(-1)), Y2, nn.BCELoss()),
    "weighted BCE": (mlp(1), Y2, nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0]))),
    "sigmoid twice": (mlp(1, nn.Sigmoid()), Y2, nn.BCEWithLogitsLoss()),
    "signs": (mlp(1), 2 * Y2 - 1, None),
    "hinge": (mlp(1), 2.0 * Y2 - 1, lambda z, y: (1 - z[:, 0] * y).relu().mean()),
    "words": (mlp(1), np.array(["no", "yes"])[Y2], None),
    "two logits and BCE": (mlp(2), Y2, nn.BCEWithLogitsLoss()),
    "one of a softmax": (then(2, lambda z: z.softmax(1)[:, 1]), Y2, None),
}
THREE_CLASSES = {
    "softmax": (mlp(3, nn.Softmax(1)), Y, None),
    "softmax by hand": (then(3, lambda z: z.exp() / z.exp().sum(1, True)), Y, None),
    "softmax and its log": (mlp(3, nn.Softmax(1)), Y, lambda p, y: F.nll_loss(p.log(), y)),
    "softmax in eval": (Then(3, lambda z, training: z if training else z.softmax(1)), Y, None),
    "log_softmax": (mlp(3, nn.LogSoftmax(1)), Y, nn.NLLLoss()),
    "NLL of logits": (mlp(3), Y, F.nll_loss),
    "sigmoids": (mlp(3, nn.Sigmoid()), HOT, nn.BCELoss()),
    "one-hot": (mlp(3), HOT.long(), None),
    "one-hot by hand": (mlp(3), HOT, lambda z, y: -(y * z.log_softmax(1)).sum(1).mean()),
    "soft": (mlp(3), 0.7 * HOT + 0.1, None),
    "soft and KL": (mlp(3), 0.7 * HOT + 0.1, nn.KLDivLoss(reduction="batchmean")),
    "floats": (mlp(3), Y.double()[:, None], nn.CrossEntropyLoss()),
    "from 1": (mlp(3), Y + 1, None),
    "categorical": (mlp(3), pd.Series(pd.Categorical.from_codes(Y, ["z", "m", "a"])), None),
    "auxiliary": (Then(3, lambda z, training: (z, -z) if training else z), Y, None),
    "features first": (then(3, lambda z: (z.repeat(1, 2), z)), Y, None),
    "named tuple": (then(3, lambda z: Pair(-z, z)), Y, None),
    "dict": (then(3, lambda z: {"loss": None, "aux": -z, "out": z}), Y, None),
    "object": (then(3, lambda z: SimpleNamespace(logits=z)), Y, None),
    "extra axes": (then(3, lambda z: z[..., None, None]), Y, None),
}


@pytest.mark.parametrize("name", TWO_CLASSES | THREE_CLASSES)
def test_a_classifier_however_it_is_written(name, tmp_path):
    model, targets, loss = (TWO_CLASSES | THREE_CLASSES)[name]
    x, y = (X2, Y2) if name in TWO_CLASSES else (X, Y)
    ensemble = fit(model, (x, targets), "hatch_b", loss=loss)
    probs = ensemble.predict(x, batch_size=199, calibrated=False).probs
    assert probs.shape == (200, y.max() + 1)
    assert probs[range(200), y].mean() > 0.7
    assert type(member := ensemble.members[0]) is type(model)
    assert member.state_dict().keys() == model.state_dict().keys()
    ensemble.save(tmp_path)
    loaded = hatchrun.load(tmp_path, model if isinstance(model, Then) else None)
    torch.testing.assert_close(loaded.predict(x, calibrated=False).probs, probs)


def test_a_trained_sigmoid_keeps_its_probabilities():
    model = mlp(1, nn.Sigmoid())
    unchanged = hatchrun.hatch(model, (X2, Y2), 1, 1, "deep_ens", lr=1e-12)
    torch.testing.assert_close(unchanged.predict(X2).probs[:, 1:], model(X2))


def test_a_member_with_an_adapter_can_be_hatched_and_saved(tmp_path):
    member = fit(mlp(1), (X2, Y2)).members[0]
    hatchrun.hatch(member, (X2, Y2), 1, 1).save(tmp_path)
    assert accuracy(hatchrun.load(tmp_path), X2, Y2) > 0.9


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        (Y, [0, 1, 2]),
        (Y + 1, [1, 2, 3]),
        (Y + 1.0, [1.0, 2.0, 3.0]),
        (Y > 0, [False, True]),
        ((Y > 0).tolist(), [False, True]),
        (pd.Categorical(Y.numpy() * 10, [20, 0, 10]), [20, 0, 10]),
        (pd.get_dummies(Y.numpy() + 5), [5, 6, 7]),
        (np.array(["7", "8", "9"])[Y], ["7", "8", "9"]),
        (np.array(["b", "c", "a"])[Y], ["a", "b", "c"]),
        (pd.Categorical.from_codes(Y + (Y == 2), ["z", "m", "unused", "a"]), ["z", "m", "a"]),
    ],
)
def test_classes_are_the_users_labels_with_their_types(targets, classes, tmp_path):
    (ensemble := fit(mlp(len(classes)), (X, targets), epochs=1)).save(tmp_path)
    assert repr(ensemble.classes) == repr(hatchrun.load(tmp_path).classes) == repr(classes)


@pytest.mark.parametrize(
    ("model", "targets", "loss"),
    [
        (mlp(1), (10 * X[:, 0]).long(), None),
        (mlp(1), Y + 1, None),
        (mlp(1), Y.float(), None),
        (mlp(1), (Y > 0).float(), nn.MSELoss()),
        (mlp(3), HOT, F.l1_loss),
        (mlp(1, nn.Sigmoid()), X[:, 0].sigmoid(), None),
        (mlp(2), Y.float(), lambda z, y: F.gaussian_nll_loss(z[:, 0], y, z[:, 1].exp())),
    ],
)
def test_a_regression(model, targets, loss):
    found = fit(model, (X, targets), epochs=1, loss=loss).predict(X)
    assert not hasattr(found, "probs")
    assert found.mean.shape == model(X).shape


def test_a_poisson_model_predicts_counts():
    found = fit(mlp(1), (X, 2 + 4 * Y), epochs=8, loss=nn.PoissonNLLLoss()).predict(X)
    assert (found.mean[:, 0] - (2 + 4 * Y)).abs().mean() < 1


@pytest.mark.parametrize(
    ("model", "loss"),
    [(mlp(2), None), (mlp(2), nn.BCEWithLogitsLoss()), (mlp(2, nn.Sigmoid()), nn.BCELoss())],
)
def test_several_labels_give_a_probability_each(model, loss, caplog):
    y = (X[:, :2] > 2.5) | (Y == 2)[:, None]
    mean = fit(model, (X, y), epochs=6, loss=loss).predict(X).mean
    assert 0 <= mean.min() <= mean.max() <= 1
    assert ((mean > 0.5) == y).float().mean() > 0.9
    assert "yes or no" in caplog.text


@pytest.mark.parametrize(
    ("model", "targets", "loss", "expected"),
    [
        (mlp(1), Y, None, "3 classes, but the model has one output"),
        (mlp(1), np.array(list("abc"))[Y], None, "one output"),
        (mlp(2), Y, None, "labels from 0 to 2"),
        (mlp(3), torch.where(Y == 0, -100, Y - 1), None, "labels from -100"),
        (mlp(3), Y - 1, nn.CrossEntropyLoss(ignore_index=-1), "ignore_index=-1"),
        (mlp(2), Y - 1, nn.NLLLoss(ignore_index=-1), "ignore_index=-1"),
        (mlp(3), Y + 1, nn.CrossEntropyLoss(ignore_index=0), "ignore_index=0"),
        (mlp(3), X[:, 0], None, "Cannot tell"),
        (mlp(1, nn.Softmax(1)), Y > 0, None, "always 1"),
        (mlp(2, nn.Softmax(1)), X[:, :2] > 2, None, "Remove the softmax"),
        (mlp(1), X[:, 0], nn.BCEWithLogitsLoss(), "one for classes"),
        (mlp(3), Y, nn.CrossEntropyLoss(reduction="none"), "one number"),
        (mlp(3), Y, nn.CrossEntropyLoss(torch.ones(5)), "loss fails"),
        (mlp(3), ["a", None] * 100, None, "missing"),
        (then(3, lambda z: z.tolist()), Y, None, "must return a tensor"),
    ],
)
def test_what_cannot_be_told_is_refused(model, targets, loss, expected):
    with pytest.raises(HatchrunError, match=expected):
        fit(model, (X, targets), loss=loss)
