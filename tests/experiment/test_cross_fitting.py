"""Each member leaves out one fold, and its predictions on that fold calibrate the ensemble."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from support import image_folder, settings_of, table
from torch import nn

import hatchrun
from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.outputs import OutOfFold, Outputs
from hatchrun.data.splitting.folds import FOLDS, deal
from hatchrun.experiment.planning import plan_runs
from hatchrun.targets import Classes
from hatchrun.train.linear_probe import fit_probes

pytestmark = pytest.mark.usefixtures("no_figures", "small_backbone")
FOLDER = "task=folder", "task.path=photos", "task.image_size=28"


def record(folder):
    return json.loads(next(Path(folder).glob("*/run.json")).read_bytes())


def test_by_default_every_training_image_calibrates_and_is_judged(cli):
    image_folder(Path("photos"), (70, 70, 60), size=28)
    for index in range(4):
        Path(f"photos/blue/{index:03}.png").rename(f"photos/red/moved{index}.png")
    printed = cli(*FOLDER, "output_dir=o").out
    assert "160 training in 5 folds, 40 test images" in printed
    assert all(printed.count(f"without fold {fold}") == 2 for fold in range(1, 6))
    (run,) = (file.parent for file in Path("o").glob("*/run.json"))
    assert table(run, "suspects").path[:4].str.contains("moved").all()
    assert len(hatchrun.load(run / "ensemble").calibration.scores) == 160
    assert "from 160 training images, cross-fitted" in Path("o/report.html").read_text("utf-8")

    scored = table(run, "predictions")
    files = [Path("photos", path) for path in scored.path]
    found = cli("predict", run / "ensemble", *files, "--max-error=0.1").out
    found = pd.read_csv(io.StringIO(found))
    np.testing.assert_allclose(found.confidence, scored.confidence, atol=1e-4)
    assert (found.decision == "accept").mean() > 0.7

    sheet = f"task.labels={run / 'split.csv'}"
    assert "0 to train, 10 stored" in cli(*FOLDER, sheet, "--plan").out
    assert "1 to train, 10 stored" in cli(*FOLDER, "ensemble_size=6", "--plan").out
    assert (
        "128 training, 32 held-out, 40 test"
        in cli(*FOLDER, sheet, "task.model=convnet", "--plan").out
    )


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ((), [True]),
        (("method=hatch_a", "ensemble_size=3"), [True]),
        (("method=deep_ens", "seed=0,1", "train.lr=0.001,0.002"), [True] * 4),
        (("ensemble_size=2",), [False]),
        (("ensemble_size=2", "validation=folds"), [True]),
        (("validation=0,10",), [False] * 2),
        (("task.flip=true",), [False]),
        (("method=snapshot",), [False]),
        (("task.model=convnet",), [False]),
        (("task.model=convnet", "validation=folds"), [True]),
        # The runs of one command must stay comparable.
        (("method=hatch_b,deep_ens",), [False] * 2),
        (("ensemble_size=3,5",), [False] * 2),
        (("task.model=auto,convnet",), [False] * 2),
    ],
)
def test_when_a_folder_is_cross_fitted(cli, typed, expected):
    image_folder(Path("photos"), size=28)
    runs, failures = plan_runs(settings_of(*FOLDER, *typed))
    assert not failures
    assert [run.plan.members[0].fold is not None for run in runs] == expected


def test_the_users_own_held_out_images_are_used_alone_unless_folds_are_asked_for(cli):
    for seed, split in enumerate(("train", "val", "test")):
        image_folder(Path("photos", split), seed=seed, size=28)
    typed = *FOLDER, "task.near_duplicates=false"
    assert "44 training, 44 held-out" in cli(*typed, "--plan").out
    cli(*typed, "validation=folds", "output_dir=o")
    assert record("o")["held_out_images"] == 88


def test_with_one_group_for_each_class_there_are_no_folds(cli):
    image_folder(Path("photos/train"), size=28)
    image_folder(Path("photos/test"), seed=1, size=28)
    typed = *FOLDER, "task.group_pattern='(.*)/'", "--plan"
    assert "no fold may have more than half" in cli(*typed, "validation=folds", status=1).err
    assert "too few groups" in cli(*typed, status=1).err


def test_a_few_groups_are_held_out_so_that_unfamiliar_has_a_limit(cli):
    for site in range(6):
        image_folder(Path("photos", f"site{site}"), (6, 6, 6), seed=site, size=28)
    files = [file.relative_to("photos") for file in Path("photos").glob("*/*/*")]
    rows = [(file, file.parts[1], file.parts[0]) for file in files]
    pd.DataFrame(rows, columns=["file", "label", "site"]).to_csv("labels.csv", index=False)
    assert "folds" not in cli(*FOLDER, "task.labels=labels.csv", "output_dir=o").out
    assert "unfamiliar" in record("o")["scores"]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("method=laplace", "trained apart"),
        ("method.share=relu1", "each has its own"),
        ("method.stop=match", "all the members hold out"),
        ("method.models=[lenet,convnet]", "another architecture"),
    ],
)
def test_folds_are_refused_where_they_cannot_work(cli, typed, cause):
    assert cause in cli("validation=folds", "task.layers=null", typed, "--plan", status=1).err


def test_a_trained_model_may_have_seen_every_fold(cli):
    x, model = torch.randn(50, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(hatchrun.HatchrunError, match="may have seen"):
        hatchrun.hatch(model, (x, x[:, 0] > 0), settings={"validation": "folds"})
    with pytest.raises(hatchrun.HatchrunError, match="one class for each sample"):
        hatchrun.fit(model, (x, x[:, :2]), validation="folds")


@pytest.mark.parametrize("method", ["hatch_b", "deep_ens"])
def test_no_member_nor_its_seednet_has_learnt_the_labels_that_it_is_scored_on(method):
    """The labels are random, and each sample has a near-copy in its group."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(100, 60, generator=generator), torch.arange(100) % 2
    x, y = torch.cat([x, x + 0.01]), torch.cat([y, y])
    model = nn.Sequential(nn.Linear(60, 64), nn.ReLU(), nn.Linear(64, 2))
    options = {"validation": "folds", "groups": np.arange(200) % 100}
    ensemble = hatchrun.fit(
        model, (x, y), method, **options, settings={"method.keep": 1} if method == "hatch_b" else {}
    )
    assert (ensemble.predict(x).label == y).float().mean() > 0.95
    assert len(ensemble.calibration.scores) == 200
    assert 0.35 < np.mean(np.array(ensemble.calibration.scores) > 0.5) < 0.65


def test_the_probes_have_not_learnt_those_labels_either(cli):
    image_folder(Path("all"), (200, 0, 0), size=28)
    for index, file in enumerate(sorted(Path("all").glob("*/*"))):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        shutil.move(file, f"photos/{index % 2}")
    cli(*FOLDER, "output_dir=o")
    assert record("o")["scores"]["val_acc"] < 0.62


def test_a_pretrained_module_is_cross_fitted_and_flags_a_twentieth_of_new_inputs():
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch14_dinov2", False, img_size=14, num_classes=2)
    for parameter in model.norm.parameters():  # as only training leaves them
        parameter.data += 0.1 * torch.randn_like(parameter)
    y = torch.arange(2500) % 2
    x = torch.randn(2500, 3, 14, 14) + y.view(-1, 1, 1, 1) / 4
    ensemble = hatchrun.fit(model, (x[:1000], y[:1000]), epochs=1)
    assert len(ensemble.calibration.scores) == 1000
    assert 0.02 < ensemble.predict(x[1000:]).unfamiliar.float().mean() < 0.08


def test_in_simulation_the_cross_fitted_rule_and_sets_keep_their_promises():
    """Five probes on 280 samples. An ensemble's true rates are measured on 4,000 new ones."""
    generator, broken, accepted, covered = torch.Generator().manual_seed(0), [], [], []

    def draw(count):
        y = torch.arange(count) % 4
        return torch.randn(count, 30, generator=generator) + 2.7 * torch.eye(30)[y], y

    for _ in range(60):
        (x, y), (new, truth) = draw(280), draw(4000)
        fitted = fit_probes(x, y, Classes(), 4, torch.tensor(deal(y.numpy(), None)))
        out_of_fold = Outputs(fitted.cross_validated.log_softmax(1).numpy(), y.numpy())
        calibration = Calibration.fit(None, None, OutOfFold(out_of_fold, np.arange(280), FOLDS))
        members = new @ fitted.weights[:FOLDS].mT + fitted.biases[:FOLDS, None]
        probs = np.exp(calibration.apply(members.softmax(2).mean(0).log().numpy()))
        chosen = calibration.decide(probs.max(1), None, 0.05) == "accept"
        broken.append((probs.argmax(1) != truth.numpy())[chosen].sum() > 0.05 * chosen.sum())
        accepted.append(chosen.mean())
        covered.append(calibration.sets(probs, 0.9)[np.arange(4000), truth].mean())
    assert np.mean(broken) <= 0.1
    assert np.mean(accepted) > 0.5
    assert np.mean(covered) >= 0.9
