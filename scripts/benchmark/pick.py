"""Labels that `pick` chose against random ones, on a folder's `train/`, scored on its `test/`."""

import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd

import hatchrun
from benchmark.measure import show

ROUND, ROUNDS = 100, 3  # the first round is random, since there is no ensemble yet
RANDOM = 300, 600


def main(options: Namespace) -> None:
    for folder in map(Path.absolute, options.photos):
        with tempfile.TemporaryDirectory() as root:
            sheet = Path(root, "labels.csv")
            found = [
                row for seed in range(options.rounds) for row in _draw(folder, sheet, seed, options)
            ]
        means = pd.DataFrame(found).groupby("labels", sort=False).mean().round(3).reset_index()
        show(f"{folder.name}: means of {options.rounds} draws", means.to_dict("records"))


def _draw(folder: Path, sheet: Path, seed: int, options: Namespace) -> list[dict[str, object]]:
    pool = np.random.default_rng(seed).permutation(sorted(folder.glob("train/*/*"))).tolist()
    # A few test rows keep training from setting a fifth of the labels aside.
    tested = sorted(folder.glob("val/*/*"))[::20]

    def trained(files: list[Path]) -> hatchrun.Ensemble:
        rows = [(x, x.parent.name, "train" if x in files else "test") for x in files + tested]
        pd.DataFrame(rows, columns=["file", "label", "split"]).to_csv(sheet, index=False)
        places = {"task.labels": str(sheet), "data_dir": options.data_dir}
        return hatchrun.fit("auto", folder, device=options.device, settings=places)

    def scored(title: str, ensemble: hatchrun.Ensemble) -> dict[str, object]:
        found = ensemble.evaluate(folder / "test")
        row = {"labels": title, "accuracy": found["acc"], "NLL": found["nll"]}
        print(f"Draw {seed + 1}: {row}", flush=True)
        return row

    labelled = pool[:ROUND]
    for _ in range(ROUNDS - 1):
        labelled += [Path(each.file) for each in trained(labelled).pick(pool, ROUND)]
    rows = [scored(f"{len(labelled)} picked", trained(labelled))]
    return rows + [scored(f"{count} random", trained(pool[:count])) for count in RANDOM]
