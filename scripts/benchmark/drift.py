"""How often `evaluate` reports drift, on batches of a folder's test photos, changed or not.

The default is trained on the folder, and again on a few of its photos, which it cross-fits.
"""

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import hatchrun
from benchmark.measure import show
from hatchrun.after_training.drift import find_drift
from hatchrun.after_training.examine import Examined, NewInputs, examine
from hatchrun.inference.seen import SEEN

BATCHES, BATCH_SIZE = 200, 100
FEW_PHOTOS, CHANGED_PHOTOS = 350, 250
BLURS = 0.5, 2.0  # radii, in pixels


def main(options: Namespace) -> None:
    rng = np.random.default_rng(0)
    for folder in options.photos:
        with tempfile.TemporaryDirectory() as root:
            for file in rng.choice(sorted(folder.glob("train/*/*")), FEW_PHOTOS, replace=False):
                Path(root, file.parent.name).mkdir(exist_ok=True)
                shutil.copy(file, Path(root, file.parent.name))
            for title, photos in [(folder.name, folder), (f"{FEW_PHOTOS} of its photos", root)]:
                places = {"data_dir": options.data_dir}
                ensemble = hatchrun.fit("auto", photos, device=options.device, settings=places)
                show(title, _rows(ensemble, sorted(folder.glob("test/*/*")), rng))


def _rows(
    ensemble: hatchrun.Ensemble, files: list[Path], rng: np.random.Generator
) -> list[dict[str, str]]:
    assert ensemble.seen
    plain = examine(ensemble, NewInputs.of(files))
    plain = plain.take(ensemble.seen.uses(plain.traits) != SEEN)
    labels = np.array([ensemble.names.index(Path(path).parent.name) for path in plain.paths])
    evenly = np.ones(len(labels))
    rows = [_row("Unchanged", plain, labels, evenly, rng)]
    rows += [_row("Two classes make up most", plain, labels, np.where(labels < 2, 10, 1), rng)]
    chosen = rng.permutation(len(labels))[:CHANGED_PHOTOS]
    for radius in BLURS:
        images = [
            Image.open(plain.paths[i]).filter(ImageFilter.GaussianBlur(radius)) for i in chosen
        ]
        blurred = examine(ensemble, NewInputs.of(images))
        rows += [_row(f"Blurred by {radius:g}", blurred, labels[chosen], evenly[chosen], rng)]
    return rows


def _row(
    title: str, photos: Examined, labels: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> dict[str, str]:
    """Each batch goes through the steps of `evaluate`, without its labels."""
    seen, found = photos.ensemble.seen, []
    assert seen
    for _ in range(BATCHES):
        rows = rng.choice(len(labels), BATCH_SIZE, replace=False, p=weights / weights.sum())
        batch = photos.take(rows)
        outputs = batch.outputs._replace(clusters=batch.clusters(batch.copies()))
        drift = find_drift(seen.held_out, batch.sample(outputs))
        assert drift
        prediction = photos.ensemble.target.predicted(outputs)
        scores = (
            (prediction.label.numpy() == labels[rows]).mean(),
            prediction.unfamiliar.numpy().mean(),
        )
        found.append([*scores, drift.has_drifted, drift.has_other_shares])
    names = "accuracy", "unfamiliar", "drift", "other shares"
    return {"": title} | {k: f"{x:.1%}" for k, x in zip(names, np.mean(found, 0), strict=True)}
