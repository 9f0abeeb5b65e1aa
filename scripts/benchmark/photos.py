"""The default on folders of photos, beside what a user could do instead."""

import json
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch

import hatchrun
from benchmark.measure import measure, show
from hatchrun.inference import inputs
from hatchrun.utils import machine

SETS = ("trashnet", "elpv", "coffee", "tiles", "flowers")  # folders of `--data-dir`
RIVALS = ("probes", "convnet", "resnets")
TITLES = {
    "probes": ["Linear probe on DINOv2-S", "All-block probe"],
    "resnets": ["One ResNet-18", "Five ResNet-18s"],
}
type Row = tuple[str, dict[str, float]]


def main(options: Namespace) -> None:
    machine.retain_freed_memory()  # as `hatchrun predict` does
    for folder in map(Path.absolute, options.photos):
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            rows = [("hatchrun", _hatchrun(folder, root / "auto", options))]
            split = next(root.glob("auto/output/*/split.csv"))
            rows += [("again, with corrected labels", _again(folder, split, options))]
            rows += _rivals(folder, split, root, options)
            counts = _read(split).split.value_counts()
            ratio = _against_one_network(folder, split, options)
        title = ", ".join(f"{count:,} {part}" for part, count in counts.items())
        show(f"{folder.name}: {title}", [_shown(*row, counts["test"]) for row in rows])
        print(f"Five members take {ratio:.2f} times as long as one network.", flush=True)


def _read(split: Path) -> pd.DataFrame:
    return pd.read_csv(split, dtype=str, keep_default_na=False)


def _test_files(folder: Path, split: Path) -> list[Path]:
    return [folder / file for file in _read(split).query("split == 'test'").file[:96]]


def _again(folder: Path, split: Path, options: Namespace) -> dict[str, float]:
    """The command once more, after the ten likeliest suspects in training were relabelled."""
    rows, root = _read(split).set_index("file"), split.parents[2]
    suspects = _read(split.with_name("suspects.csv"))
    suspects = suspects[suspects.path.map(rows.split) == "train"][:10]
    rows.loc[suspects.path, "label"] = suspects.suggested_label.to_numpy()
    rows.to_csv(sheet := root / "corrected.csv")
    return _hatchrun(folder, root, options, f"task.labels={sheet}", output="again")


def _rivals(folder: Path, split: Path, root: Path, options: Namespace) -> Iterator[Row]:
    if "convnet" in options.rivals:
        scores = _hatchrun(folder, root / "convnet", options, f"task.labels={split}")
        yield "hatchrun task.model=convnet", scores
    for name in [name for name in TITLES if name in options.rivals]:
        start = time.time()
        run = measure("benchmark.photo_rivals", name, folder, split, options.device)
        for title, row in zip(TITLES[name], json.loads(run.output.splitlines()[-1]), strict=True):
            yield title, row | {"seconds": row["at"] - start, "megabytes": run.megabytes}


def _hatchrun(
    folder: Path, root: Path, options: Namespace, *more: str, output: str = "output"
) -> dict[str, float]:
    """The whole command. In a new `root`, nothing is cached but the downloaded weights."""
    typed = [f"task.path={folder}", f"task.model={root.name}", *options.settings, *more]
    typed += [f"task.split_seed={options.split_seed}"]
    typed += [f"data_dir={root / 'data'}", f"store_dir={root / 'store'}"]
    typed += [f"output_dir={root / output}", f"device={options.device}"]
    run = measure("hatchrun", "task=folder", *typed)
    saved = next(root.glob(f"{output}/*/ensemble"))
    row = pd.read_csv(root / output / "table1.csv").iloc[0]
    ensemble = hatchrun.load(saved, device=options.device)
    test, start = _test_files(folder, saved.with_name("split.csv")), time.perf_counter()
    ensemble.predict(test)
    return {
        "acc": row.acc,
        "nll": row.calibrated_nll,
        "seconds": run.seconds,
        "megabytes": run.megabytes,
        "each": (time.perf_counter() - start) / len(test),
        "bytes": sum(file.stat().st_size for file in saved.iterdir()),
    }


@torch.no_grad()
def _against_one_network(folder: Path, split: Path, options: Namespace) -> float:
    """`predict`'s time over that of one member's bare forward passes, on the same pixels."""
    ensemble = hatchrun.load(split.with_name("ensemble"), device=options.device)
    files, seconds = _test_files(folder, split)[:32], torch.zeros(6, 2)
    x = torch.cat([*inputs.batches(files, 16, ensemble.manifest.geometry)])
    for each in seconds:  # they take turns, and the fastest round counts
        start = time.perf_counter()
        ensemble.predict(x)
        each[0] = (middle := time.perf_counter()) - start
        for batch in x.split(ensemble.batch_size):
            ensemble.members[0](batch.to(ensemble.device)).cpu()
        each[1] = time.perf_counter() - middle
    return float(torch.div(*seconds.amin(0)))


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
