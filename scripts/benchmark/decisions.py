"""How often the rule of `--max-error` keeps its promise, on small draws from a folder of photos.

Each draw trains the default on some of the photos in `train/`, and is scored on all of `test/`.
"""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

import pandas as pd

import hatchrun
from benchmark.measure import show

DRAWS, MAX_ERROR = 40, 0.05
TRAINING_IMAGES = 280  # what a folder of 350 photos leaves beside its test set


def main(options: Namespace) -> None:
    for folder in options.photos:
        files = [file.relative_to(folder) for file in sorted(folder.glob("*/*/*"))]
        rows = pd.DataFrame([(x, *x.parts[:2]) for x in files], columns=["file", "split", "label"])
        train, test = (rows[rows.split == name] for name in ("train", "test"))
        with tempfile.TemporaryDirectory() as root:
            draws = (train.sample(TRAINING_IMAGES, random_state=seed) for seed in range(DRAWS))
            found = pd.DataFrame(
                _scored(folder, pd.concat([draw, test]), Path(root), index, options)
                for index, draw in enumerate(draws)
            )
        summary = {
            "NLL": f"{found.nll.mean():.3f}",
            "accepted": f"{(found.accepted / found.images).mean():.1%}",
            "wrong among those": f"{found.wrong.sum() / max(found.accepted.sum(), 1):.1%}",
            "draws over the rate": str((found.wrong > MAX_ERROR * found.accepted).sum()),
            "draws that accept none": str((found.accepted == 0).sum()),
        }
        show(f"{folder.name}: {DRAWS} draws at --max-error {MAX_ERROR}", [summary])


def _scored(
    folder: Path, rows: pd.DataFrame, root: Path, index: int, options: Namespace
) -> dict[str, float]:
    rows.to_csv(sheet := root / "labels.csv", index=False)
    output, places = root / str(index), {"task.labels": str(sheet), "data_dir": options.data_dir}
    hatchrun.fit("auto", folder, device=options.device, output_dir=output, settings=places)
    run = json.loads(next(output.glob("*/run.json")).read_bytes())
    (rule,) = (each for each in run["acceptance"] if each["max_error"] == MAX_ERROR)
    found = {"nll": run["scores"]["calibrated_nll"], "images": run["test_images"]}
    found |= {key: rule[key] for key in ("accepted", "wrong")}
    print(f"Draw {index + 1}: {found}", flush=True)
    return found
