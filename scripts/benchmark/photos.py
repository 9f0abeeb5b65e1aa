"""The default on a folder of photos, beside what a user could do instead."""

import json
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import hatchrun
from benchmark.measure import measure, show
from hatchrun.data import Geometry, list_images, load_folder
from hatchrun.utils import machine

RIVALS = ("probe", "convnet", "resnets")
type Row = tuple[str, dict[str, float]]


def main(options: Namespace) -> None:
    machine.retain_freed_memory()  # as `hatchrun predict` does
    for folder in options.photos:
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            parts = _split(folder.absolute(), root, options.split_seed)
            rows = list(_contenders(folder.absolute(), parts, root, options))
        counts = ", ".join(f"{len(files):,} {part}" for part, files in parts.items())
        show(f"{folder}: {counts}", [_shown(*row, len(parts["test"])) for row in rows])


def _split(folder: Path, root: Path, seed: int) -> dict[str, list[tuple[str, int]]]:
    """hatchrun's split, which does not depend on the input size."""
    splits = load_folder(list_images(folder), Geometry(8), root / "split", split_seed=seed)
    parts = {
        "train": [splits.train],
        "val": [splits.tuning, splits.conformal],
        "test": [splits.test],
    }
    return {
        name: [
            (str(folder / path), int(label))
            for each in images
            for path, label in zip(each.paths, each.labels, strict=True)
        ]
        for name, images in parts.items()
    }


def _contenders(
    folder: Path, parts: dict[str, Any], root: Path, options: Namespace
) -> Iterator[Row]:
    test = [file for file, _ in parts["test"]]
    yield "hatchrun", _hatchrun(folder, test, root / "auto", options)
    if "convnet" in options.rivals:
        yield "hatchrun task.model=convnet", _hatchrun(folder, test, root / "convnet", options)
    (root / "parts.json").write_text(json.dumps(parts))
    titles = {
        "probe": ["Linear probe on DINOv2-S"],
        "resnets": ["One ResNet-18", "Five ResNet-18s"],
    }
    for name in [name for name in titles if name in options.rivals]:
        start = time.time()
        run = measure("benchmark.photo_rivals", name, root / "parts.json", options.device)
        for title, row in zip(titles[name], json.loads(run.output.splitlines()[-1]), strict=True):
            seconds = row["at"] - start if "at" in row else run.seconds
            yield title, row | {"seconds": seconds, "megabytes": run.megabytes}


def _hatchrun(folder: Path, test: list[str], root: Path, options: Namespace) -> dict[str, float]:
    """The whole command, with nothing cached but the downloaded weights."""
    typed = [
        f"task.path={folder}",
        f"task.model={root.name}",
        f"task.split_seed={options.split_seed}",
    ]
    places = [f"{key}_dir={root / key}" for key in ("data", "store", "output")]
    run = measure("hatchrun", "task=folder", *typed, *places, f"device={options.device}")
    saved, row = (
        next(root.glob("output/*/ensemble")),
        pd.read_csv(root / "output/table1.csv").iloc[0],
    )
    ensemble, test = hatchrun.load(saved, device=options.device), test[:200]
    start = time.perf_counter()
    ensemble.predict(test)
    return {
        "acc": row.acc,
        "nll": row.calibrated_nll,
        "seconds": run.seconds,
        "megabytes": run.megabytes,
        "each": (time.perf_counter() - start) / len(test),
        "bytes": sum(file.stat().st_size for file in saved.iterdir()),
    }


def _shown(title: str, row: dict[str, float], tested: int) -> dict[str, str]:
    each = row["each"] if "each" in row else row["predicting"] / tested
    return {
        "": title,
        "accuracy": f"{row['acc']:.3f}",
        "NLL": f"{row['nll']:.3f}",
        "seconds": f"{row['seconds']:.0f}",
        "peak MB": f"{row['megabytes']:,.0f}",
        "ms to predict": f"{1000 * each:.1f}",
        "MB on disk": f"{row['bytes'] / 1e6:.0f}",
    }
