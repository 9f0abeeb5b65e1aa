"""Checkpoints load whatever lies beside the weights, run nothing, and are scored before use."""

import collections
import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from hatchrun import HatchrunError
from hatchrun.data import Images, Splits
from hatchrun.data.images.scaling import Scaling
from hatchrun.models.checkpoint import load_checkpoint
from hatchrun.tasks.images.checkpoint_score import check_checkpoint


def net():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Sequential(nn.Linear(4, 2)))
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    return model.to(memory_format=torch.channels_last)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


COMPANIONS = {
    "args": Namespace(lr=0.1, out=Path("runs")),
    "config": OmegaConf.create({"a": [1, {"b": 2}]}),
    "scores": [np.float64(0.9), np.arange(3), {1, 2}, collections.deque([1]), range(3)],
    "log": collections.defaultdict(list, loss=[1.0]),
    "loss": nn.CrossEntropyLoss(torch.ones(2)),
    "kinds": [torch.device("cpu"), torch.float16, torch.eye(2).to_sparse(), torch.ones(0), net],
    "code": MakesAFolder(),
}
WEIGHTS = {"criterion.weight": torch.ones(2)}


@pytest.mark.parametrize(
    "content",
    [
        lambda x: {"weights": x.state_dict(), **COMPANIONS},
        lambda x: {"state_dict": x.state_dict(prefix="net.") | WEIGHTS},
        lambda x: x.state_dict() | WEIGHTS | {"epoch": 3, "best_acc": torch.ones(())},
        lambda x: {"ema": net().state_dict(), "model": x.state_dict(prefix="module.backbone.")},
        lambda x: [x.state_dict(keep_vars=True), torch.optim.Adam(x.parameters())],
        lambda x: {k.replace("2.0", "2.module.0"): v for k, v in x.state_dict().items()},
        lambda x: x,
        lambda x: {"model": nn.DataParallel(x)},
    ],
)
@pytest.mark.parametrize("protocol", [2, 4])
def test_the_weights_are_found_and_nothing_runs(content, protocol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, model = net(), net()
    torch.save(content(saved), "best.pt", pickle_protocol=protocol)
    load_checkpoint(model, Path("best.pt"))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert not Path("ran").exists()


def test_a_deeper_model_or_a_cut_file_is_refused(tmp_path):
    file = tmp_path / "best.pt"
    torch.save(net().append(nn.Linear(2, 2)).state_dict(prefix="net."), file)
    with pytest.raises(HatchrunError, match=r"extra 3\.weight"):
        load_checkpoint(net(), file)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(HatchrunError, match="damaged"):
        load_checkpoint(net(), file)


UNIT = Scaling((0.0,), (1.0,))


def splits(classes=6, each=20):
    """An image is one grey pixel, whose value is 40 times its class."""
    labels = np.arange(classes * each) % classes
    pixels = (40 * labels).astype(np.uint8).reshape(-1, 1, 1, 1)
    images = Images(pixels, np.arange(len(labels)), labels, "")
    return Splits(list("abcdef"[:classes]), images, images, images, None, (0.4,), (0.3,))


class Reads(nn.Module):
    """Gives output `order[c]` for class c, or a random one for a share of the images."""

    def __init__(self, order=range(6), white=1, errors=0.0, seed=0):
        super().__init__()
        self.order, self.white, self.errors = torch.tensor(order), white, errors
        self.draws = torch.Generator().manual_seed(seed)

    def forward(self, x):
        found = self.order[(x.flatten() * 255 / self.white / 40).round().long().clamp(0, 5)]
        wrong = torch.rand(len(x), generator=self.draws) < self.errors
        return torch.eye(6)[found.where(~wrong, torch.randint(6, [len(x)], generator=self.draws))]


@given(order=st.permutations(range(6)).filter(lambda x: x != sorted(x)))
def test_the_class_order_that_fits_is_named(order):
    names = ", ".join("abcdef"[order.index(output)] for output in range(6))
    with pytest.raises(HatchrunError, match=f"order {names}"):
        check_checkpoint(Reads(order), splits(), UNIT)


@given(errors=st.floats(0, 0.6), seed=st.integers(0, 999))
def test_a_weak_checkpoint_is_accepted(errors, seed):
    check_checkpoint(Reads(errors=errors, seed=seed), splits(), UNIT)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Reads(white=255), r"100% with another scaling: pass task.mean=\[0\] task.std=\[0.0039"),
        (Reads([1, 0, 2, 3, 4, 5], white=255), "task.std=.*order b, a, c"),
        (Reads(errors=1), "no better than guessing"),
    ],
)
def test_another_scaling_or_a_guess_is_refused(model, expected):
    with pytest.raises(HatchrunError, match=expected):
        check_checkpoint(model, splits(), UNIT)


def test_without_held_out_images_it_is_scored_on_the_training_ones():
    every = splits()
    none = replace(every.train, rows=np.arange(0), labels=np.arange(0))
    with pytest.raises(HatchrunError, match="120 training images"):
        check_checkpoint(Reads(errors=1), replace(every, tuning=none, conformal=none), UNIT)
