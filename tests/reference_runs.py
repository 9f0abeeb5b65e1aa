"""Short seeded runs of every method, which show when a change alters what training produces.

`python tests/reference_runs.py` records them again. They are in float32 and a few steps long, so
that CPUs which round differently agree on them to within `TOLERANCE`.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from support import small_transformer
from torch import nn

import hatchrun
from hatchrun import cli
from hatchrun.methods import METHODS
from hatchrun.methods.spec import TRAINING_VERSION

FILE = Path(__file__).parent / "fixtures/reference-runs.json"
TOLERANCE = 2e-5
PROBE_TOLERANCE = 1e-3  # a linear probe stops at a tolerance, and so magnifies rounding
CASES = [f"{entry} {m} {r}" for entry in ("cli", "fit") for m in METHODS for r in ("paper", "fast")]
CASES += [
    f"{entry} hatch_b {r}" for entry in ("hatch", "shared", "regression") for r in ("paper", "fast")
]
CASES += [f"photos {method} fast" for method in ("hatch_b", "deep_ens")]


def from_command_line(method, recipe, folder):
    typed = [f"method={method}", f"recipe={recipe}", "ensemble_size=2", "method.samples=8"]
    typed += ["task.subset=100", "task.flip=true", "task.crop=0.125", "train.batch_size=32"]
    typed += [f"train.epochs={2 if recipe == 'paper' else 4}", "train.precision=fp32", "device=cpu"]
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.run([*typed, f"store_dir={folder}/store", f"output_dir={folder}/out"]) == 0
    return np.load(next(folder.glob("out/*/predictions.npz")))["probs"][:2]


def from_library(entry, method, recipe, folder):
    digits = load_digits()
    x, y = torch.tensor(digits.images[:100, None] / 16).float(), torch.tensor(digits.target[:100])
    y = y.float() if entry == "regression" else y
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(144, 8), nn.Tanh(), nn.Linear(8, 12), nn.Tanh()),
        nn.Linear(12, 1 if entry == "regression" else 10),
    )
    model = hatchrun.ensemble(model, 1, seed=0)[0]
    options = {"method": method, "recipe": recipe, "ensemble_size": 2, "epochs": 1}
    options |= {"batch_size": 32, "precision": "fp32", "device": "cpu"}
    options |= {"share": "3"} if entry == "shared" else {}
    train = hatchrun.hatch if entry in ("hatch", "shared") else hatchrun.fit
    options |= {"validation": 10} if train is hatchrun.fit else {}
    with torch.no_grad():
        return train(model, (x, y), **options)(x[:2])[0].numpy()


def from_photos(method, folder):
    """The photo default: a pretrained model, its linear probe, and members above a shared trunk."""
    digits = load_digits()
    for index in range(260):
        split = "train" if index < 200 else "val" if index < 240 else "test"
        file = folder / f"photos/{split}/{digits.target[index] % 3}/{index}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[index] * 15).astype(np.uint8)).save(file)
    options = {"precision": "fp32", "device": "cpu", "lr": 0.003}
    options["settings"] = {"task.image_size": 42, "task.near_duplicates": False}
    with mock.patch("timm.create_model", small_transformer()):
        ensemble = hatchrun.fit("dinov2", folder / "photos", method, 2, 1, **options)
    return ensemble.predict(folder / "photos/test/0").probs[:3].numpy()


def run(case, folder):
    entry, method, recipe = case.split()
    if entry == "cli":
        outputs = from_command_line(method, recipe, folder)
    elif entry == "photos":
        outputs = from_photos(method, folder)
    else:
        outputs = from_library(entry, method, recipe, folder)
    # The library keys hash float weights, which may differ between CPUs, so its runs use no store.
    # After a change to a default, which is in their keys anyway, delete their lines by hand.
    keys = sorted(file.parent.name for file in folder.glob("store/*/network.safetensors"))
    outputs = outputs.astype(float).flatten().round(6).tolist()
    return {"version": TRAINING_VERSION, "keys": keys, "outputs": outputs}


def is_stale(case, recorded, found):
    """Whether a store from before the change would answer with other networks than it trains."""
    same_keys = all(recorded[field] == found[field] for field in ("version", "keys"))
    tolerance = PROBE_TOLERANCE if case.startswith("photos") else TOLERANCE
    return same_keys and not np.allclose(recorded["outputs"], found["outputs"], 0, tolerance)


def main():
    torch.set_num_threads(1)
    recorded, lines = json.loads(FILE.read_text()) if FILE.exists() else {}, []
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            found = run(case, Path(folder))
        if case in recorded and is_stale(case, recorded[case], found):
            sys.exit(f"{case} now trains to another result. Raise TRAINING_VERSION first.")
        unchanged = all(recorded.get(case, {}).get(k) == found[k] for k in ("version", "keys"))
        lines.append(f"{json.dumps(case)}: {json.dumps(recorded[case] if unchanged else found)}")
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
