"""Opening a saved ensemble."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.inference import saving
from hatchrun.inference.distance import FeatureDistance
from hatchrun.inference.manifest import Manifest, Model
from hatchrun.inference.parts import Part, libraries
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import Seen
from hatchrun.methods import Method
from hatchrun.models.checkpoint import load_exactly
from hatchrun.models.cut import Cut, find_cuts
from hatchrun.models.inspection import evaluating, inspect_model
from hatchrun.models.named_device import on_cpu
from hatchrun.models.reinit import clone, seeded
from hatchrun.models.zoo.describe import rebuild
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import Channels


def load_predictor(
    folder: Path, model: Any, device: str | torch.device, method: str | None
) -> Predictor:
    """The arguments are those of `hatchrun.load`."""
    manifest = saving.read_manifest(folder)
    parts = [] if manifest.mixed else [_part(folder, manifest, model, method)]
    custom_models = iter(model if isinstance(model, list | tuple) else [model])
    for path in (folder / saving.model_folder(index) for index in range(manifest.mixed)):
        saved = saving.read_manifest(path)
        given = next(custom_models, None) if "custom" in saved.architecture else None
        parts.append(_part(path, saved, given, method))
    # Predicting does not need this file, so its owner may have deleted it.
    seen = Seen.read(path) if (path := folder / saving.SEEN_FILE).exists() else None
    return Predictor(parts, manifest.target, seen).to(machine.devices(str(device))[0])


def _part(folder: Path, manifest: Manifest, model: Any, method_name: str | None) -> Part:
    method, models = manifest.new_method(method_name), manifest.models or [manifest]
    given = model if isinstance(model, list | tuple | nn.ModuleList) else [model] * len(models)
    if len(given) != len(models):
        raise HatchrunError(f"{folder} needs {len(models)} models, not {len(given)}.")
    networks = [_template(folder, manifest, *each) for each in zip(models, given, strict=True)]
    trunk = _trunk(folder, manifest, networks[0]) if manifest.share else None
    if not manifest.models:
        networks = _widened(manifest, method, networks[0], trunk[0] if trunk else None)
    for index, network in enumerate(networks):
        weights = saving.read_tensors(folder / saving.member_file(index))
        load_exactly(network, weights, f"{folder} does not fit the model")
    draws = saving.read_tensors(folder / saving.DRAWS_FILE) if method.overrides("draw") else {}
    distance = None
    if manifest.feature_layers:
        distance = FeatureDistance(saving.read_tensors(folder / saving.FEATURES_FILE))
    part = Part(networks, manifest, method, draws, trunk, distance)
    _check_marks(part, folder, method_name, has_given_model=model is not None)
    return part


def _check_marks(part: Part, folder: Path, method_name: str | None, has_given_model: bool) -> None:
    """Raise if the members no longer compute what they did when they were saved."""
    manifest = part.manifest
    model_differs = manifest.mark and _differs(part.mark(), manifest.mark)
    members_differ = manifest.members_mark and _differs(part.members_mark(), manifest.members_mark)
    if not (model_differs or members_differ):
        return
    if manifest.needs_code and not model_differs:
        problem = (
            f"{method_name} no longer gives the members that were saved and calibrated. Pass the "
            "method as it was then, or train the ensemble again."
        )
    elif has_given_model:
        problem = (
            "The weights fit this model, but it computes something else with them than the "
            f"{manifest.architecture.get('custom', 'one')} that was trained. Pass that model."
        )
    else:
        problem = (
            f"The members in {folder} no longer compute what they did when they were saved. If "
            "their layers were changed after training, pass a model with that change: "
            "hatchrun.load(path, model=...). Or train the ensemble again."
        )
    installed = libraries()
    if old := [f"{k}=={v}" for k, v in manifest.libraries.items() if installed.get(k) != v]:
        problem += f" A library may have changed the model: it was saved with {' '.join(old)}."
    raise HatchrunError(problem)


def _differs(outputs: Tensor, mark: list[float]) -> bool:
    """Whether they differ by more than another device's rounding would explain."""
    saved = torch.tensor(mark)
    if len(outputs) != len(saved):
        return True
    tolerance = 0.01 * float(saved.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(outputs, saved, rtol=0, atol=tolerance, equal_nan=True)


def _template(folder: Path, manifest: Manifest, saved: Model, given: object) -> nn.Module:
    if given is not None and not isinstance(given, nn.Module):
        raise HatchrunError("model must be an nn.Module: pass Net(), not Net.")
    try:
        template = rebuild(saved.architecture) if given is None else on_cpu(given)
    except (KeyError, TypeError, AttributeError) as error:
        raise HatchrunError(f"The architecture in {folder} is damaged: {error!r}.") from error
    if manifest.input_dtype == "float64":
        template.double()
    if saved.adapter:
        saved.adapter.install(template)
    inspect_model(template, manifest.example())  # which also gives lazy layers their shapes
    return template


def _trunk(folder: Path, manifest: Manifest, template: nn.Module) -> tuple[Cut, nn.Module]:
    complaint = f"{folder} does not fit the model"
    if (cut := find_cuts(template, manifest.example()).get(str(manifest.share))) is None:
        raise HatchrunError(f"{complaint}: that cannot be cut at {manifest.share}.")
    top_weights = cut.split(template.state_dict())[1]
    load_exactly(template, saving.read_tensors(folder / saving.TRUNK_FILE) | top_weights, complaint)
    return cut, template


def _widened(
    manifest: Manifest, method: Method, template: nn.Module, cut: Cut | None
) -> list[nn.Module]:
    """The members' architectures, or with a cut those of their tops."""
    example: Tensor = manifest.example()[:1]
    if cut:
        with evaluating(trunk := cut.trunk(template)):
            example, template = trunk(example), cut.top(template)
    head = manifest.sampled_head or inspect_model(template, example).head
    channels = Channels(template, example) if any(manifest.widths) else None
    widened = (
        channels.widen(template, x) if channels else clone(template) for x in manifest.widths
    )
    with seeded(0):
        return [method.build(network, head) for network in widened]
