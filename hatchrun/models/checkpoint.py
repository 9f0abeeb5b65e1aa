"""Reading the weights that a user has trained, without running anything in the file."""

import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from hatchrun.utils.errors import HatchrunError

WRAPPERS = ("state_dict", "model_state_dict", "model")  # keys that training scripts save under
PREFIX = re.compile(r"(^|(?<=\.))_orig_mod\.")  # torch.compile adds it wherever it was applied


def load_checkpoint(model: nn.Module, path: Path) -> None:
    weights = {PREFIX.sub("", key): value for key, value in _read(path).items()}
    # DataParallel and Lightning put the network inside another module.
    while weights.keys() != model.state_dict().keys() and (
        outer := next((p for p in ("module.", "model.") if _all_start(weights, p)), None)
    ):
        weights = {key.removeprefix(outer): value for key, value in weights.items()}
    load_exactly(model, weights, f"task.checkpoint={path} does not fit task.model")


def load_exactly(model: nn.Module, weights: dict[str, Tensor], complaint: str) -> None:
    """Load a state dict, or say which keys are missing, extra or of another shape."""
    own = model.state_dict()
    faults = {
        "it lacks": [k for k in own if k not in weights and "num_batches_tracked" not in k],
        "it has extra": [key for key in weights if key not in own],
        "shapes differ for": [
            f"{key} ({list(weights[key].shape)}, not {list(value.shape)})"
            for key, value in own.items()
            if key in weights and weights[key].shape != value.shape
        ],
    }
    found = [
        f"{fault} {', '.join(keys[:4])}" + (f" and {len(keys) - 4} more" if keys[4:] else "")
        for fault, keys in faults.items()
        if keys
    ]
    if found:
        raise HatchrunError(f"{complaint}: {'; '.join(found)}.")
    model.load_state_dict(weights, strict=False)


def _all_start(weights: dict[str, Tensor], prefix: str) -> bool:
    return all(key.startswith(prefix) for key in weights)


def _read(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise HatchrunError(f"task.checkpoint={path} is not a file.")
    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format has its own ways to fail
        raise HatchrunError(
            f"task.checkpoint={path} is damaged, or holds Python objects, which are never loaded "
            f"({type(error).__name__}). Save it with torch.save(model.state_dict(), FILE)."
        ) from error
    if isinstance(content, Mapping):
        for weights in (*(content.get(key) for key in WRAPPERS), content):
            values = weights.values() if isinstance(weights, Mapping) else []
            if isinstance(weights, Mapping) and {isinstance(x, Tensor) for x in values} == {True}:
                return weights
    raise HatchrunError(
        f"task.checkpoint={path} holds no state dict, bare or under {', '.join(WRAPPERS)}."
    )
