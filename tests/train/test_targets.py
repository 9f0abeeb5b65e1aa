"""Label smoothing and mixup, against PyTorch's and their papers' own formulas."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn.functional import cross_entropy
from training_support import PLAIN, first_job, learn

import hatchrun
from hatchrun.train.targets import mixup_weights, softened


@given(st.floats(0, 1), st.integers(0, 1000))
def test_the_loss_is_the_mix_of_two_smoothed_losses(share, seed):
    torch.manual_seed(seed)
    job = first_job("train.mixup=0.4", "train.label_smoothing=0.1")
    x, y, logits = torch.randn(7, 3), torch.randint(10, (7,)), torch.randn(7, 10)
    mixed, soft = softened(x, y, torch.tensor(share), job.training, job.problem)
    own, other = (cross_entropy(logits, each, label_smoothing=0.1) for each in (y, y.flip(0)))
    torch.testing.assert_close(mixed, share * x + (1 - share) * x.flip(0))
    torch.testing.assert_close(cross_entropy(logits, soft), share * own + (1 - share) * other)


def test_the_shares_are_beta_distributed():
    shares = mixup_weights(first_job("train.mixup=0.4").training, 0, 2000)
    assert stats.kstest(shares, "beta", (0.4, 0.4)).pvalue > 0.01


@pytest.mark.parametrize("typed", ["train.mixup=1", "train.label_smoothing=0.2"])
def test_each_makes_another_network_that_is_less_sure(typed):
    plain, soft = (first_job("recipe=fast", "budget=0.2", *more) for more in ((), (typed,)))
    assert plain.network.key != soft.network.key
    plain, soft = (learn(job, PLAIN).history[-1] for job in (plain, soft))
    assert soft["val_acc"] > 0.95
    assert soft["val_nll"] > plain["val_nll"] + 0.05


X = torch.arange(200).view(100, 2) % 7


@pytest.mark.parametrize(
    ("first", "y", "loss", "key", "reason"),
    [
        (nn.Embedding(7, 1), X[:, 0] % 2, None, "mixup", "indices"),
        (nn.Identity(), X.sin(), None, "label_smoothing", "classifiers"),
        (nn.Identity(), X[:, 0] % 2, nn.MultiMarginLoss(), "mixup", "class probabilities"),
    ],
)
def test_what_cannot_be_softened_is_refused(first, y, loss, key, reason):
    model = nn.Sequential(first, nn.Flatten(), nn.Linear(2, 2))
    with pytest.raises(hatchrun.HatchrunError, match=reason):
        hatchrun.fit(model, (X, y), "deep_ens", loss=loss, settings={f"train.{key}": 0.1})
