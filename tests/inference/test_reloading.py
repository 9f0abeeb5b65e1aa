"""A reloaded ensemble computes what was saved, or is refused."""

import sys
from pathlib import Path

import pytest
import timm
import torch
from library_support import blobs, fit, mlp
from torch import nn

import hatchrun

X, Y = blobs()


@pytest.fixture
def ensemble():
    return fit(mlp(), (X, Y), size=3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
def test_no_file_stays_mapped_so_it_can_be_saved_over(ensemble, tmp_path):
    ensemble.save(tmp_path)
    loaded = hatchrun.load(tmp_path)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    loaded.save(tmp_path)
    assert torch.equal(hatchrun.load(tmp_path).predict(X).distance, ensemble.predict(X).distance)


def test_an_architecture_that_a_new_release_has_changed_is_refused(tmp_path, monkeypatch):
    x, create = (
        torch.randn(20, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
        timm.create_model,
    )
    model = create("test_resnet", num_classes=2)
    with monkeypatch.context() as earlier:
        earlier.setattr("hatchrun.inference.parts.version", lambda _: "0.1")
        fit(model, (x, torch.arange(20) % 2), epochs=1).save(tmp_path)
    assert len(hatchrun.load(tmp_path)) == 1  # another release alone is no fault
    monkeypatch.setattr(timm, "create_model", lambda *x, **y: create(*x, **y, act_layer=nn.SiLU))
    with pytest.raises(hatchrun.HatchrunError, match=r"no longer compute.*timm==0\.1"):
        hatchrun.load(tmp_path)


def test_a_change_to_any_member_that_its_weights_do_not_hold_is_noticed(ensemble, tmp_path):
    ensemble.members[2][1] = nn.Tanh()
    ensemble.save(tmp_path)
    with pytest.raises(hatchrun.HatchrunError, match="no longer compute"):
        hatchrun.load(tmp_path)


def test_another_devices_rounding_is_tolerated(ensemble, tmp_path):
    for member in ensemble.members:  # TF32 has as many digits as float16
        member[0].register_forward_hook(lambda layer, _, y: y.half().float())
    with torch.autocast("cpu"):
        ensemble.save(tmp_path)
    assert len(hatchrun.load(tmp_path)) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_ensemble_whose_weights_were_cast_still_saves_and_opens(ensemble, tmp_path, dtype):
    expected = ensemble.predict(X).probs
    ensemble.to(dtype).save(tmp_path)
    torch.testing.assert_close(
        hatchrun.load(tmp_path).predict(X).probs, expected, atol=0.02, rtol=0
    )
