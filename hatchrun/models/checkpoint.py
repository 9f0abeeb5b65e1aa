"""Reading the weights that a user has trained, without running anything in the file."""

import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from hatchrun.models.unpickle import Placeholder, load_without_code
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

# If a file holds the model under several keys, these keys are preferred.
WRAPPERS = ("state_dict", "model_state_dict", "model")
# Torch.compile adds this to the keys of every module that it wraps.
COMPILED = re.compile(r"(^|(?<=\.))_orig_mod\.")
# Tensors that training code saves beside the weights, and that can be ignored: class weights,
# metrics and profilers' counts.
COMPANION = re.compile(
    r"[^.]*(loss|criterion|metric|(?<![a-z])acc(uracy)?(?![a-z])|epoch|class_weight)"
    r"|(global_)?step$|(.*\.)?total_(ops|params)$"
)


def load_checkpoint(model: nn.Module, path: Path) -> None:
    """Load the model's weights from the file, however they are nested or prefixed there."""
    found = {COMPILED.sub("", key): value for key, value in _tensors(_read(path))}
    if not found:
        raise HatchrunError(f"task.checkpoint={path} holds no state dict.")
    expected = model.state_dict()
    # A score for each prefix: 1 for each of the model's keys under it, or 2 if the shape matches
    # too.
    matches: Counter[str] = Counter()
    for key, value in found.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[start:] in expected:
                matches[key[:start]] += 1 + (expected[key[start:]].shape == value.shape)
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    prefix = min(best or [""], key=lambda x: (x.partition(".")[0] not in WRAPPERS, x.count(".")))
    if len(best) > 1:
        log.info(f"{path} holds the model {len(best)} times. Using the one under {prefix!r}.")
    # DataParallel may also wrap only a submodule, as in `features.module.0.weight`.
    weights = {key[len(prefix) :]: x for key, x in found.items() if key.startswith(prefix)}
    weights = {k if k in expected else k.replace(".module.", "."): x for k, x in weights.items()}
    weights = {key: x for key, x in weights.items() if key in expected or not COMPANION.match(key)}
    load_exactly(model, weights, f"task.checkpoint={path} does not fit task.model")


def load_exactly(model: nn.Module, weights: dict[str, Tensor], complaint: str) -> None:
    """Load a state dict, or say which keys are missing, extra or of another shape."""
    expected = model.state_dict()
    faults = {
        "it lacks": [k for k in expected if k not in weights and "num_batches_tracked" not in k],
        "it has extra": [key for key in weights if key not in expected],
        "shapes differ for": [
            f"{key} ({list(weights[key].shape)}, not {list(value.shape)})"
            for key, value in expected.items()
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


def _read(path: Path) -> Any:
    if not path.is_file():
        raise HatchrunError(f"task.checkpoint={path} is not a file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            return load_without_code(path)
        return torch.load(path, map_location="cpu", weights_only=True)  # from before PyTorch 1.6
    except Exception as error:  # each format has its own ways to fail
        raise HatchrunError(
            f"task.checkpoint={path} is damaged, or cannot be read without running code "
            f"({type(error).__name__}). Save it with torch.save(model.state_dict(), FILE)."
        ) from error


def _tensors(
    content: Any, prefix: str = "", outer: Sequence[Any] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Every tensor with its path of keys. A whole saved module gives its state dict's keys."""
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, dict | list | tuple) and not any(content is x for x in outer):
        if isinstance(content, Placeholder) and "_modules" in content:
            unsaved = content.get("_non_persistent_buffers_set", ())
            contents = content["_parameters"] | content["_buffers"] | content["_modules"]
            items: Any = [(key, value) for key, value in contents.items() if key not in unsaved]
        else:
            items = content.items() if isinstance(content, dict) else enumerate(content)
        for key, value in items:
            yield from _tensors(value, f"{prefix}{key}.", [*outer, content])
