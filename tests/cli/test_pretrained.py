"""`task.model=auto`, and pretrained weights, with a small stand-in for the download."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from PIL import Image
from support import image_folder, needs_onnx, planned, table
from torchvision.datasets import ImageFolder

import hatchrun

pytestmark = pytest.mark.usefixtures("no_figures")
QUICK = ("task=folder", "task.path=photos", "task.image_size=28", "ensemble_size=2", "output_dir=o")


@needs_onnx
def test_the_default_goes_from_a_sheet_to_decisions_and_onnx(cli, small_backbone):
    image_folder(Path("photos"), (150, 150, 100), size=32)
    files = sorted(Path("photos").glob("*/*"))
    labels = [file.parent.name for file in files]
    wrong = range(5, 150, 15)
    for index in wrong:
        labels[index] = "red"
    paths = [file.relative_to("photos").as_posix() for file in files]
    pd.DataFrame({"file": paths, "label": labels}).to_csv("labels.csv", index=False)
    printed = cli(*QUICK, "task.labels=labels.csv", "validation=100").out
    assert "dinov2, pretrained" in printed
    assert "up to blocks.6, shared and run once" in printed
    assert "linear probe" in printed
    (run,) = (file.parent for file in Path("o").glob("*/run.json"))
    assert set(table(run, "suspects").path[:10]) == {paths[index] for index in wrong}

    scored = table(run, "predictions")
    test_files = [Path("photos", path) for path in scored.path]
    found = pd.read_csv(
        io.StringIO(cli("predict", run / "ensemble", *test_files, "--max-error=0.2").out)
    )
    np.testing.assert_allclose(found.confidence, scored.confidence, atol=1e-4)
    assert list(found.unfamiliar) == list(scored.unfamiliar)
    assert (found.decision == "accept").mean() > 0.7
    checked = cli(
        "export", run / "ensemble", "m.onnx", "--max-error=0.2", "--check", *test_files
    ).out
    assert f"label on {len(scored)} (100.0%) and decision on {len(scored)} (100.0%)" in checked
    cli("export", run / "ensemble", "small.onnx", "--int8")
    assert Path("small.onnx").read_bytes().count(b"MatMulInteger") > 20


@needs_onnx
def test_from_scratch_wrong_labels_are_found_and_int8_agrees(cli):
    image_folder(Path("photos"), (60, 60, 60))
    for index in range(6):
        Path(f"photos/blue/{index:03}.png").rename(f"photos/red/moved{index}.png")
    cli("task=folder", "task.path=photos", "ensemble_size=2", "budget=0.2", "output_dir=o")
    (run,) = (file.parent for file in Path("o").glob("*/run.json"))
    first = table(run, "suspects")[:6]
    assert (first.path.str.contains("moved") & (first.suggested_label == "blue")).sum() >= 5
    cli("export", run / "ensemble", "float.onnx")
    printed = cli("export", run / "ensemble", "small.onnx", "--int8", "--check", "photos/green").out
    assert "label on 45 (100.0%)" in printed  # the other 15 set the scales
    assert Path("small.onnx").stat().st_size < Path("float.onnx").stat().st_size / 3


@pytest.mark.parametrize(
    ("size", "mode", "typed", "expected"),
    [
        (32, "RGB", (), "dinov2"),
        (48, "L", (), "dinov2"),
        (28, "L", (), "convnet"),
        (16, "RGB", (), "convnet"),
        (32, "RGB", ("recipe=paper",), "convnet"),
        (32, "RGB", ("task.pretrained=false",), "convnet"),
        (28, "L", ("task.pretrained=true",), "dinov2"),
    ],
)
def test_auto_chooses_from_the_images(cli, small_backbone, size, mode, typed, expected):
    for file in image_folder(Path("photos"), size=size).glob("*/*"):
        Image.open(file).convert(mode).convert("RGB").save(file)
    assert f"folder: {expected}," in cli("task=folder", "task.path=photos", "--plan", *typed).out


def test_a_failed_download_names_the_way_on(cli, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("No route to host")

    monkeypatch.setattr(timm, "create_model", offline)
    image_folder(Path("photos"), size=32)
    (line,) = cli(*QUICK, status=1).err.splitlines()
    assert "No route to host" in line
    assert "task.model=convnet" in line


@pytest.mark.parametrize("model", ["convnet", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_the_edges_of_a_wide_picture_reach_the_network(tmp_path, small_backbone, model):
    for file in image_folder(tmp_path / "photos", size=40).glob("*/*"):
        wide = Image.new("RGB", (400, 40), "white")
        wide.paste(Image.open(file), (360, 0))
        wide.save(file)
    typed = (
        f"task.path={tmp_path / 'photos'}",
        f"data_dir={tmp_path / 'data'}",
        "task.image_size=40",
    )
    task = planned("task=folder", f"task.model={model}", *typed).task
    assert task.splits.train[:][:, :, -1].mean() < 150
    assert task.problem.example.shape[-1] == (40 if model == "convnet" else 48)


def test_asking_for_flips_runs_the_trunk_on_each_batch(cli, small_backbone):
    image_folder(Path("photos"), size=32)
    assert "run for each batch" in cli(*QUICK, "task.flip=true").out
    assert table("o").acc.item() > 0.8


@pytest.mark.full
@pytest.mark.parametrize("model", ["auto", "timm/resnet18.a1_in1k"])
def test_real_weights_end_no_worse_than_their_probe(cli, real_data, model):
    typed = (f"task.path={real_data / 'trashnet'}", "task.subset=300", "task.image_size=112")
    if not (real_data / "trashnet").is_dir():
        pytest.skip("needs TrashNet")
    cli("task=folder", *typed, f"task.model={model}", "ensemble_size=2", "output_dir=o")
    row = table("o").iloc[0]
    assert row.calibrated_nll < row.single_nll + 0.02
    assert row.acc > (0.8 if model == "auto" else 0.6)


def test_models_of_two_input_sizes_are_ranked_together(cli, small_backbone):
    image_folder(Path("photos"), size=32)
    typed = [each for each in QUICK if "image_size" not in each]
    printed = cli(
        "-m", *typed, "task.model=lenet,convnet", "task.image_size=28,32", "budget=0.1"
    ).out
    assert "Of 4 setups, it has the lowest held-out NLL" in printed
    assert printed.count("/ensemble (lenet)") == 2
    assert "data" not in table("o")
    assert (
        "second ensemble" in cli("predict", *Path("o").glob("*/ensemble"), "photos", status=1).err
    )


def test_a_misspelt_class_is_pointed_out(cli):
    image_folder(Path("photos"), (30, 20, 1), names=("glass", "metal", "glas"))
    assert "misspelt: glas for glass" in cli("task=folder", "task.path=photos", "--plan").out


def test_an_array_and_an_image_folder_are_read_as_their_files_are(tmp_path):
    photos = image_folder(tmp_path / "photos", size=20)
    ensemble = hatchrun.fit(
        "convnet", photos, ensemble_size=1, epochs=1, settings={"task.image_size": 8}
    )
    dataset, expected = ImageFolder(photos), ensemble.predict(photos).probs
    np.testing.assert_allclose(ensemble.predict(dataset).probs, expected, atol=1e-5)
    np.testing.assert_allclose(
        ensemble.predict(np.array(dataset[0][0])).probs, expected[:1], atol=1e-5
    )
