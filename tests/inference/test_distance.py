"""Unfamiliar inputs, decisions, and networks that were trained elsewhere."""

import json

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from support import needs_onnx, onnx_session
from torch import nn

import hatchrun
from hatchrun import Ensemble, HatchrunError, metrics
from hatchrun.inference.distance import FeatureDistance
from hatchrun.inference.onnx.export import export


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 6, generator=generator) + 2 * torch.eye(6)[y], y


def mlp(width=32, outputs=3, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(6, width), activation(), nn.Linear(width, outputs))


TRAIN, HELD_OUT, FRESH = blobs(1000, 0), blobs(2000, 1), blobs(3000, 2)


def trained(model):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(50):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(TRAIN[0]), TRAIN[1]).backward()
        optimiser.step()
    return model


@pytest.fixture(scope="module", params=["fit", "from_members", "from_members with train_data"])
def ensemble(request):
    if request.param == "fit":
        return hatchrun.fit(mlp(), TRAIN, ensemble_size=2, epochs=3, validation_data=HELD_OUT)
    torch.manual_seed(0)
    members = [trained(mlp()), trained(mlp(8, activation=nn.ReLU)).append(nn.Softmax(1))]
    return Ensemble.from_members(members, HELD_OUT, TRAIN if "train" in request.param else None)


def test_the_nearest_distances_are_scikit_learns():
    references, x = TRAIN[0] + 1, FRESH[0][:50]
    ours = FeatureDistance.fit([references])[0]._nearest([x]).square()
    euclidean, cosine = (
        NearestNeighbors(n_neighbors=1, metric=name).fit(references).kneighbors(x)[0][:, 0]
        for name in ("euclidean", "cosine")
    )
    np.testing.assert_allclose(ours[:, 0] * 6 * references.square().mean(), euclidean**2, atol=0.02)
    np.testing.assert_allclose(ours[:, 1], cosine, atol=1e-3)


def test_a_twentieth_of_familiar_rows_is_flagged_and_all_far_off_ones(ensemble):
    assert 0.03 < ensemble.predict(FRESH[0]).unfamiliar.float().mean() < 0.075
    assert ensemble.predict(30 * FRESH[0]).unfamiliar.all()
    assert ensemble.predict(FRESH[0] + 30 * torch.eye(6)[5]).unfamiliar.all()
    assert ensemble.predict(1e30 * FRESH[0][:9]).unfamiliar.all()


@needs_onnx
def test_decisions_keep_their_promise_when_saved_and_exported(ensemble, tmp_path):
    found = ensemble.predict(FRESH[0], max_error=0.05, coverage=0.9)
    accepted = torch.from_numpy(found.decision == "accept")
    assert accepted.float().mean() > 0.3
    assert (found.label != FRESH[1])[accepted].float().mean() < 0.06
    assert found.sets.gather(1, FRESH[1][:, None]).float().mean() > 0.88
    assert ((found.decision == "unfamiliar") == found.unfamiliar.numpy()).all()

    ensemble.save(tmp_path / "saved")
    loaded = hatchrun.load(tmp_path / "saved")
    assert (loaded.predict(FRESH[0], max_error=0.05).decision == found.decision).all()
    export(loaded, tmp_path / "model.onnx", max_error=0.05)
    session = onnx_session(tmp_path / "model.onnx")
    names = np.array(json.loads(session.get_modelmeta().custom_metadata_map["decisions"]))
    (codes,) = session.run(["decision"], {"input": FRESH[0].numpy()})
    assert (names[codes] == found.decision).mean() > 0.998


def test_from_members_averages_the_models_and_leaves_them_alone():
    models = [trained(mlp()), trained(mlp(16))]
    ensemble = Ensemble.from_members(models, validation_data=HELD_OUT)
    expected = torch.stack([model(FRESH[0]).softmax(1) for model in models]).mean(0)
    torch.testing.assert_close(ensemble.predict(FRESH[0], calibrated=False).probs, expected)
    assert (
        metrics.nll(ensemble.predict(FRESH[0]).probs, FRESH[1])
        < metrics.nll(expected, FRESH[1]) + 0.003
    )
    assert all(model.training for model in models)
    with pytest.raises(HatchrunError, match="same things"):
        Ensemble.from_members([mlp(), mlp(outputs=4)], HELD_OUT)
    with pytest.raises(HatchrunError, match="list"):
        Ensemble.from_members(mlp(), HELD_OUT)


def test_a_regressions_intervals_hold_and_need_held_out_data():
    def rows(seed):
        x = blobs(2000, seed)[0]
        return x, x[:, :2] * 10 + torch.randn(2000, 2) * torch.tensor([1, 5])

    torch.manual_seed(0)
    fitted = hatchrun.fit(
        mlp(outputs=2), rows(0), ensemble_size=2, epochs=5, validation_data=rows(1)
    )
    x, y = rows(2)
    for ensemble in fitted, Ensemble.from_members(fitted.members, rows(1)):
        found = ensemble.predict(x, coverage=0.9)
        held = ((found.lower <= y) & (y <= found.upper)).float().mean(0)
        assert held.tolist() == pytest.approx([0.9, 0.9], abs=0.04)
        assert found.variance.mean(0) == pytest.approx((found.mean - y).square().mean(0), rel=0.25)
        assert ensemble.predict(30 * x).unfamiliar.all()
    uncalibrated = hatchrun.hatch(fitted.members[0], rows(0), 1, 1)
    assert uncalibrated.predict(x).unfamiliar is None
    with pytest.raises(HatchrunError, match="held-out"):
        uncalibrated.predict(x, coverage=0.9)


def test_no_row_of_a_table_can_be_read_back():
    rows = TRAIN[0]
    state = FeatureDistance.fit([rows], table=True)[0].state_dict()
    kept = state["references_0"].float() @ state["axes_0"].float().T * state["scale_0"]
    assert len(kept) <= len(rows) / 5
    assert torch.cdist(kept, rows).min() > 0.05
    torch.testing.assert_close(kept.mean(0), rows.mean(0), atol=0.05, rtol=0)
