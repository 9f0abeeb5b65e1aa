import re
import subprocess
import sys

import pytest
import yaml
from support import ROOT, settings_of

import hatchrun
from hatchrun.methods import METHODS
from hatchrun.settings import Settings, flatten, presets


def resolved(cli, *arguments):
    return yaml.safe_load(cli("--cfg", *arguments).out)


@pytest.mark.parametrize("group", ["task", "method", "widening", "recipe"])
def test_every_built_in_file_composes(group):
    sweep = settings_of(f"{group}={','.join(presets(group))}")
    assert [getattr(settings, group).name for settings in sweep] == presets(group)


def test_every_method_has_its_file():
    assert presets("method") == sorted(["auto", *METHODS])


def test_a_task_chooses_its_recipe_and_that_its_widening_unless_told_otherwise():
    (folder,), (told,) = settings_of("task=folder"), settings_of("task=folder", "recipe=paper")
    assert (folder.recipe.name, folder.widening.name) == ("fast", "wide")
    assert (told.recipe.name, told.widening.name) == ("paper", "paper")


@pytest.mark.parametrize(
    ("experiment", "tasks", "methods", "sizes"),
    [
        ("table1", 5, 5, {5}),
        ("table2", 2, 4, {5, 10}),
        ("table3", 1, 4, {5}),
        ("table4", 1, 3, {10}),
        ("shift", 2, 5, {5}),
        ("frontier", 1, 5, {5}),
        ("rivals", 1, 11, {2, 5}),
    ],
)
def test_experiments_are_the_papers_grids(experiment, tasks, methods, sizes):
    sweep = settings_of(f"experiment={experiment}")
    assert len({settings.task.name for settings in sweep}) == tasks
    assert len({settings.method.name for settings in sweep}) == methods
    assert {settings.ensemble_size for settings in sweep} == sizes
    assert {settings.method.stop == "match" for settings in sweep} == {experiment == "table2"}


def test_what_is_typed_narrows_an_experiment():
    sweep = settings_of("experiment=table3", "task=digits", "seed=range(2)")
    assert {(s.task.name, s.seed) for s in sweep} == {("digits", 0), ("digits", 1)}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("train.epocs=3", "train.epocs.*train.epochs"),
        ("+train.epocs=3", "train.epocs.*train.epochs"),
        ("epochs=3", "train.epochs"),
        ("train.lr=abc", "train.lr=abc.*number"),
        ("train.lr=nan", "train.lr"),
        ("train.epochs=0", "train.epochs=0.*greater than 0"),
        ("train.epochs=true", "train.epochs.*number"),
        ("train=3", "train=3.*group"),
        ("seed.x=1", "seed"),
        ("ensemble_size=2.5", "ensemble_size.*integer"),
        ("ensemble_size=1000000", "ensemble_size.*100"),
        ("task=null", "no task named null.*digits"),
        ("task=", "no task named"),
        ("method=hatchb", "hatch_b"),
        ("method.name=bagging", "no method bagging"),
        ("method.stop=never", "'budget' or 'match'"),
        ("method.stop=match validation=0", "held-out"),
        ("method.stop=match recipe=fast", "recipe=paper"),
        ("method=mc_dropout method.samples=2", "at least ensemble_size"),
        ("validation=99999", "validation"),
        ("seed=0,1", "-m"),
        ("task=digits,folder", "-m"),
        ("-m seed=range(1000000000)", "runs"),
        ("-m store_dir='a','b'", "one store_dir"),
        ("seed=(", "quote"),
        ("seed=${nothing}", "nothing"),
        ("reprot", "report"),
        ("--epochs 3", "KEY=VALUE"),
        ("task=folder", "task.path"),
        ("task=folder task.path=nowhere", "nowhere"),
        ("task.path=photos", "task=folder"),
        ("task=folder task.image_size=99999", "1024"),
        ("task.model=lenet", "lenet"),
        ("task.model=nowhere:build", "nowhere"),
        ("task.layers=[head]", "Cannot widen head.*conv1"),
        ("widening.widths={conv1:[4]} ensemble_size=1", "at least its present 8"),
        ("widening.widths={conv1:[9]}", "too few"),
        ("widening=missing.yaml", "missing.yaml"),
        ("device=cuda:99", "GPUs"),
        ("device=tpu", "device=tpu"),
        ("ood=mnsit", "mnist"),
        ("store_dir=/dev/null/store", "store_dir"),
        ("output_dir=/dev/null/out", "output_dir"),
        ("hydra/launcher=nothing", "nothing"),
    ],
)
def test_a_fault_gets_one_line_before_any_training(cli, tmp_path, typed, expected):
    (line,) = cli(*typed.split(), status=1).err.splitlines()
    assert re.search(expected, line)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["é (1),a=b", "a b/c", "${HOME}", "007", "[x]", "C:\\photos"])
@pytest.mark.parametrize("key", ["task.path", "output_dir"])
def test_paths_work_as_typed(cli, key, path):
    assert dict(flatten(resolved(cli, "task=folder", f"{key}={path}")))[key] == path


MINE = "# Größe\nwidths:\n  conv1: [9, 12]\n"


@pytest.mark.parametrize(
    "content",
    [
        MINE.encode(),
        MINE.encode("utf-8-sig"),
        MINE.encode("utf-16"),
        MINE.replace("\n", "\r\n").encode(),
        f"---\n{MINE}\n\n".encode(),
        MINE.rstrip().encode(),
    ],
)
def test_a_users_file_works_however_it_was_saved(cli, tmp_path, content):
    (tmp_path / "my widths.YML").write_bytes(content)
    widening = resolved(cli, "widening=my widths.YML")["widening"]
    assert (widening["name"], widening["widths"]) == ("my widths", {"conv1": [9, 12]})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (MINE.encode("cp1252"), "mine.yaml is not UTF-8"),
        (b"widths:\n\tconv1: [9]\n", "mine.yaml, line 2.*tabs"),
        (b"", "mine.yaml must hold settings"),
        (b"step: 1\nstep: 2\n", "duplicate key step"),
        (b"stpe: 1\n", "widening.stpe.*widening.step"),
    ],
)
def test_a_users_faulty_file_is_explained(cli, tmp_path, content, expected):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert re.search(expected, cli("widening=mine.yaml", status=1).err)


def test_a_users_file_named_like_a_built_in_one_wins(cli, tmp_path):
    (tmp_path / "conf/widening").mkdir(parents=True)
    (tmp_path / "conf/widening/paper.yaml").write_text("step: 7\n")
    assert "widening.step=7" in cli("-cd", "conf", "--plan").out


@pytest.mark.parametrize(
    "sweep", ["grids:\n  - seed: [3, 4]\n", "hydra:\n  sweeper:\n    params:\n      seed: 3,4\n"]
)
@pytest.mark.parametrize("header", ["", "# @package _global_\n"])
def test_a_users_experiment(cli, tmp_path, header, sweep):
    text = f"{header}defaults:\n  - override /recipe: fast\ntrain:\n  lr: 1e-2\n{sweep}"
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8-sig")
    runs = yaml.safe_load_all(cli("--cfg", "-m", "experiment=mine.yaml").out)
    found = [(run["seed"], run["train"]["lr"], run["recipe"]["name"]) for run in runs]
    assert found == [(3, 0.01, "fast"), (4, 0.01, "fast")]


def test_a_users_task_can_extend_a_built_in_one(cli, tmp_path):
    (tmp_path / "quick.yaml").write_text("defaults: [digits, _self_]\nepochs: 2\n")
    assert "(shortened)" in cli("task=quick.yaml", "--plan").out


def test_help_and_version_are_hatchruns(cli):
    assert cli("--version").out == f"hatchrun {hatchrun.__version__}\n"
    text = cli("--help").out
    groups = ("task", "method", "widening", "recipe", "experiment")
    assert all(name in text for group in groups for name in presets(group))


@pytest.mark.parametrize("typed", ["--help", "--version", "train.epocs=3"])
def test_quick_answers_do_not_import_pytorch(typed):
    code = f"import sys, hatchrun.cli as c; c.run([{typed!r}]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    keys = [key.replace(".trained.", ".scratch.") for key, _ in flatten(Settings().model_dump())]
    assert [key for key in keys if f"`{key}`" not in manual] == []
