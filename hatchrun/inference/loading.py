"""Opening a saved ensemble."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.inference import saving
from hatchrun.inference.distance import FeatureDistance
from hatchrun.inference.ensembles import Ensemble
from hatchrun.inference.mixed import MixedEnsemble
from hatchrun.inference.saving import Manifest, Model
from hatchrun.methods import Method
from hatchrun.models.checkpoint import load_exactly
from hatchrun.models.cut import Cut, find_cuts
from hatchrun.models.describe import rebuild
from hatchrun.models.inspection import evaluating, inspect_model
from hatchrun.models.named_device import on_cpu
from hatchrun.models.reinit import clone, seeded
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import Channels


def load(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module] | None = None,
    device: str | torch.device = "cpu",
    method: str | None = None,
) -> Ensemble:
    """Open a saved ensemble. Nothing is unpickled, and no code that it names is run.

    Args:
        path: The folder that `Ensemble.save` or the command line wrote.
        model: For a custom class, an instance as it was before widening. It is not changed.
            For an ensemble from `from_members`, one for each member if they differ. For one from
            `method.models`, one for each custom class.
        device: "cpu", "cuda", "cuda:N" or "auto".
        method: Your own method as "file.py:Class", if it changes the networks or their outputs.

    Example:
        >>> ensemble = hatchrun.load("my_ensemble")  # doctest: +SKIP
    """
    folder = Path(path).expanduser()
    manifest = saving.read_manifest(folder)
    if manifest.mixed:
        return _mixed(folder, manifest, model, method).to(machine.devices(str(device))[0])
    made_by = manifest.new_method(method)
    models = manifest.models or [
        Model(architecture=manifest.architecture, adapter=manifest.adapter)
    ]
    given = (
        list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model] * len(models)
    )
    if len(given) != len(models):
        raise HatchrunError(f"{folder} needs {len(models)} models, not {len(given)}.")
    templates = [_template(folder, manifest, *each) for each in zip(models, given, strict=True)]
    trunk = None
    if manifest.models:
        networks = templates
    else:
        trunk = _trunk(folder, manifest, templates[0]) if manifest.share else None
        networks = _widened(manifest, made_by, templates[0], trunk[0] if trunk else None)
    for index, network in enumerate(networks):
        load_exactly(network, saving.read_member(folder, index), f"{folder} does not fit the model")
    draws = saving.read_part(folder, "draws") if made_by.overrides("draw") else {}
    distance = None
    if manifest.feature_layers:
        distance = FeatureDistance(saving.read_part(folder, "distance"))
    ensemble = Ensemble(networks, manifest, draws, trunk, distance, made_by)
    manifest.check_mark(ensemble.members)
    if manifest.method_mark and saving.differs(ensemble.method_mark(), manifest.method_mark):
        raise HatchrunError(
            f"{method} no longer gives the members that were saved and calibrated. Pass the method "
            "as it was then, or train the ensemble again."
        )
    return ensemble.to(machine.devices(str(device))[0])


def _mixed(folder: Path, manifest: Manifest, model: Any, method: str | None) -> Ensemble:
    given, parts = iter(model if isinstance(model, list | tuple) else [model]), []
    for path in (folder / saving.model_folder(index) for index in range(manifest.mixed)):
        is_custom = "custom" in saving.read_manifest(path).architecture
        parts.append(load(path, next(given, None) if is_custom else None, method=method))
    return MixedEnsemble(parts, manifest)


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
    load_exactly(template, saving.read_part(folder, "trunk") | top_weights, complaint)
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
