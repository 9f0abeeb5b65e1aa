"""Each kind of target's probe and calibration, against autograd, scikit-learn and simulation."""

import numpy as np
import pytest
import torch
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error

from hatchrun.calibration.outputs import OutOfFold, Outputs
from hatchrun.targets import KINDS, MultiLabel, Regression
from hatchrun.train.linear_probe import fit_probes

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(2400, 20)).astype(np.float32), RNG.normal(size=(20, 3))
TARGETS = {
    "classes": (X @ WEIGHTS).argmax(1),
    "multilabel": (RNG.random((2400, 3)) < expit(X @ WEIGHTS / 2 - 1)).astype(np.float32),
    "regression": (900 + 30 * (X @ WEIGHTS + RNG.normal(size=(2400, 1))))[:, :1].astype(np.float32),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_probes_derivatives_are_autograds(name):
    target, _ = KINDS[name].for_training(TARGETS[name], trained=False)
    y, size = torch.tensor(TARGETS[name][:9]), 1 if name == "regression" else 3
    outputs = torch.randn(2, size, 9, generator=torch.Generator().manual_seed(0))

    def total(x):
        if name == "classes":
            return torch.nn.CrossEntropyLoss(reduction="sum")(x, y.expand(2, -1))
        if name == "multilabel":
            return torch.nn.BCEWithLogitsLoss(reduction="sum")(x, y.T.expand_as(x))
        return (x - (y.T - TARGETS[name].mean()) / TARGETS[name].std()).square().sum() / 2

    losses, gradient, curvatures = target.probe_terms(outputs.clone(), y)
    torch.testing.assert_close(losses.sum(), total(outputs), rtol=1e-4, atol=0)
    torch.testing.assert_close(gradient, torch.func.grad(total)(outputs), rtol=0, atol=1e-4)
    second = torch.autograd.functional.hessian(total, outputs).reshape(outputs.numel(), -1)
    torch.testing.assert_close(curvatures, second.diag().view_as(outputs).sum(1, keepdim=True))


@pytest.mark.parametrize("name", ["multilabel", "regression"])
def test_a_probe_is_as_good_as_scikit_learns(name):
    y, folds = TARGETS[name], torch.arange(400) % 5
    target, _ = KINDS[name].for_training(y[:400], trained=False)
    probes = fit_probes(torch.tensor(X[:400]), torch.tensor(y[:400]), target, y.shape[1], folds)
    outputs = torch.tensor(X[400:]) @ probes.weights[-1].T + probes.biases[-1]
    ours = target.plain(target.member(outputs).numpy())
    if name == "regression":
        theirs, loss = RidgeCV().fit(X[:400], y[:400]).predict(X[400:]), root_mean_squared_error
    else:
        model = LogisticRegressionCV(scoring="neg_log_loss", l1_ratios=[0])
        theirs = np.transpose(
            [model.fit(X[:400], k).predict_proba(X[400:])[:, 1] for k in y[:400].T]
        )
        loss = log_loss
    assert loss(y[400:].ravel(), ours.ravel()) < 1.02 * loss(y[400:].ravel(), theirs.ravel())


def labelled(rng, count, labels=3):
    """Logits that are twice too sure and lean to yes, with the true probabilities."""
    true = expit(rng.normal(-2, 4, (count, labels)))
    pooled = MultiLabel().member(torch.tensor(2 * logit(true) + 1.5)).numpy()
    return Outputs(pooled, rng.random(true.shape) < true, disagreement=0 * true), true


@pytest.mark.parametrize("labels", [3, 300])
def test_each_labels_probability_is_calibrated(labels):
    rng = np.random.default_rng(1)
    target = MultiLabel().calibrated(*(labelled(rng, 700, labels)[0] for _ in range(2)))
    new, true = labelled(rng, 500, labels)
    assert np.abs(MultiLabel().plain(new.pooled) - true).mean() > 0.07
    assert np.abs(target.predicted(new).probs.numpy() - true).mean() < 0.02


def test_an_accepted_image_has_all_its_labels_right_at_the_promised_rate():
    rng, rates, shares = np.random.default_rng(2), [], []
    new = labelled(rng, 20_000)[0]
    for _ in range(40):
        target = MultiLabel().calibrated(labelled(rng, 400)[0], None)
        found = target.predicted(new, max_error=0.15)
        accepted = found.decision == "accept"
        rates.append(
            (found.labels.numpy() != new.targets).any(1)[accepted].sum() / max(accepted.sum(), 1)
        )
        shares.append(accepted.mean())
    assert np.mean(np.array(rates) > 0.15) <= 0.1
    assert np.median(shares) > 0.2


def test_intervals_from_single_members_on_their_folds_hold_for_the_ensemble():
    rng = np.random.default_rng(3)

    def errors(count, members):
        own = rng.normal(0, 0.5, (members, count, 1))
        return Outputs(own.mean(0), rng.standard_t(4, (count, 1)), disagreement=own.var(0))

    folds = [OutOfFold(errors(200, 1), np.arange(200), 5) for _ in range(30)]
    targets = [Regression().calibrated(None, None, each) for each in folds]
    assert 0.9 <= np.mean([x.covered(errors(2000, 5), 0.9)[0].mean() for x in targets]) < 0.94


def test_fractions_as_targets_are_not_sharpened():
    true = expit(np.random.default_rng(4).normal(size=(500, 3)))
    outputs = Outputs(MultiLabel().member(torch.tensor(logit(true))).numpy(), true, None, 0 * true)
    np.testing.assert_allclose(
        MultiLabel().calibrated(outputs, None).predicted(outputs).probs, true
    )
