"""Members of different architectures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import image_folder, needs_onnx, onnx_session, predictions, stored, table

import hatchrun
from hatchrun import metrics
from hatchrun.inference import pooling
from hatchrun.models import catalog
from hatchrun.models.builtin import convnet

pytestmark = pytest.mark.usefixtures("no_figures")
MIXED = "method.models=[digitnet,convnet]", "train.epochs=1", "ensemble_size=3"


def test_members_take_turns_and_are_pooled_and_counted(cli):
    printed = cli(
        *MIXED, "method=deep_ens", "shift=true", "ood=digits", "task.subset=200", "output_dir=out"
    ).out
    assert "deep_ens ×2 of 3" in printed
    assert len(stored()) == 3
    ensemble, found = hatchrun.load(next(Path("out").glob("*/ensemble"))), predictions("out")
    assert [hasattr(member, "bn1") for member in ensemble.members] == [False, True, False]
    np.testing.assert_allclose(found["member_probs"].mean(0), found["probs"], atol=1e-6)
    assert table("out")["nll"].item() == pytest.approx(metrics.nll(found["probs"], found["labels"]))
    assert table("out", "table2")["epochs"].item() == 3
    assert table("out", "shift")["nll"].mean() > table("out")["nll"].item()
    assert table("out", "ood")["auroc"].tolist() == pytest.approx([0.5] * 4, abs=0.01)
    cli("task.model=convnet", "method=vanilla", "train.epochs=1", "task.subset=200")
    assert len(stored()) == 3  # a member is the network that its model gives alone


@needs_onnx
def test_each_has_its_own_preprocessing_from_training_to_onnx(cli, monkeypatch):
    """Two published names stand in for pretrained networks that expect different inputs."""
    expected = {"resnet18.A": (24, 0.2), "resnet18.B": (12, 0.7)}
    monkeypatch.setattr(
        catalog,
        "preprocessing",
        lambda name: catalog.Preprocessing(
            expected[name][0], 1.0, "bilinear", (expected[name][1],), (0.5,)
        ),
    )
    monkeypatch.setattr(
        catalog, "build", lambda name, classes, channels, size: convnet(classes, channels, size)
    )
    monkeypatch.setattr(
        catalog, "pretrained", lambda name, classes, size: catalog.build(name, classes, 3, size)
    )
    image_folder(Path("photos"), (40, 40, 40), size=32)
    models = f"method.models=[{','.join(expected)}]"
    cli(
        "task=folder",
        "task.path=photos",
        models,
        "ensemble_size=3",
        "train.epochs=5",
        "output_dir=out",
    )
    (folder,) = Path("out").glob("*/ensemble")
    ensemble, rows = hatchrun.load(folder), pd.read_csv(folder.parent / "predictions.csv")
    seen = [
        (part.manifest.input_shape[-1], part.manifest.scaling.mean[0]) for part in ensemble.parts
    ]
    assert seen == list(expected.values())
    assert all(part.manifest.share for part in ensemble.parts)
    found = ensemble.predict(
        [Path("photos", path) if not Path(path).exists() else path for path in rows["path"]]
    )
    np.testing.assert_allclose(found.confidence, rows["confidence"], atol=1e-3)
    np.testing.assert_allclose(found.mutual_information, rows["mutual_information"], atol=1e-3)

    ensemble.save("again")
    cli("export", "again", "model.onnx")
    x = torch.rand(5, 3, 24, 24)
    (probs,) = onnx_session("model.onnx").run(["probs"], {"input": x.numpy()})
    np.testing.assert_allclose(probs, ensemble.predict(x).probs, atol=1e-4)


def test_the_library_mixes_named_models(tmp_path):
    photos, settings = image_folder(tmp_path / "photos"), {"method.models": ["convnet", "digitnet"]}
    ensemble = hatchrun.fit("auto", photos, ensemble_size=2, epochs=2, settings=settings)
    x = torch.rand(4, 3, 16, 16)
    pooled = pooling.pool(torch.cat([part.member_outputs(x) for part in ensemble.parts]))[0].exp()
    torch.testing.assert_close(ensemble.predict(x, calibrated=False).probs, pooled)
    assert "calibrated_nll" in ensemble.scores


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("ensemble_size=1", "raise ensemble_size"),
        ("method=mc_dropout", "a network for each member"),
        ("method=vanilla", "a network for each member"),
        ("method.models=[digitnet,convnt]", "Did you mean convnet?"),
    ],
)
def test_what_cannot_be_mixed_is_refused(cli, typed, message):
    assert message in cli(*MIXED, typed, status=1).err
