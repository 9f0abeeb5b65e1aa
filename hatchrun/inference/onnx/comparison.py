"""How far an ONNX file agrees with the ensemble that it was made from."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from hatchrun.calibration.classes import DECISIONS
from hatchrun.data import find_images
from hatchrun.inference import inputs
from hatchrun.inference.predictor import Predictor
from hatchrun.targets import Prediction
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError


def check_on_random_inputs(content: bytes, ensemble: Predictor) -> None:
    manifest, generator = ensemble.manifest, torch.Generator().manual_seed(0)
    x = torch.rand(3, *manifest.input_shape, generator=generator).to(manifest.example().dtype)
    with torch.no_grad():
        expected = next(iter(ensemble.outputs(x).values()))
    found = torch.tensor(_session(content).run(None, {"input": x.numpy()})[0])
    if not torch.allclose(found, expected, 1e-3, 1e-3):
        raise HatchrunError(
            "The exported graph gives other outputs than the ensemble. Not written."
        )


def images_in(paths: list[Path], ensemble: Predictor) -> list[Path]:
    if ensemble.manifest.geometry is None:
        raise HatchrunError("--check needs an ensemble that was trained on image files.")
    if missing := [path for path in paths if not path.exists()]:
        raise HatchrunError(f"--check {missing[0]} does not exist.")
    if not (images := list(find_images(paths))):
        raise HatchrunError(f"There are no images in {', '.join(map(str, paths))}.")
    return images


def agreement(
    content: bytes, ensemble: Predictor, images: list[Path], max_error: float | None
) -> str:
    session, size = _session(content), ensemble.batch_size
    labels, decisions, gaps = [], [], []
    batches = inputs.batches(images, size, ensemble.manifest.geometry)
    for x in Bar(batches, "Checking", -(-len(images) // size)):
        expected = ensemble.predict(x, max_error=max_error)
        assert isinstance(expected, Prediction)
        probs, *_, last = session.run(None, {"input": x.contiguous().numpy()})
        labels.append(probs.argmax(1) == expected.label.numpy())
        gaps.append(np.abs(probs - expected.probs.numpy()).max(1))
        if max_error is not None:
            decisions.append(np.array(DECISIONS)[last] == expected.decision)
    same = [
        f"{name} on {sum(map(np.sum, found)):,} ({np.concatenate(found).mean():.1%})"
        for name, found in (("label", labels), ("decision", decisions))
        if found
    ]
    gap = np.concatenate(gaps)
    return (
        f"Of {len(images):,} images, it agrees with the ensemble's {' and '.join(same)}. "
        f"Probabilities differ by {gap.mean():.2g} on average, and by {gap.max():.2g} at most."
    )


def _session(content: bytes) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
