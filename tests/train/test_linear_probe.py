import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from hatchrun.data.splitting.folds import FOLDS, deal
from hatchrun.targets import Classes
from hatchrun.train import linear_probe
from hatchrun.train.linear_probe import fit_probes


def fitted(x, y, classes, groups=None):
    return fit_probes(x.clone(), y, Classes(), classes, torch.tensor(deal(y.numpy(), groups)))


def logits_of(probes, x, fit=-1):
    return x @ probes.weights[fit].T + probes.biases[fit]


def blobs(count, features, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (count,), generator=generator)
    x = torch.randn(count, features, generator=generator) + 2 * torch.eye(features)[y]
    return x * torch.linspace(1, 3, features) + 5, y


@pytest.mark.parametrize("fold", [0, 3, FOLDS])
@pytest.mark.parametrize(("count", "features"), [(300, 10), (40, 60)])
def test_each_fit_converges_to_scikit_learns_solution(monkeypatch, count, features, fold):
    monkeypatch.setattr(linear_probe, "ENOUGH_TO_CHOOSE", count // 3)
    monkeypatch.setattr(linear_probe, "STRENGTHS", [0.01])
    monkeypatch.setattr(linear_probe, "INVERSE_TEMPERATURES", torch.ones(1))
    (x, y), (fresh, _) = blobs(count, features), blobs(50, features, seed=1)
    scale = (x - x.mean(0)).square().mean().sqrt()
    used = torch.tensor(deal(y.numpy(), None) != fold)
    theirs = LogisticRegression(alpha=0.01 * int(used.sum()), tol=1e-8, max_iter=5000)
    theirs.fit(x[used] / scale, y[used])
    probes = fitted(x, y, 3)
    ours = logits_of(probes, fresh, fold).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(fresh / scale), atol=0.02)
    expected = logits_of(probes, x[~used], fold)
    torch.testing.assert_close(probes.cross_validated[~used], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_with_far_more_features_than_samples_cross_validation_is_as_good_as_new_data(seed):
    x, y = blobs(2200, 2000, seed=seed)
    x += 0.12 * torch.randn(3, 2000, generator=torch.Generator().manual_seed(9))[y]
    probes = fitted(x[:200], y[:200], 3)
    inside = (probes.cross_validated.argmax(1) == y[:200]).float().mean()
    outside = (logits_of(probes, x[200:], 0).argmax(1) == y[200:]).float().mean()
    assert 0.4 < outside < 0.9
    assert abs(inside - outside) < 0.1


def test_a_large_set_is_fitted_on_its_leading_axes(monkeypatch):
    x, y = blobs(600, 60)
    x[:, 10:] /= 20
    exact = logits_of(fitted(x, y, 3), x).softmax(1)
    monkeypatch.setattr(linear_probe, "MAX_AXES", 30)
    assert (logits_of(fitted(x, y, 3), x).softmax(1) - exact).abs().mean() < 0.01


def test_cross_validation_keeps_a_groups_samples_together():
    x, y = blobs(100, 120)
    y, rows = (
        y[torch.randperm(100, generator=torch.Generator().manual_seed(1))],
        np.arange(400) % 100,
    )

    def accuracy(groups):
        found = fitted(x[rows], y[rows], 3, groups).cross_validated
        return (found.argmax(1) == y[rows]).float().mean()

    assert accuracy(rows) < 0.55 < 0.9 < accuracy(None)


@pytest.mark.parametrize(("count", "classes"), [(30, 2), (90, 3), (600, 3)])
def test_classes_that_it_separates_make_it_no_surer_than_their_number_allows(count, classes):
    generator, y = torch.Generator().manual_seed(0), torch.arange(count) % classes
    x = torch.randn(count, 20, generator=generator) + 15 * torch.eye(20)[y]
    logits = logits_of(fitted(x, y, classes), x)
    assert torch.equal(logits.argmax(1), y) and logits.abs().max() < 10
    assert 0.3 / count < 1 - logits.softmax(1).amax(1).mean() < 3 / count


def test_a_class_of_one_sample_and_fewer_samples_than_folds():
    probes = fitted(torch.eye(3), torch.tensor([0, 1, 1]), 3)
    assert probes.weights.isfinite().all()
    assert logits_of(probes, torch.eye(3)).argmax(1).tolist()[1:] == [1, 1]


def test_one_sample_of_each_class():
    probes = fitted(torch.eye(3), torch.arange(3), 3)
    assert logits_of(probes, torch.eye(3)).argmax(1).tolist() == [0, 1, 2]
