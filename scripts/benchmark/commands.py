"""What each command takes beyond the trunk's pass, on few and on many new images.

`--photos` names two folders with the same classes: one to train on, and one of new images. The
first command on some images runs the trunk, and the cache records how long that takes. The other
commands read its outputs from there, so all of their time lies beyond the trunk's pass.
"""

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmark.measure import measure, show
from hatchrun.utils import checksummed

SIZES = 100, 10_000
COMMANDS = "evaluate", "calibrate", "explain", "pick"


def main(options: Namespace) -> None:
    photos, new = options.photos
    files = np.random.default_rng(0).permutation(sorted(new.glob("*/*"))).tolist()
    with tempfile.TemporaryDirectory() as name:
        root, device = Path(name), f"--device={options.device}"
        places = [f"{key}_dir={root / key}" for key in ("data", "store", "output")]
        measure("hatchrun", "task=folder", f"task.path={photos}", device[2:], *places)
        (ensemble,) = root.glob("output/*/ensemble")
        start = measure("hatchrun", "predict", ensemble, files[0], device).seconds
        print(f"predict takes {start:.1f} s on one image.", flush=True)
        for size in SIZES:
            images, cache = root / str(size), root / f"cache{size}"
            for file in files[:size]:
                (images / file.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(file, images / file.parent.name)
            rows = []
            for index, command in enumerate([COMMANDS[0], *COMMANDS]):
                output = [] if command == "pick" else [f"--output-dir={root / f'{size}-{index}'}"]
                typed = command, ensemble, images, device, f"--data-dir={cache}", *output
                run = measure("hatchrun", *typed)
                trunk = sum(checksummed.peek(x)["seconds"] for x in cache.rglob("*.safetensors"))
                beyond = run.seconds - trunk * (index == 0)
                rows.append(
                    {
                        "": command + " (runs the trunk)" * (index == 0),
                        "seconds": f"{run.seconds:.1f}",
                        "beyond the trunk": f"{beyond / trunk:.0%}",
                        "and beyond starting": f"{(beyond - start) / trunk:.0%}",
                        "peak MB": f"{run.megabytes:,.0f}",
                    }
                )
            show(f"{len(files[:size]):,} images, on which the trunk takes {trunk:.1f} s", rows)
