"""Shots of one object, which only a backbone can tell, and the record of a split."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from support import settings_of, table

import hatchrun
from hatchrun.experiment.planning import plan_runs

pytestmark = pytest.mark.usefixtures("no_figures", "small_backbone", "in_one_process")
FOLDER = "task=folder", "task.path=photos", "task.image_size=42", "ensemble_size=2", "budget=0.1"
SHIFTS = (0, 0), (14, 0), (0, 14), (28, 28)


def write_shots(objects=range(48), shots=range(4), folder="photos", classes=("a", "b")):
    """Each shot has the object in another place, so no two are near-copies."""
    for number in objects:
        patches = np.random.default_rng(number).integers(30, 226, (7, 7, 3), np.uint8)
        pixels = np.array(Image.fromarray(patches).resize((42, 42), Image.Resampling.BICUBIC))
        for shot in shots:
            file = Path(folder, classes[number % 2], f"{number}_{shot}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.roll(pixels, SHIFTS[shot], (0, 1))).save(file)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def splits_of(*typed, **options):
    """Each part's files in the training set, the two held-out halves and the test set."""
    runs, failures = plan_runs(settings_of(*FOLDER, *typed), **options)
    assert not failures
    found = [part.task.splits for run in runs for part in run.parts]
    return [[x.paths for x in (s.train, s.tuning, s.conformal, s.test)] for s in found]


def divided_objects(split):
    objects = Counter(x for paths in split for x in {path.split("_")[0] for path in paths})
    return sum(count > 1 for count in objects.values())


@pytest.fixture
def trunk_inputs(monkeypatch):
    """How often each image has entered the backbone. Models are traced on up to three."""
    seen, forward = Counter(), timm.layers.PatchEmbed.forward

    def counting(self, x):
        seen.update(row.numpy().tobytes() for row in (x if len(x) > 3 else []))
        return forward(self, x)

    monkeypatch.setattr(timm.layers.PatchEmbed, "forward", counting)
    return seen


def test_the_default_keeps_shots_together_with_one_pass_of_the_trunk(cli, trunk_inputs):
    write_shots()
    assert "192 images seem to show 4" in cli(*FOLDER, "output_dir=o").out
    assert [*trunk_inputs.values()] == [1] * 192
    (file,) = Path("o").glob("*/split.csv")
    split = pd.read_csv(file)
    assert list(split) == ["file", "label", "group", "split"]
    objects = split.groupby(split.file.str.split("_").str[0])
    assert (objects[["group", "split"]].nunique() == 1).all().all()
    assert split.group.nunique() > 40  # so small a backbone takes a few objects for one another
    assert set(split.split) == {"train", "val", "test"}
    assert set(split.file[split.split == "test"]) == set(table(file.parent, "predictions").path)

    # A corrected label needs neither the trunk nor its cache.
    shutil.rmtree("data/hatchrun/trunks")
    Path("photos/a/0_0.png").rename("photos/b/0_0.png")
    assert "192 images seem to show 4" in cli(*FOLDER, "--plan").out
    assert trunk_inputs.total() == 192


@pytest.mark.parametrize("typed", ["task.model=convnet", "task.near_duplicates=false"])
def test_only_a_backbone_finds_these_shots(typed):
    write_shots()
    assert divided_objects(*splits_of(typed)) > 20


@pytest.mark.parametrize(
    "typed",
    ["task.model=convnet,auto", "method.models=[convnet,dinov2]", "task.image_size=14,42"],
)
def test_the_runs_of_one_command_have_one_split(typed):
    write_shots()
    first, second = splits_of(typed)
    assert first == second == splits_of("data_dir=elsewhere")[0]
    assert divided_objects(first) == 0


def test_a_clusters_job_splits_as_its_command_did(trunk_inputs):
    write_shots()
    (_, run), _ = plan_runs(settings_of(*FOLDER, "task.model=auto,convnet"))
    trunk_inputs.clear()
    for model in "auto", "convnet":
        typed = f"task.model={model}", "data_dir=node"
        (split,) = splits_of(*typed, neighbours=run.task.splits.neighbours)
        assert split[3] == run.task.splits.test.paths
    assert not trunk_inputs


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["task.split_seed=3"], ["task.model=convnet"]),
        (["task.model=convnet", "task.subset=60"], []),
        (["task.model=convnet", "validation=0"], ["task.model=lenet", "validation=0"]),
        (["task.model=convnet", "validation=folds"], ["ensemble_size=3"]),
    ],
)
def test_split_csv_repeats_the_split_for_any_model(cli, first, second):
    write_shots(classes=("+ve", "-ve"))
    shutil.copy("photos/+ve/0_0.png", "photos/-ve/wrong.png")
    cli(*FOLDER, *first, "output_dir=o")
    (file,) = Path("o").glob("*/split.csv")
    pd.read_csv(file).sample(frac=1, random_state=0).to_csv("sorted.csv", index=False)
    assert splits_of(*second, "task.labels=sorted.csv") == splits_of(*first)
    assert "classes +ve, -ve" in cli(*FOLDER, *second, f"task.labels={file}", "--plan").out


def test_new_rows_in_split_csv_are_trained_on(cli):
    write_shots(shots=range(3))
    cli(*FOLDER, "output_dir=o")
    old = pd.read_csv(next(Path("o").glob("*/split.csv")), dtype=str)
    tested = set(old.file[old.split == "test"])
    number = int(Path(min(tested)).name.partition("_")[0])
    write_shots([number, 48, 49], [3])
    new = [
        (f"{file.parent.name}/{file.name}", file.parent.name)
        for file in Path("photos").glob("*/*_3.png")
    ]
    pd.concat([old, pd.DataFrame(new, columns=["file", "label"])]).to_csv("more.csv", index=False)
    ((train, *_, test),) = splits_of("task.labels=more.csv")
    assert {file for file, _ in new} <= set(train)
    assert set(test) < tested
    assert min(tested) not in test


def test_shots_of_a_training_object_are_left_out_of_the_users_test_set(cli):
    write_shots(range(40), range(3), "photos/train")
    write_shots(range(4), [3], "photos/test")
    assert "Every test image is a repeated shot" in cli(*FOLDER, "--plan", status=1).err
    write_shots(range(40, 46), range(2), "photos/test")
    assert "showing an object that an earlier split has" in cli(*FOLDER, "--plan").out
    tested = splits_of()[0][3]
    assert len(tested) >= 8
    assert not any(path.endswith("_3.png") for path in tested)

    # A sheet that only has the columns of split.csv is searched like any other.
    files = [file.relative_to("photos") for file in Path("photos").glob("*/*/*")]
    rows = [(x, x.parent.name, number, x.parts[0]) for number, x in enumerate(files)]
    pd.DataFrame(rows, columns=["file", "label", "group", "split"]).to_csv("split.csv", index=False)
    assert splits_of("task.labels=split.csv")[0][3] == tested


def test_the_library_keeps_shots_together_too():
    write_shots()
    hatchrun.fit(
        "dinov2", "photos", "hatch_b", 1, 1, output_dir="o", settings={"task.image_size": 42}
    )
    assert pd.read_csv(next(Path("o").glob("*/split.csv"))).group.nunique() in range(40, 49)


def test_a_pretrained_module_finds_the_shots_among_tensors(caplog):
    def tensors(folder):
        files = sorted(Path(folder).glob("*/*"))
        x = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
        return x / 128 - 1, torch.tensor([int(file.parent.name == "b") for file in files])

    write_shots(range(40), range(3), "train")
    write_shots(range(36, 44), [3], "test")
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch14_dinov2", False, img_size=42, num_classes=2)
    for parameter in model.norm.parameters():  # as only training leaves them
        parameter.data += 0.1 * torch.randn_like(parameter)
    hatchrun.fit(model, tensors("train"), ensemble_size=1, epochs=1, test_data=tensors("test"))
    assert re.search("Leaving out [45] samples of test_data, which are repeated", caplog.text)
