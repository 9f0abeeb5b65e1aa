import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import finish, image_folder, planned, predictions, start, stored
from training_support import trained

from hatchrun.experiment.planning import plan_runs
from hatchrun.settings import Columns, Settings, flatten, validate
from hatchrun.train.parallel import scheduler
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import Record, Store
from hatchrun.utils.errors import HatchrunError

pytestmark = pytest.mark.usefixtures("no_figures")
QUICK = ("train.epochs=2", "ensemble_size=2")

# Another value for each setting, by whether it changes the first member of `hatch_b` on digits.
RETRAINS = {
    "seed": 1, "validation": 50,
    "task.subset": 500, "task.split_seed": 1, "task.model": "convnet", "task.mean": [0.5],
    "task.std": [0.5], "task.flip": True, "task.crop": 0.25, "task.layers": ["fc1"],
    "task.epochs": 7, "task.batch_size": 50, "task.lr": 0.3,
    "method.name": "deep_ens", "method.noise": 3, "method.keep": 0.9, "method.stop": "match",
    "widening.first": 3, "widening.multiple": 16, "widening.lift": 7, "widening.linear": 2,
    "widening.widths": {"conv1": [30] * 9},
    "recipe.optimizer": "muon", "recipe.schedule": "linear", "recipe.batch_size": 20,
    "recipe.momentum": 0.5, "recipe.weight_decay": 0.1, "recipe.warmup": 0.1,
    "recipe.clip": 0.7, "recipe.hatch_lr": 0.7,
    "recipe.hatch_epochs": 0.7, "recipe.hatch_clip": 0.7,
    "recipe.scratch.lr": 0.7, "recipe.scratch.noise": 0.7, "recipe.scratch.keep": 0.7,
    "recipe.scratch.seednet_share": 0.7,
    "recipe.scratch.optimizer": "adamw", "recipe.scratch.batch_size": 20,
    "recipe.scratch.warmup": 0.2, "recipe.scratch.clip": 0.3,
    "train.epochs": 9, "train.batch_size": 40, "train.lr": 0.2, "train.precision": "bf16",
    "train.mixup": 0.2, "train.label_smoothing": 0.1, "method.models": ["convnet"],
    "recipe.scratch.hatch_clip": 0.7,
}  # fmt: skip
KEEPS = {
    "ensemble_size": 9, "budget": 3, "shift": True, "shift_source": "generated", "ood": "digits",
    "data_dir": "x", "store_dir": "y", "output_dir": "z", "device": "cpu", "workers": 7,
    "method.share": "none",
    "recipe.trained.share": True, "recipe.trained.optimizer": "adamw", "recipe.trained.clip": 0.7,
    "recipe.trained.batch_size": 9, "recipe.trained.warmup": 0.7, "recipe.scratch.share": False,
    "task.name": "other", "task.budget": 3, "task.pretrained": False,
    "method.dropout": 0.4, "method.samples": 9, "method.seednet": "paper",
    "widening.name": "other", "widening.step": 3, "recipe.name": "other",
    "recipe.trained.lr": 0.7, "recipe.trained.noise": 0.7, "recipe.trained.keep": 0.7,
    "recipe.trained.seednet_share": 0.7,
    "train.compile": True, "report.ece_bins": 5, "report.coverage": 0.5, "report.images": False,
    "report.tsne": True, "report.tensorboard": True, "train.cuda_graph": False,
    "method.spread": 0.3, "method.input_repetition": 0.5, "method.swa_rate": 0.5,
    "method.variance_scale": 2, "method.prior_precision": 3, "recipe.trained.hatch_clip": 0.7,
    "recipe.muon_lr": 0.3, "recipe.normalised.min_images": 1, "recipe.normalised.lr": 0.3,
    "recipe.normalised.momentum": 0.3, "recipe.scratch.chain_keep": 0.5,
    "recipe.trained.chain_keep": 0.5, "recipe.scratch.chain_from": 10**6,
    "recipe.trained.chain_from": 1,
}  # fmt: skip
NAME_FILES = {"task.dataset", "task.path", "task.checkpoint", "task.image_size"}
NAME_FILES |= {"task.labels", "task.group_pattern", "task.resize"}  # tested on folders
NAME_FILES |= {"task.near_duplicates", *(f"task.columns.{x}" for x in Columns.model_fields)}
NAME_FILES |= {"task.target", "task.label_separator"}
NAME_FILES |= {"train.member_epochs"}  # it excludes other settings, so test_settings.py has it


def first_key(changes, base=()):
    values = planned(*base).settings.model_dump() if not isinstance(base, dict) else base
    for key, value in changes.items():
        *groups, name = key.split(".")
        target = values
        for group in groups:
            target = target[group]
        target[name] = value
    runs, failures = plan_runs([validate(Settings, values)])
    assert not failures
    return runs[0].plan.members[0].key


def test_the_lists_cover_the_whole_schema():
    assert {*RETRAINS, *KEEPS, *NAME_FILES} == dict(flatten(Settings().model_dump())).keys()


@pytest.mark.parametrize("key", [*RETRAINS, *KEEPS])
def test_one_setting_retrains_only_if_it_affects_the_network(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changed = first_key({key: (RETRAINS | KEEPS)[key]})
    assert (changed != planned().plan.members[0].key) == (key in RETRAINS)


@given(
    st.sets(st.sampled_from(sorted(RETRAINS.keys() - {"method.stop"})), max_size=5),
    st.sets(st.sampled_from(sorted(KEEPS)), min_size=1),
)
def test_settings_that_keep_a_network_do_so_in_any_combination(retraining, keeping):
    base = {key: RETRAINS[key] for key in retraining}
    keeping -= {"method.seednet", "budget", "task.budget", "ood", "shift"} if base else set()
    assert first_key(base) == first_key(base | {key: KEEPS[key] for key in keeping})


def folder_key(path, **changes):
    values = planned().settings.model_dump() | {"data_dir": str(path.parent / "cache")}
    task = {"task.dataset": None, "task.path": str(path)}
    return first_key(task | {f"task.{key}": value for key, value in changes.items()}, values)


def test_a_folders_contents_count_and_its_place_and_test_images_do_not(tmp_path):
    photos = tmp_path / "photos"
    for seed, part in enumerate(("train", "val", "test")):
        image_folder(photos / part, seed=seed)
    key = folder_key(photos)
    assert folder_key(shutil.copytree(photos, tmp_path / "moved")) == key
    assert folder_key(photos, image_size=8) != key
    (photos / "test/red/000.png").unlink()
    assert folder_key(photos) == key
    shutil.copy(photos / "test/red/001.png", photos / "train/red/000.png")
    assert folder_key(photos) != key


NET = """
from torch import nn
import parts
def build(num_classes):
    return nn.Sequential(nn.Conv2d(1, 4, 3), parts.Act(), nn.Flatten(), nn.Linear(144, num_classes))
"""
PARTS = "from torch import nn\nclass Act(nn.Module):\n    def forward(self, x): return x.relu()\n"


def test_a_models_code_counts_and_its_comments_do_not(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "parts.py").write_text(PARTS)
    typed = ("task.model=net:build", "task.layers=null", "train.epochs=1", "ensemble_size=1")
    finish(start(*typed, cwd=tmp_path))
    (tmp_path / "net.py").write_text(f"# A note.\n{NET}")
    assert "0 to train" in finish(start(*typed, "--plan", cwd=tmp_path))[0]
    (tmp_path / "parts.py").write_text(PARTS.replace("relu", "sigmoid"))
    assert "2 to train" in finish(start(*typed, "--plan", cwd=tmp_path))[0]


def test_a_checkpoints_contents_count_and_its_name_does_not(tmp_path):
    run = planned("method=vanilla", "train.epochs=3")
    weights = trained(run).weights(run.plan.members[0])
    torch.save(weights, tmp_path / "a.pt")
    torch.save({"model": weights}, tmp_path / "b.pt")
    key = first_key({"task.checkpoint": str(tmp_path / "a.pt")})
    assert first_key({"task.checkpoint": str(tmp_path / "b.pt")}) == key
    weights["head.bias"][0] += 0.001
    torch.save(weights, tmp_path / "a.pt")
    assert first_key({"task.checkpoint": str(tmp_path / "a.pt")}) != key


@pytest.mark.parametrize("name", ["network.safetensors", "outputs-*"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-5] + bytes([content[-5] ^ 1]) + content[-4:],
        lambda content: content.replace(b"F32", b"I32", 1),
    ],
)
def test_a_damaged_file_is_named_and_made_again(cli, name, damage):
    cli(*QUICK, "output_dir=a")
    file = max(Path("outputs/store").glob(f"*/{name}"))
    file.write_bytes(damage(file.read_bytes()))
    assert f"{file} is damaged" in cli(*QUICK, "output_dir=b").err
    np.testing.assert_array_equal(predictions("a")["probs"], predictions("b")["probs"])


def test_a_file_from_a_later_release_is_refused_and_kept(tmp_path):
    network, store = planned().plan.members[0], Store(tmp_path)
    (tmp_path / network.key).mkdir()
    later = {"format": "99", "record": "{}", "sha256": ""}
    safetensors.torch.save_file({}, tmp_path / network.key / "network.safetensors", later)
    with pytest.raises(HatchrunError, match="later hatchrun"):
        store.record(network)
    assert stored(tmp_path)


def test_two_commands_train_each_network_once_between_them(tmp_path):
    for process in [start("train.epochs=40", f"output_dir={x}", cwd=tmp_path) for x in "ab"]:
        finish(process)
    logs = "".join(file.read_text() for file in tmp_path.glob("*/*/run.log"))
    assert logs.count(" trained in ") == len(stored(tmp_path / "outputs/store")) == 6
    a, b = (predictions(tmp_path / x)["probs"] for x in "ab")
    np.testing.assert_array_equal(a, b)


def test_a_probe_depends_on_the_groups_that_it_is_cross_validated_by(tmp_path, small_backbone):
    for seed, split in enumerate(["train", "val", "test"]):
        image_folder(tmp_path / "photos" / split, seed=seed, size=28)
    typed = "task=folder", f"task.path={tmp_path}/photos", f"data_dir={tmp_path}/data"
    alone, paired = (
        planned(*typed, "task.image_size=28", f"task.group_pattern='{pattern}'").planner.origin
        for pattern in ("(.*)", "(.*)[0-9][.]png")
    )
    assert alone.problem == paired.problem
    assert alone.key != paired.key


def put(store, network, value):
    record = Record(seconds=value, parameters=1, multiply_adds=1)
    store.put(network, {"w": torch.full([10**5], value)}, record, "label")


def test_commands_that_store_the_same_thing_at_once_all_get_the_first(tmp_path):
    """So it is with `hatch`, whose SeedNet is stored as it is, without a claim to train it."""
    network, together = planned().plan.members[0], threading.Barrier(4)

    def command(folder, value):
        store = Store(folder)
        together.wait(60)
        put(store, network, value)
        outputs = store.cache(network, "test", {"outputs": torch.tensor(value)})["outputs"]
        return store.record(network).seconds, store.weights(network)["w"][0].item(), outputs.item()

    for attempt in range(10):
        folder = tmp_path / str(attempt)
        with ThreadPoolExecutor(4) as threads:
            ((seconds, weight, outputs),) = set(threads.map(command, [folder] * 4, range(4)))
        assert seconds == weight
        assert Store(folder).cached(network, "test")["outputs"] == outputs


def test_a_network_that_another_command_has_just_replaced_is_not_forgotten(tmp_path):
    network, ours, theirs = planned().plan.members[0], Store(tmp_path), Store(tmp_path)
    put(ours, network, 1)
    ours.cache(network, "test", {"outputs": torch.ones(1)})
    assert theirs.record(network)
    theirs.forget(network)
    put(theirs, network, 2)
    ours.forget(network)
    assert ours.record(network).seconds == 2
    assert ours.cached(network, "test") is None


def test_a_job_takes_another_network_while_its_own_is_held(tmp_path):
    run, ours, theirs = planned("method=deep_ens", *QUICK), Store(tmp_path), Store(tmp_path)
    wanted, spare = jobs_of(run.plan, run.task.problem, ours)
    assert theirs.claim(wanted.network.key)

    def give_up_the_claim(unfinished, failures):
        if unfinished:
            assert theirs.record(spare.network)
            assert not theirs.record(wanted.network)
            theirs.release(wanted.network.key)

    cpu = [torch.device("cpu")]
    assert scheduler.train([wanted], ours, cpu, optional=[spare], on_change=give_up_the_claim) == {}
    assert len(stored(tmp_path)) == 2


def test_listing_and_freeing_the_store(cli):
    cli(*QUICK)
    Path("outputs/store/notes").mkdir()
    listing = cli("store").out
    assert "digits hatch_b member 2, seed 0, 1.2 epochs" in listing
    assert "3 networks" in listing
    assert "Say what to remove" in cli("store", "remove", status=1).err
    assert "has no network" in cli("store", "remove", "../..", status=1).err

    old, busy, other = (file.parent for file in stored())
    for file in old.iterdir():
        os.utime(file, (0, 0))
    assert "Removed 1 networks" in cli("store", "remove", "--unused-for", "30").out
    trainer = Store(Path("outputs/store"))
    assert trainer.claim(busy.name)
    assert "Left 1" in cli("store", "remove", "--all", "store_dir=outputs/store").out
    assert [path.exists() for path in (old, busy, other)] == [False, True, False]
    assert Path("outputs/store/notes").exists()
