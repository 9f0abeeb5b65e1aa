"""The default on a folder of photos, beside what a user could do instead."""

import json
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import hatchrun
from benchmark.measure import measure, show
from hatchrun.utils import machine

RIVALS = ("probe", "convnet", "resnets")
type Row = tuple[str, dict[str, float]]


def main(options: Namespace) -> None:
    machine.retain_freed_memory()  # as `hatchrun predict` does
    for folder in options.photos:
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            rows = [("hatchrun", _hatchrun(folder.absolute(), root / "auto", options))]
            split = next(root.glob("auto/output/*/split.csv"))
            parts = _parts(folder.absolute(), split)
            rows += _rivals(folder.absolute(), split, root, options)
        counts = ", ".join(f"{len(files):,} {part}" for part, files in parts.items())
        show(f"{folder}: {counts}", [_shown(*row, len(parts["test"])) for row in rows])


def _parts(folder: Path, split: Path) -> dict[str, list[tuple[str, int]]]:
    """The files and labels of a run's `split.csv`."""
    rows = pd.read_csv(split, dtype=str, keep_default_na=False)
    rows["label"] = pd.factorize(rows.label, sort=True)[0]
    return {
        name: [(str(folder / x.file), x.label) for x in rows[rows.split == name].itertuples()]
        for name in ("train", "val", "test")
    }


def _rivals(folder: Path, split: Path, root: Path, options: Namespace) -> Iterator[Row]:
    if "convnet" in options.rivals:
        scores = _hatchrun(folder, root / "convnet", options, f"task.labels={split}")
        yield "hatchrun task.model=convnet", scores
    (root / "parts.json").write_text(json.dumps(_parts(folder, split)))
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


def _hatchrun(folder: Path, root: Path, options: Namespace, *more: str) -> dict[str, float]:
    """The whole command, with nothing cached but the downloaded weights."""
    typed = [
        f"task.path={folder}",
        f"task.model={root.name}",
        f"task.split_seed={options.split_seed}",
        *more,
    ]
    places = [f"{key}_dir={root / key}" for key in ("data", "store", "output")]
    run = measure("hatchrun", "task=folder", *typed, *places, f"device={options.device}")
    saved, row = (
        next(root.glob("output/*/ensemble")),
        pd.read_csv(root / "output/table1.csv").iloc[0],
    )
    ensemble = hatchrun.load(saved, device=options.device)
    test = [file for file, _ in _parts(folder, saved.with_name("split.csv"))["test"][:200]]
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
