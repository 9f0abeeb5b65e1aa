"""An ensemble of networks that were trained elsewhere."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.calibration.classes import (
    Calibration,
    HeldOut,
    HeldOutValues,
    RegressionCalibration,
)
from hatchrun.data.batches import BatchSource
from hatchrun.data.tensors import holdout
from hatchrun.data.tensors.holdout import TRAIN, VALIDATION
from hatchrun.inference import pooling
from hatchrun.inference.distance import MAX_REFERENCES, FeatureDistance, feature_layers, is_table
from hatchrun.inference.ensembles import Ensemble
from hatchrun.inference.saving import Manifest, Model
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.models.adapter import adapter_of
from hatchrun.models.describe import describe
from hatchrun.models.inspection import inspect_model
from hatchrun.settings import MAX_MEMBERS
from hatchrun.tasks.tensors import user_model
from hatchrun.tasks.tensors.tensor_task import first_input, fit_together, read_parts
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError


def from_members(
    models: Iterable[nn.Module], validation_data: Any, train_data: Any, device: str | torch.device
) -> Ensemble:
    single = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    if single or not 1 <= len(models := list(models)) <= MAX_MEMBERS:
        raise HatchrunError(f"models must be a list of 1 to {MAX_MEMBERS} modules.")
    members = [user_model.prepared(model) for model in models]
    # What is read first decides the columns and the classes, and is what inputs are compared with.
    data = (
        {TRAIN: validation_data}
        if train_data is None
        else {TRAIN: train_data, VALIDATION: validation_data}
    )
    read = read_parts(data, user_model.argument_count(members[0]), None, stored=False)
    fitted = [fit_together(member, read, None) for member in members]
    parts, objective = fitted[0]
    example = first_input(parts[TRAIN].source)
    infos = [inspect_model(member, example) for member in members]
    if (
        len({(x.output_shape, each.classifies) for x, (_, each) in zip(infos, fitted, strict=True)})
        > 1
    ):
        shapes = ", ".join(str(list(x.output_shape)) for x in infos)
        raise HatchrunError(
            f"The members must predict the same things, but their outputs are {shapes}."
        )
    described = [Model(architecture=describe(x, example), adapter=adapter_of(x)) for x in members]
    manifest = Manifest(
        method="from_members",
        architecture=described[0].architecture,
        models=described,
        adapter=described[0].adapter,
        input_shape=list(example.shape[1:]),
        input_dtype=str(example.dtype).removeprefix("torch."),  # type: ignore[arg-type]
        output_shape=list(infos[0].output_shape),
        widths=[{}] * len(members),
        classes=objective.classes,
        columns=parts[TRAIN].columns,
        feature_layers=feature_layers(infos[0], example),
        calibration=None,
    )
    raw = Ensemble(members, manifest).to(machine.devices(str(device))[0])
    (reference, *held_out, _), _ = holdout.divide(parts, None, 0, 0, objective.classifies)
    rows = torch.randperm(len(reference), generator=torch.Generator().manual_seed(0))
    if train_data is None:  # each sample is then compared with the others
        outputs, features, targets = _run(raw, [(reference, rows)])
        distance, own = FeatureDistance.fit(
            [x[:MAX_REFERENCES] for x in features], is_table(example)
        )
        distances = torch.cat([own, distance([x[MAX_REFERENCES:] for x in features])])
    else:
        features = _run(raw, [(reference, rows[:MAX_REFERENCES])])[1]
        distance, _ = FeatureDistance.fit(features, is_table(example))
        outputs, features, targets = _run(raw, [(x, torch.arange(len(x))) for x in held_out])
        distances = distance(features)

    update: dict[str, Any] = {}
    if objective.classifies:
        labels = targets.argmax(1) if objective.soft else targets
        halves = _halves(HeldOut, pooling.pool(outputs.double())[0], labels, distances)
        update["calibration"] = Calibration.fit(*halves).to_json()
    else:
        moments = outputs.mean(0), outputs.var(0, correction=0)
        halves = _halves(HeldOutValues, *moments, targets, distances)
        update["regression"] = RegressionCalibration.fit(*halves).to_json()
    return Ensemble(members, manifest.model_copy(update=update), distance=distance).to(raw.device)


@torch.no_grad()
def _run(
    ensemble: Ensemble, parts: list[tuple[BatchSource, Tensor]]
) -> tuple[Tensor, list[Tensor], Tensor]:
    """The members' outputs, the first member's features and the targets, on these rows."""
    with matmul_settings(None, ensemble.device):
        found = [
            (*ensemble.run(x, ensemble.manifest.feature_layers), y)
            for source, rows in parts
            for x, y in source.to(ensemble.device).batches(rows, ensemble.batch_size)
        ]
    outputs, features, targets = zip(*found, strict=True)
    joined = [torch.cat(layer).cpu() for layer in zip(*features, strict=True)]
    return torch.cat(outputs, 1).cpu(), joined, torch.cat(targets).cpu()


def _halves(kind: Any, *columns: Tensor) -> list[Any]:
    """The tuning half and the conformal half, of rows that are in random order or so divided."""
    return [
        kind(*half) for half in zip(*(np.array_split(x.numpy(), 2) for x in columns), strict=True)
    ]
