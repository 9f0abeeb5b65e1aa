"""Members of different architectures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import image_folder, manifest, needs_onnx, onnx_session, predictions, stored, table

import hatchrun
from hatchrun import metrics
from hatchrun.data import load_dataset
from hatchrun.models.zoo import catalog
from hatchrun.models.zoo.builtin import convnet

pytestmark = pytest.mark.usefixtures("no_figures")
MIXED = "method.models=[digitnet,convnet]", "train.epochs=1", "ensemble_size=3"


def test_members_take_turns_and_are_pooled_and_counted(cli):
    foreign = image_folder(Path("foreign"))
    typed = "method=deep_ens", "shift=true", f"ood={foreign}", "task.subset=400", "output_dir=out"
    printed = cli(*MIXED, *typed).out
    assert "deep_ens ×2 of 3" in printed
    assert len(stored()) == 3
    ensemble, found = hatchrun.load(next(Path("out").glob("*/ensemble"))), predictions("out")
    assert [hasattr(member, "bn1") for member in ensemble.members] == [False, True, False]
    np.testing.assert_allclose(found["member_probs"].mean(0), found["probs"], atol=1e-6)
    assert table("out")["nll"].item() == pytest.approx(metrics.nll(found["probs"], found["labels"]))
    assert table("out", "table2")["epochs"].item() == 3
    assert table("out", "shift")["nll"].mean() > table("out")["nll"].item()
    digits = load_dataset("digits", Path()).test[:]
    both = [ensemble.predict(x, calibrated=False) for x in (digits, foreign)]
    is_foreign = np.repeat([0, 1], [len(each.probs) for each in both])
    aurocs = table("out", "ood").set_index("score")["auroc"]
    assert len(aurocs) == 4
    for score in ("entropy", "mutual_information", "distance"):
        expected = roc_auc_score(is_foreign, torch.cat([getattr(each, score) for each in both]))
        assert aurocs[score] == pytest.approx(expected, abs=1e-3)
    cli("task.model=convnet", "method=vanilla", "train.epochs=1", "task.subset=400")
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
    parts = [manifest(folder / f"model-{number}") for number in (1, 2)]
    seen = [(part["input_shape"][-1], part["scaling"]["mean"][0]) for part in parts]
    assert seen == list(expected.values())
    assert all(part["share"] for part in parts)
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
    ensemble.save(tmp_path / "saved")
    alone = [hatchrun.load(tmp_path / f"saved/model-{number}") for number in (1, 2)]
    assert [hasattr(each.members[0], "bn1") for each in alone] == [True, False]
    pooled = sum(each.predict(x, calibrated=False).probs for each in alone) / 2
    torch.testing.assert_close(ensemble.predict(x, calibrated=False).probs, pooled)
    assert "calibrated_nll" in ensemble.scores


@pytest.mark.parametrize("models", ["[dinov2,convnet]", "[convnet,dinov2]"])
def test_a_pretrained_model_mixes_with_one_from_scratch(cli, small_backbone, models):
    photos = image_folder(Path("photos"), size=28)
    (photos / "red/000.png").rename(photos / "blue/wrong.png")
    typed = "task=folder", "task.path=photos", "task.image_size=28", "ensemble_size=2"
    cli(*typed, f"method.models={models}", "train.epochs=2", "output_dir=out")
    (folder,) = Path("out").glob("*/ensemble")
    assert len(hatchrun.load(folder)) == 2
    assert "blue/wrong.png" in set(table(folder.parent, "suspects").path)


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
