"""The full suite's runs on real images, the examples, and an install from a wheel."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, finish, predictions, start, table

import hatchrun
from hatchrun.data import load_dataset


def example(name, *arguments):
    command = [sys.executable, ROOT / "docs/examples" / name, *arguments]
    printed = subprocess.check_output(command, text=True)
    return {key: float(value) for key, value in re.findall(r"(.+): ([\d.]+)$", printed, re.M)}


def test_the_regression_example():
    found = example("regression.py")
    assert max(found["squared error"], found["squared error, own loop"]) < 0.05
    assert found["variance far from it"] > 10 * found["variance near the data"]


@pytest.mark.full
def test_the_out_of_distribution_example(real_data):
    found = example("out_of_distribution.py", real_data)
    assert found["accuracy on clothes"] > 0.87
    assert found["AUROC"] > 0.85


def shortened(folder, data_dir, task, subset):
    typed = (f"task={task}", f"task.subset={subset}", "train.epochs=1", "ensemble_size=1")
    out, _ = finish(start(*typed, f"data_dir={data_dir}", "output_dir=o", cwd=folder))
    assert table(folder / "o").shortened.item()
    assert "paper" not in out.partition("Table 1")[2]
    return folder / "o"


@pytest.mark.full
@pytest.mark.parametrize(("task", "accuracy"), [("mnist_lenet", 0.9), ("fashion_lenet", 0.65)])
def test_the_papers_small_tasks_learn_in_one_epoch(tmp_path, real_data, task, accuracy):
    assert table(shortened(tmp_path, real_data, task, 30_000)).acc.item() > accuracy


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "dataset", "subset"),
    [
        ("cifar_vgg", "cifar10", 300),
        ("cifar_resnet", "cifar10", 150),
        ("tiny_resnet", "tiny_imagenet", 220),
    ],
)
def test_the_papers_large_tasks_are_saved_as_they_were_scored(
    tmp_path, real_data, task, dataset, subset
):
    """Their few steps here are too few to learn from."""
    out = shortened(tmp_path, real_data, task, subset)
    ensemble = hatchrun.load(next(out.glob("*/ensemble")))
    assert ensemble.members[0].conv1.out_channels == 66
    pixels = load_dataset(dataset, real_data, subset=subset).test[:16]
    probs = ensemble.predict(pixels, calibrated=False).probs
    np.testing.assert_allclose(probs, predictions(out)["probs"][:16], atol=1e-4)


@pytest.mark.full
def test_a_plain_folder_goes_from_a_pretrained_resnet_to_a_csv(tmp_path, real_data):
    for folder in sorted((real_data / "tiny-imagenet-200/train").iterdir())[::40]:
        (tmp_path / "photos" / folder.name).mkdir(parents=True)
        for file in sorted(folder.glob("images/*"))[:20]:
            shutil.copy(file, tmp_path / "photos" / folder.name)
    typed = ("task.model=timm/resnet18.a1_in1k", "task.image_size=96", "ensemble_size=2")
    out, _ = finish(start("task=folder", "task.path=photos", *typed, "output_dir=o", cwd=tmp_path))
    assert "mean 0.485 0.456 0.406" in out
    assert table(tmp_path / "o").acc.item() >= 0.5  # of 20 images, where chance is 0.2
    out, _ = finish(start("predict", next(tmp_path.glob("o/*/ensemble")), "photos", cwd=tmp_path))
    found = pd.read_csv(io.StringIO(out))
    assert (found.label == [Path(path).parent.name for path in found.path]).mean() > 0.8


@pytest.mark.full
def test_a_wheel_has_everything(tmp_path):
    source = tmp_path / "source"
    for name in ("hatchrun", "conf"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    site = tmp_path / "site"
    install = ["pip", "install", "--quiet", "--no-deps", "--target", site, source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    # In its own folder it comes before the checkout, and would be missing any file left out.
    for folder, installed in (("hatchrun", "hatchrun"), ("conf", "hatchrun/conf")):
        files = [f.relative_to(ROOT / folder) for f in (ROOT / folder).rglob("*.*")]
        assert [
            f for f in files if f.suffix != ".pyc" and not (site / installed / f).exists()
        ] == []
    finish(start("train.epochs=1", "output_dir=o", cwd=site))
    assert (site / "o/report.html").exists()
