"""Everything else that a user waits for, at the usual size and at ten times it."""

import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import hatchrun
from benchmark.measure import measure, show
from hatchrun.data import load_dataset
from hatchrun.inference.parts import Part
from hatchrun.methods.mc_dropout import MCDropout
from hatchrun.models.zoo.builtin import cifar_resnet18
from hatchrun.utils import machine
from hatchrun.widening import Channels

type Rows = Iterator[tuple[str, str]]


def main(options: Namespace) -> None:
    machine.retain_freed_memory()  # as the command does
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        parts = [
            _start_up(),
            _repeats(root, options),
            _hatching(),
            _using(root, options),
            _tables(options),
            _tiny(root),
        ]
        show("Waits", [{"": what, "measured": value} for part in parts for what, value in part])


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _start_up() -> Rows:
    for word in ("--help", "--version", "train.epocs=3"):
        yield word, f"{measure('hatchrun', word, check=False).seconds:.2f} s"


def _repeats(root: Path, options: Namespace) -> Rows:
    places = [f"data_dir={options.data_dir}", f"device={options.device}"]
    commands = {
        "digits": [],
        "sizes": ["-m", "ensemble_size=1,2,3,4,5"],
        "fifty": ["ensemble_size=50"],
        "resnet": ["task=cifar_resnet", "task.subset=256", "train.epochs=1"],
        "sweep": ["-m", "method=vanilla,deep_ens,hatch_a,hatch_b", "seed=range(10)",
                  "ensemble_size=1,2,3,4,5,6,7", "train.epochs=1"],
    }  # fmt: skip
    for name, typed in commands.items():
        folders = [f"store_dir={root / name}-store", f"output_dir={root / name}"]
        first, again = (measure("hatchrun", *typed, *places, *folders).seconds for _ in range(2))
        yield " ".join(["hatchrun", *typed])[:70], f"{first:.1f} s, and {again:.1f} s repeated"
    for name in ("digits", "sweep"):
        count = len(list((root / name).glob("*/run.json")))
        yield (
            f"report on {count} runs",
            f"{measure('hatchrun', 'report', root / name).seconds:.1f} s",
        )


def _hatching() -> Rows:
    seednet, layers = cifar_resnet18(10, 3, 32), ("conv1", "layer1.0.conv1", "layer1.1.conv1")

    def hatch(count: int) -> None:
        channels = Channels(seednet, torch.randn(1, 3, 32, 32))
        for index in range(count):
            channels.widen(seednet, dict.fromkeys(layers, 66 + 2 * index), noise=4, seed=index)

    for count in (5, 50):
        yield f"hatching {count} ResNet-18s", f"{_seconds(lambda n=count: hatch(n)):.1f} s"


def _using(root: Path, options: Namespace) -> Rows:
    """MC-Dropout and `predict`, on the ResNet-18s that `_repeats` has trained."""
    folder = next((root / "resnet").glob("*/ensemble"))
    ensemble = hatchrun.load(folder, device=options.device)
    test = load_dataset("cifar10", Path(options.data_dir)).test
    x = torch.rand(512, 3, 32, 32, device=options.device).to(memory_format=torch.channels_last)

    @torch.no_grad()
    def bare(members: list[torch.nn.Module]) -> float:
        batches = x.split(ensemble.batch_size)
        passes = lambda: [member(batch).cpu() for batch in batches for member in members]  # noqa: E731
        return min(_seconds(passes) for _ in range(2)) / len(x)

    first = ensemble.members[0].cpu()
    manifest = ensemble.manifest.model_copy(update={"sampled_head": "head", "feature_layers": []})
    for samples in (256, 2560):
        part = Part([first], manifest, MCDropout(), {"masks": torch.rand(samples, 512).round()})
        dropout = hatchrun.Ensemble([part], ensemble.target).to(options.device)
        sampled = min(_seconds(lambda d=dropout: d.predict(x)) for _ in range(2)) / len(x)
        yield f"MC-Dropout, {samples} samples", f"{sampled / bare([first]):.2f}× one forward pass"
        first.cpu()

    timed = {}
    for count in (10, round(10_000 * options.scale)):
        files = [root / f"images{count}" / f"{index}.png" for index in range(count)]
        files[0].parent.mkdir()
        for index, file in enumerate(files):
            Image.fromarray(test[index % len(test)]).save(file)
        timed[count] = measure(
            "hatchrun", "predict", folder, files[0].parent, "--device", options.device
        )
        yield (
            f"predict, {count:,} images",
            f"{timed[count].seconds:.1f} s, {timed[count].megabytes:.0f} MB",
        )


def _tables(options: Namespace) -> Rows:
    """The library, on a table with 20 columns."""
    torch.manual_seed(0)
    x = torch.randn(1_000_000, 20)
    y = (x[:, :3] + 0.2 * torch.randn(len(x), 3)).argmax(1)
    model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    for count in (2_000, 100_000):
        start = time.perf_counter()
        ensemble = hatchrun.fit(
            model, (x[:count], y[:count]), device=options.device, progress=False
        )
        yield f"fit, {count:,} rows", f"{time.perf_counter() - start:.1f} s"
    for rows in (x[:10_000], x):
        plain = _seconds(partial(ensemble.predict, rows))
        decided = _seconds(partial(ensemble.predict, rows, coverage=0.9, max_error=0.05))
        yield (
            f"predict, {len(rows):,} rows",
            f"{plain:.2f} s, and {decided:.2f} s with sets and decisions",
        )


def _tiny(root: Path) -> Rows:
    """TinyImageNet's layout and size, with links to a few noise images in place of its pictures."""
    home = root / "tiny-imagenet-200"
    ids = [f"n{index:08}" for index in range(200)]
    labelled = {f"val_{index}.JPEG": ids[index % 200] for index in range(10_000)}
    files = [home / "train" / id_ / "images" / f"{id_}_{n}.JPEG" for id_ in ids for n in range(500)]
    files += [home / "val" / "images" / name for name in labelled]
    noise = np.random.default_rng(0).integers(256, size=(400, 64, 64, 3), dtype=np.uint8)
    for index, pixels in enumerate(noise):
        Image.fromarray(pixels).save(root / f"{index}.JPEG")
    for index, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        os.link(root / f"{index % len(noise)}.JPEG", file)
    (home / "wnids.txt").write_text("\n".join(ids))
    (home / "val" / "val_annotations.txt").write_text(
        "".join(f"{k}\t{v}\n" for k, v in labelled.items())
    )
    first, again = (_seconds(lambda: load_dataset("tiny_imagenet", root)) for _ in range(2))
    yield "opening 110,000 images as TinyImageNet", f"{first:.1f} s, and {again:.1f} s after that"
