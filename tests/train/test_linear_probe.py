import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from hatchrun.train import linear_probe
from hatchrun.train.linear_probe import fit_probe


def blobs(count, features, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (count,), generator=generator)
    x = torch.randn(count, features, generator=generator) + 2 * torch.eye(features)[y]
    return x * torch.linspace(1, 3, features) + 5, y


@pytest.mark.parametrize(("count", "features"), [(300, 10), (40, 60)])
def test_it_converges_to_scikit_learns_solution(monkeypatch, count, features):
    monkeypatch.setattr(linear_probe, "STRENGTHS", [0.01])
    monkeypatch.setattr(linear_probe, "INVERSE_TEMPERATURES", torch.ones(1))
    (x, y), (fresh, _) = blobs(count, features), blobs(50, features, seed=1)
    scale = (x - x.mean(0)).square().mean().sqrt()
    theirs = LogisticRegression(alpha=0.01 * count, tol=1e-8, max_iter=5000).fit(x / scale, y)
    probe = fit_probe(x, y, 3, None)
    ours = (fresh @ probe.weight.T + probe.bias).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(fresh / scale), atol=0.015)


def test_cross_validation_keeps_a_groups_samples_together():
    x, y = blobs(100, 120)
    y, rows = (
        y[torch.randperm(100, generator=torch.Generator().manual_seed(1))],
        np.arange(400) % 100,
    )

    def accuracy(groups):
        found = fit_probe(x[rows], y[rows], 3, groups).cross_validated
        return (found.argmax(1) == y[rows]).float().mean()

    assert accuracy(rows) < 0.55 < 0.9 < accuracy(None)


@pytest.mark.parametrize(("count", "classes"), [(30, 2), (90, 3), (600, 3)])
def test_classes_that_it_separates_make_it_no_surer_than_their_number_allows(count, classes):
    generator, y = torch.Generator().manual_seed(0), torch.arange(count) % classes
    x = torch.randn(count, 20, generator=generator) + 15 * torch.eye(20)[y]
    probe = fit_probe(x, y, classes, None)
    logits = x @ probe.weight.T + probe.bias
    assert torch.equal(logits.argmax(1), y) and logits.abs().max() < 10
    assert 0.3 / count < 1 - logits.softmax(1).amax(1).mean() < 3 / count


def test_a_class_of_one_sample_and_fewer_samples_than_folds():
    probe = fit_probe(torch.eye(3), torch.tensor([0, 1, 1]), 3, None)
    assert probe.weight.isfinite().all()
    assert (torch.eye(3) @ probe.weight.T + probe.bias).argmax(1).tolist()[1:] == [1, 1]
