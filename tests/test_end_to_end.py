"""The full suite's runs on real images, the examples, and an install from a wheel."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT, finish, start, table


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


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "subset", "accuracy"),
    [
        ("mnist_lenet", 30_000, 0.9),
        ("fashion_lenet", 30_000, 0.65),
        ("cifar_vgg", 300, 0),
        ("cifar_resnet", 150, 0),
        ("tiny_resnet", 220, 0),
    ],
)
def test_each_of_the_papers_tasks_runs_shortened(tmp_path, real_data, task, subset, accuracy):
    typed = (f"task={task}", f"task.subset={subset}", "train.epochs=1", "ensemble_size=1")
    out, _ = finish(start(*typed, f"data_dir={real_data}", "output_dir=o", cwd=tmp_path))
    row = table(tmp_path / "o").iloc[0]
    assert row.shortened
    assert row.acc >= accuracy
    assert "paper" not in out.partition("Table 1")[2]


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
