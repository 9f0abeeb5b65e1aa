"""A setting has one meaning in the command line and the library, or else it is refused."""

import cProfile
import json
import pstats
from collections import Counter

import pytest
from library_support import blobs, fit, mlp
from support import image_folder, planned

import hatchrun
from hatchrun.methods import METHODS

pytestmark = pytest.mark.usefixtures("no_figures")


def epochs_of(folder):
    run = json.loads(next(folder.glob("*/run.json")).read_text())
    return run["unit_epochs"], [network["epochs"] for network in run["networks"]]


@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize("method", sorted(METHODS))
def test_a_member_trains_for_member_epochs_and_the_rest_keeps_its_proportions(method, recipe):
    def lengths(*typed):
        run = planned(f"method={method}", f"recipe={recipe}", *typed)
        trained = [x for x in run.plan.members[-1].lineage if x.training.takes_steps]
        return [x.training.epochs / run.planner.unit for x in trained], trained

    proportions, trained = lengths("train.member_epochs=7")
    assert trained[0 if method == "swag" else -1].training.epochs == pytest.approx(7)
    assert proportions == pytest.approx(lengths()[0])


@pytest.mark.parametrize(("key", "value"), [("train.epochs", 6), ("train.member_epochs", 2)])
def test_a_length_means_the_same_in_both(cli, tmp_path, key, value):
    photos = image_folder(tmp_path / "photos")
    typed = "task=folder", f"task.path={photos}", "task.model=convnet", "ensemble_size=2"
    cli(*typed, f"{key}={value}", "output_dir=typed")
    hatchrun.fit("convnet", photos, ensemble_size=2, settings={key: value}, output_dir="called")
    unit, epochs = epochs_of(tmp_path / "called")
    assert (unit, epochs) == epochs_of(tmp_path / "typed")
    assert (unit if key == "train.epochs" else epochs[-1]) == pytest.approx(value)


def test_a_budget_and_the_folders_act_when_they_are_given_as_settings(tmp_path):
    settings = {"budget": 0.5, "train.epochs": 10, "widening": "paper"}
    settings |= {"output_dir": tmp_path / "out", "store_dir": tmp_path / "store"}
    fit(mlp(), blobs(), epochs=None, test_data=blobs(seed=1), settings=settings)
    assert epochs_of(tmp_path / "out") == (10, [1])
    assert len(list(tmp_path.glob("store/*/network.safetensors"))) == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("budget", 4), ("train.epochs", 4), ("task.subset", 20), ("task.checkpoint", "a.pt")],
        *[("task.flip", True), ("task.model", "lenet"), ("task.columns.label", "kind")],
        *[("task.epochs", 4), ("task.budget", 4), ("task.lr", 0.5), ("task.batch_size", 8)],
        *[("report.tsne", True), ("report.tensorboard", True), ("shift_source", "generated")],
        ("train.member_epochs", 9),
    ],
)
def test_what_a_module_and_epochs_would_ignore_is_refused(key, value):
    with pytest.raises(hatchrun.HatchrunError, match=key.removesuffix(".label")):
        fit(mlp(), blobs(), settings={key: value})


def test_validation_is_refused_beside_validation_data():
    with pytest.raises(hatchrun.HatchrunError, match="validation_data"):
        fit(mlp(), blobs(), validation=10, validation_data=blobs(seed=1))


def test_nested_settings_and_a_tasks_own_act(tmp_path):
    settings = {"train": {"label_smoothing": 0.1}, "task": {"lr": 0.5, "batch_size": 8}}
    options = {"recipe": "paper", "test_data": blobs(seed=1), "output_dir": tmp_path}
    fit(mlp(), blobs(), epochs=2, settings=settings, **options)
    assert epochs_of(tmp_path)[1] == [2]


@pytest.mark.parametrize("typed", ["task.columns.label=kind", "task.near_duplicates=false"])
def test_what_a_built_in_set_would_ignore_is_refused(cli, typed):
    assert "task=digits does not read task." in cli(typed, status=1).err


def test_an_unknown_argument_is_a_type_error():
    with pytest.raises(TypeError, match=r"hatch\(\).*'validation'"):
        hatchrun.hatch(mlp(), blobs(), validation=0)
    with pytest.raises(TypeError, match=r"fit\(\).*'epoch'"):
        hatchrun.fit(mlp(), blobs(), epoch=1)


@pytest.mark.parametrize("models", [None, ["convnet", "digitnet"]])
def test_one_fit_lists_plans_calibrates_and_scores_once(tmp_path, models):
    photos, settings = image_folder(tmp_path / "photos"), {"method.models": models}
    with cProfile.Profile() as profile:
        hatchrun.fit(
            "convnet", photos, "hatch_b", 2, 1, settings=settings, output_dir=tmp_path / "o"
        )
    calls = Counter()
    for (file, _, name), (count, *_) in pstats.Stats(profile).stats.items():
        calls[name] += count * ("hatchrun" in file)
    once = "list_images", "calibrated", "fit_scaling", "evaluate"
    assert [calls[name] for name in once] == [1, 1, 1, 1]
    assert calls["hatched"] == len(models or ["convnet"])
