"""An ensemble of networks that were trained elsewhere."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.calibration.outputs import Outputs
from hatchrun.data.batches import BatchSource
from hatchrun.data.tensors import holdout
from hatchrun.data.tensors.holdout import TRAIN, VALIDATION
from hatchrun.data.tensors.samples import spread
from hatchrun.inference.distance import MAX_REFERENCES, FeatureDistance, feature_layers, is_table
from hatchrun.inference.manifest import Manifest, Model
from hatchrun.inference.parts import Part
from hatchrun.inference.predictor import Predictor
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.methods import Method
from hatchrun.models.adapter import adapter_of
from hatchrun.models.describe import describe
from hatchrun.models.forward import over_batches, prediction_batch_size
from hatchrun.models.inspection import inspect_model
from hatchrun.settings import MAX_MEMBERS
from hatchrun.tasks.tensors import user_model
from hatchrun.tasks.tensors.tensor_task import first_input, fit_together, read_splits
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError


def from_members(
    models: Iterable[nn.Module], validation_data: Any, train_data: Any, device: str | torch.device
) -> Predictor:
    single = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    if single or not 1 <= len(models := list(models)) <= MAX_MEMBERS:
        raise HatchrunError(f"models must be a list of 1 to {MAX_MEMBERS} modules.")
    members = [user_model.prepared(model) for model in models]
    # The first data that is read decides the columns and the classes. Distances are measured to it.
    data = {TRAIN: validation_data if train_data is None else train_data}
    data |= {} if train_data is None else {VALIDATION: validation_data}
    read = read_splits(data, user_model.argument_count(members[0]), None, stored=False)
    fitted = [fit_together(member, read, None) for member in members]
    splits, objective = fitted[0]
    target, example = objective.target, first_input(splits[TRAIN].source)
    infos = [inspect_model(member, example) for member in members]
    if len({x.output_shape for x in infos}) > 1 or len({type(x.target) for _, x in fitted}) > 1:
        shapes = ", ".join(str(list(x.output_shape)) for x in infos)
        raise HatchrunError(
            f"The members must predict the same things, but their outputs are {shapes}."
        )
    described = [Model(architecture=describe(x, example), adapter=adapter_of(x)) for x in members]
    manifest = Manifest.of(
        example,
        infos[0].output_shape,
        **dict(described[0]),
        method="from_members",
        models=described,
        widths=[{}] * len(members),
        classes=objective.classes,
        columns=splits[TRAIN].columns,
        feature_layers=feature_layers(infos[0], example),
    )
    chosen = machine.devices(str(device))[0]
    part = Part(members, manifest, Method()).to(chosen)
    (reference, *held_out, _), _ = holdout.divide(splits, None, 0, 0, target.classifies)

    def step(x: Tensor, y: Tensor) -> list[Tensor]:
        with matmul_settings(None, chosen):
            outputs, features = part(x)
        return [each.cpu() for each in (y, *target.pool(outputs.double()), *features)]

    def run(*samples: tuple[BatchSource, Tensor]) -> list[Tensor]:
        size = prediction_batch_size(infos[0], chosen)
        return over_batches(
            step, (b for x, rows in samples for b in x.to(chosen).batches(rows, size))
        )

    # Without train_data all the samples calibrate, and each is compared with the others.
    rows = spread(reference, len(reference) if train_data is None else MAX_REFERENCES)
    y, pooled, disagreement, *features = run((reference, rows))
    distance, distances = FeatureDistance.fit(
        [x[:MAX_REFERENCES] for x in features], is_table(example)
    )
    if train_data is None:
        distances = torch.cat([distances, distance([x[MAX_REFERENCES:] for x in features])])
    else:
        y, pooled, disagreement, *features = run(*((x, torch.arange(len(x))) for x in held_out))
        distances = distance(features)
    columns = pooled, y.argmax(1) if objective.soft else y, distances, disagreement
    # The rows are in random order, or else one half follows the other.
    tuning, conformal = map(Outputs, *(np.array_split(x.numpy(), 2) for x in columns), strict=True)
    part.distance = distance.to(chosen)
    return Predictor([part], target.calibrated(tuning, conformal))
