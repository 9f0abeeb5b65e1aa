"""An ensemble of networks that were trained elsewhere."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.calibration.outputs import Outputs, joined
from hatchrun.data.batches import BatchSource
from hatchrun.data.tensors import holdout
from hatchrun.data.tensors.holdout import TRAIN, VALIDATION
from hatchrun.data.tensors.samples import spread
from hatchrun.experiment.seen import traits_of
from hatchrun.inference.distance import MAX_REFERENCES, FeatureDistance, feature_layers, is_table
from hatchrun.inference.manifest import Manifest, Model
from hatchrun.inference.parts import Part
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import SEEN, Known, Origin, Sample, Seen
from hatchrun.inference.traits import Traits
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.methods import Method
from hatchrun.models.adapter import adapter_of
from hatchrun.models.forward import over_batches, prediction_batch_size
from hatchrun.models.inspection import inspect_model
from hatchrun.models.zoo.describe import describe
from hatchrun.settings import MAX_MEMBERS
from hatchrun.tasks.tensors import user_model
from hatchrun.tasks.tensors.class_order import check_class_order
from hatchrun.tasks.tensors.tensor_task import first_input, fit_together, read_splits
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError


def from_members(
    models: Iterable[nn.Module],
    validation_data: Any,
    train_data: Any,
    device: str | torch.device,
    groups: Any = None,
) -> Predictor:
    single = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    if single or not 1 <= len(models := list(models)) <= MAX_MEMBERS:
        raise HatchrunError(f"models must be a list of 1 to {MAX_MEMBERS} modules.")
    members = [user_model.prepared(model) for model in models]
    for name in filter(
        None, (getattr(member, "hatchrun_holds_members", None) for member in members)
    ):
        raise HatchrunError(
            f"One of the models comes from {name}, whose members all live in one network. By "
            "itself it acts as a single member. Use that ensemble as it is, with validation_data "
            "given to fit, or pool the members of deep_ens or hatch_b."
        )
    # The first data that is read decides the columns and the classes. Distances are measured to it.
    data = {} if train_data is None else {TRAIN: train_data}
    read = read_splits(data | {VALIDATION: validation_data}, members[0], None, stored=False)
    fitted = [fit_together(member, read, None) for member in members]
    splits, objective = fitted[0]
    target, first = objective.target, next(iter(splits.values()))
    example = first_input(first.source)
    infos = [inspect_model(member, example) for member in members]
    if len({x.output_shape for x in infos}) > 1 or len({type(x.target) for _, x in fitted}) > 1:
        shapes = ", ".join(str(list(x.output_shape)) for x in infos)
        raise HatchrunError(
            f"The members must predict the same things, but their outputs are {shapes}."
        )
    check_class_order(members, splits, objective)
    described = [Model(architecture=describe(x, example), adapter=adapter_of(x)) for x in members]
    manifest = Manifest.of(
        example,
        infos[0].output_shape,
        **dict(described[0]),
        method="from_members",
        models=described,
        widths=[{}] * len(members),
        classes=objective.classes,
        columns=first.columns,
        feature_layers=feature_layers(infos[0], example),
    )
    chosen = machine.devices(str(device))[0]
    part = Part(members, manifest, Method()).to(chosen)
    groups = groups if groups is None or isinstance(groups, Mapping) else {VALIDATION: groups}
    (train, *halves, _), clusters, _ = holdout.divide(splits, groups, 0, 0, target.classifies)

    def step(x: Tensor, y: Tensor) -> list[Tensor]:
        with matmul_settings(None, chosen):
            outputs, features = part(x)
        return [each.cpu() for each in (y, *target.pool(outputs.double()), *features)]

    def run(source: BatchSource, rows: Tensor) -> list[Tensor]:
        size = prediction_batch_size(infos[0], chosen)
        return over_batches(step, source.to(chosen).batches(rows, size))

    found = [run(half, torch.arange(len(half))) for half in halves if half]
    y, pooled, disagreement, *features = map(torch.cat, zip(*found, strict=True))
    held_out = np.concatenate([clusters["tuning"], clusters["conformal"]])
    if train_data is None:
        distance, distances = _among_themselves(features, held_out, is_table(example))
    else:
        references = run(train, spread(train, MAX_REFERENCES))[3:]
        distance = FeatureDistance.fit(references, is_table(example))[0]
        distances = distance(features)
    columns = pooled, y.argmax(1) if objective.soft else y, distances, disagreement
    tuning, conformal = (
        Outputs(*(x.numpy()[rows] for x in columns))._replace(clusters=held_out[rows])
        if len(rows)
        else None
        for rows in np.split(np.arange(len(y)), [len(halves[0])])
    )
    part.distance = distance.to(chosen)
    traits = Traits.joined(traits_of(half) for half in halves if half)
    known = Known.joined(
        *(Known.of(x, SEEN) for x in [traits, *map(traits_of, filter(len, [train]))])
    )
    outputs = joined(tuning, conformal)
    assert outputs
    sample = Sample.of(target, outputs, traits.properties, np.zeros((len(y), 0))).shortened()
    origin = Origin(is_complete=False, repeats_by_chance=holdout.repeats_by_chance(first.source))
    seen = Seen(origin, known, sample)
    return Predictor([part], target.calibrated(tuning, conformal), seen)


def _among_themselves(
    features: list[Tensor], clusters: np.ndarray, table: bool
) -> tuple[FeatureDistance, Tensor]:
    """The distance to these samples, and each one's own distance to the others.

    One sample stands for each cluster, since a copy's distance would be 0, and every new input
    would then look unfamiliar. All of a cluster's samples get that one's distance.
    """
    _, firsts, cluster_of = np.unique(clusters, return_index=True, return_inverse=True)
    order = torch.randperm(len(firsts), generator=torch.Generator().manual_seed(0))
    features = [x[torch.from_numpy(firsts)[order]] for x in features]
    distance, distances = FeatureDistance.fit([x[:MAX_REFERENCES] for x in features], table)
    distances = torch.cat([distances, distance([x[MAX_REFERENCES:] for x in features])])
    return distance, distances[order.argsort()[torch.from_numpy(cluster_of)]]
