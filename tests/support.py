"""What several test files need: planned runs, image folders, and commands in their own process."""

import copy
import importlib.util
import json
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hatchrun.cli.compose import compose
from hatchrun.experiment.planning import plan_runs
from hatchrun.methods import Method, Plan

ROOT = Path(__file__).parents[1]
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 70), "red": (210, 50, 40)}
needs_onnx = pytest.mark.skipif(
    sys.version_info >= (3, 15) and not importlib.util.find_spec("onnxruntime"),
    reason="onnxruntime has no build for this Python",
)


def onnx_session(file):
    import onnxruntime

    return onnxruntime.InferenceSession(file)


def small_transformer():
    """A `timm.create_model` that downloads nothing: its network is small and untrained."""
    import timm

    def create(name, pretrained, create=timm.create_model, **options):
        return create(name, depth=8, embed_dim=24, num_heads=2, init_values=0.1, **options)

    return create


class Guarded(Method):
    """A user's method of one network, whose inputs go through `guard` once it has been trained."""

    def guard(self, x):
        raise NotImplementedError

    def plan(self, planner):
        return Plan([planner.single()], samples=1)

    def body(self, network, head):
        body = copy.deepcopy(network)
        body.register_forward_pre_hook(lambda _, inputs: self.guard(*inputs))
        return body

    def member_outputs(self, outputs, head, draws):
        return outputs


@cache
def settings_of(*arguments):
    return compose(arguments, True, None, "config").settings


def planned(*arguments):
    runs, failures = plan_runs(settings_of(*arguments))
    assert not failures
    return runs[0]


def image_folder(root, counts=(20, 14, 10), names=tuple(COLOURS), seed=0, size=16):
    """Noisy patches of one colour for each class."""
    random = np.random.default_rng(seed)
    for name, colour, count in zip(names, COLOURS.values(), counts, strict=True):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(colour + random.normal(0, 50, (size, size, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index:03}.png")
    return root


def table(folder, name="table1"):
    return pd.read_csv(Path(folder, f"{name}.csv"))


def predictions(folder, pattern="*"):
    (file,) = Path(folder).glob(f"{pattern}/predictions.npz")
    return dict(np.load(file))


def manifest(folder):
    """Of a saved ensemble."""
    return json.loads(Path(folder, "manifest.json").read_text(encoding="utf-8"))


def stored(store="outputs/store"):
    """Each stored network's file with its inode, which writing it again would change."""
    return {file: file.stat().st_ino for file in Path(store).glob("*/network.safetensors")}


def start(*arguments, cwd, **options):
    command = [sys.executable, "-m", "hatchrun", *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=cwd, stdout=pipe, stderr=pipe, text=True, **options)


def finish(process, status=0, patience=300):
    out, err = process.communicate(timeout=patience)
    assert process.returncode == status, err
    assert "Traceback" not in err
    return out, err


def wait_for(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found
