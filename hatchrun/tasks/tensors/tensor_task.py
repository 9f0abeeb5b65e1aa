"""A task from Python objects: a module, and tensors or a Dataset."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun import methods
from hatchrun.data.batches import BatchSource
from hatchrun.data.splitting.folds import Validation
from hatchrun.data.tensors import datasets, holdout, samples
from hatchrun.data.tensors.arguments import Arguments, check_shapes
from hatchrun.data.tensors.conversion import check_finite
from hatchrun.data.tensors.holdout import TRAIN, VALIDATION
from hatchrun.data.tensors.samples import Samples
from hatchrun.inference.manifest import TaskManifest
from hatchrun.methods import cross_fitting
from hatchrun.methods.base import Loss
from hatchrun.methods.planner import Weights
from hatchrun.methods.widths import Layer
from hatchrun.models.adapter import Adapter, adapter_of
from hatchrun.models.inspection import WEIGHTED, head_of, inspect_model
from hatchrun.models.named_device import on_any_device
from hatchrun.models.reinit import clone, seeded
from hatchrun.models.trace import trace_digest
from hatchrun.models.trial import SAMPLES, check_predictions
from hatchrun.models.zoo.custom import source_digest
from hatchrun.models.zoo.describe import describe
from hatchrun.settings import Settings, is_user_method
from hatchrun.tasks.task import Task
from hatchrun.tasks.tensors import model_inputs, user_model
from hatchrun.tasks.tensors.class_order import check_class_order
from hatchrun.tasks.tensors.column_scaler import ColumnScaler
from hatchrun.tasks.tensors.objective import Objective, infer_objective
from hatchrun.tasks.tensors.scaled_loss import ScaledLoss, regression_loss
from hatchrun.tasks.tensors.starting_weights import StartingWeights
from hatchrun.tasks.trunk.backbone import TrunkBackbone
from hatchrun.train.problem import Problem
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate

log = logging.getLogger(__name__)


def tensor_task(
    settings: Settings,
    model: nn.Module | Callable[[], nn.Module],
    data: dict[str, Any],
    loss: Loss | None,
    trained: bool,
    data_key: str | None,
    stored: bool,
    groups: Any = None,
) -> Task:
    """`data` is by argument name. If the networks are `stored`, their keys must be lasting."""
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise HatchrunError("loss must be a function or an instance, such as nn.L1Loss().")
    template, method = user_model.prepared(model), methods.find(settings.method.name)
    vars(template).pop("hatchrun_holds_members", None)  # see `Ensemble.of`
    if isinstance(template, WEIGHTED) and method.overrides("build"):
        # The method acts on the layer, and the units must be converted outside that.
        template = user_model.prepared(model := user_model.in_container(model))
    given = read_splits(data, template, data_key, stored)
    given, objective = fit_together(template, given, loss)
    if trained:
        check_class_order([template], given, objective)
    example = first_input(given[TRAIN].source)
    measured, classifies = inspect_model(template, example), objective.target.classifies
    start = StartingWeights.of(model, template, given[TRAIN].source, classifies, trained)

    # Held-out samples are of no use where only the caller's loss can compare them to the outputs.
    comparable = classifies or given[TRAIN].source.targets[0].numel() == measured.output_size
    count = _hold_out_count(settings.validation, given, start.kind, comparable)
    seed, near_duplicates = settings.task.split_seed, settings.task.near_duplicates
    backbone = partial(TrunkBackbone.of, template, example, settings)
    search = near_duplicates, backbone if start.kind == Weights.PRETRAINED else lambda: None
    has_labels = classifies and not objective.soft
    if count == "folds" and not has_labels:
        raise HatchrunError('validation="folds" needs one class for each sample. Give a number.')
    has_probe = start.kind == Weights.PRETRAINED and has_labels and measured.head is not None
    prefers_folds = has_probe and cross_fitting.suits(settings, method)
    (train, *scored), clusters, folds = holdout.divide(
        given, groups, count, seed, classifies, *search, prefers_folds
    )
    if objective.soft:
        scored = [samples.converted(x, lambda x, y: (x, y.argmax(1)), "labels") for x in scored]
    tuning, conformal, test = scored

    fields: dict[str, Any] = {"architecture": describe(template, example)}
    # Networks train on standardised values. The user's units are then folded into the first and
    # last layers, or, if the method changes what those layers do, converted by hooks. A user's
    # `body` may end before the hook on the outputs, so its targets are left unscaled.
    loss = objective.loss
    in_weights = method.keeps_layers or not method.overrides("build")
    unscaled = not in_weights and method.overrides("body") and is_user_method(settings.method.name)
    if objective.rescales:
        head = None if measured.head is None or unscaled else head_of(template, measured.head)
        knows_units = start.kind == Weights.CHECKPOINT
        loss = regression_loss(loss, train.targets, measured.output_shape, head, knows_units)
    assert loss is not None
    if (
        start.kind != Weights.CHECKPOINT
    ):  # a new last layer is drawn for standardised targets already
        template = start.first(measured.head if objective.rescales else None)
    initialised, from_scratch = start.initialised, start.kind == Weights.SCRATCH
    scaler = ColumnScaler.of(template, train, initialised) if from_scratch else None
    if scaler and (not in_weights or (scaler.layer == measured.head and method.overrides("body"))):
        scaler = replace(scaler, layer=None)  # a `body` may end before the only layer
    seen = [scaler.source(x) if scaler else x for x in (train, tuning)]
    adapter = scaler.adapter(objective.adapter) if scaler else objective.adapter
    if isinstance(loss, ScaledLoss) and loss.rewrites and not in_weights:
        shift, scale = (tuple(x.tolist()) for x in (loss.shift, loss.scale))
        adapter = replace(adapter, output_shift=shift, output_scale=scale)
    fields |= {"classes": objective.classes, "columns": given[TRAIN].columns}
    fields |= {"adapter": None if adapter == Adapter() else adapter}
    manifest = TaskManifest.of(example, measured.output_shape, **fields)
    # A run's folder is named after the key too. A call that writes nothing needs none.
    key = _key(template, loss, seen[0], start) if stored or settings.output_dir else "library"
    problem = Problem(
        key,
        template,
        start.build,
        first_input(seen[0]),
        seen[0],
        seen[1] or None,
        loss,
        objective.target,
        groups=clusters["train"],
        folds=folds,
        initialised_by_model=tuple(initialised) if from_scratch else (),
        output_units=(loss.shift, loss.scale) if isinstance(loss, ScaledLoss) else None,
    )

    def restore_units(member: nn.Module) -> None:
        if scaler:
            scaler.restore(member)
        if not in_weights:
            adapter.install(member)
        elif isinstance(loss, ScaledLoss) and loss.rewrites:
            loss.restore_units(head_of(member, measured.head))

    def layers() -> dict[str, Layer]:
        found = problem.layers(settings.task.layers)
        return {name: found[name] for name in settings.task.layers or found}

    info = problem.task_info(
        start.kind,
        layers,
        tuning=tuning.digest if tuning else None,
        reshapes=bool(settings.task.layers),
        has_head=has_labels and measured.head is not None,
    )
    splits = train, tuning, conformal, test, clusters
    task = Task(problem, info, manifest, objective.target, *splits, restore_units=restore_units)
    return replace(task, one_shape=len(set().union(*(x.shapes for x in given.values()))) == 1)


def read_splits(
    data: dict[str, Any], model: nn.Module, data_key: str | None, stored: bool
) -> dict[str, Samples]:
    """Each split of the data, with the inputs, columns and classes of the first."""
    given: dict[str, Samples] = {}
    arguments = Arguments.of(model.forward)
    for name, values in data.items():
        datasets.warn_of_weights(values, name)
        split = samples.read(values, name, arguments, next(iter(given.values()), None), data_key)
        if not given and (used := model_inputs.used_names(model, split, name)) != split.names:
            split = samples.read(values, name, replace(arguments, trained_on=used), None, data_key)
        if split.unused and not given:
            log.warning(f"The model does not read {abbreviate(split.unused)} of {name}.")
        given[name] = split
        if stored and data_key is None and getattr(split.source, "is_random", False):
            raise HatchrunError(
                f"The samples of {name} are random, so the store cannot recognise them. Name them "
                "with data_key=..., and change the name whenever the data or its transforms change."
            )
    return given


def fit_together(
    template: nn.Module, given: dict[str, Samples], loss: Loss | None
) -> tuple[dict[str, Samples], Objective]:
    """Give the template its type and its adapter, and the data the types that it then takes.

    The first split decides. The model is then tried on every split.
    """
    train, dtype = next(iter(given.values())), next(template.parameters()).dtype
    types = model_inputs.types(template, train, dtype)
    in_memory = [train.source.targets]
    if torch.int64 not in types and hasattr(train.source, "inputs"):
        in_memory.append(torch.as_tensor(train.source.inputs))
    doubles = [torch.float64 if each.is_floating_point else each for each in types]
    if any(map(user_model.needs_float64, in_memory)) and model_inputs.accepts(
        template, train, doubles, torch.float64
    ):
        log.info("Training in float64, since float32 would lose a column's detail.")
        dtype, types = torch.float64, doubles
    input_dtype = torch.int64 if types == [torch.int64] else dtype
    inputs = model_inputs.described(template, train, types, dtype)
    for name, split in given.items():
        for shapes in split.shapes:
            check_shapes(inputs, shapes, name)
    replace(adapter_of(template) or Adapter(), inputs=inputs).install(template.to(dtype))

    example = first_input(train.source).to(input_dtype)
    with seeded(0):
        user_model.shape_lazy_layers(template, example)
    loss = clone(loss).to("cpu", dtype) if isinstance(loss, nn.Module) else loss
    loss = None if loss is None else on_any_device(loss)
    targets = {name: split.source.targets for name, split in given.items()}
    objective = infer_objective(template, example, targets, train.classes, loss)
    if objective.classes and len(train.target_columns or []) > 1:
        objective = replace(objective, classes=train.target_columns)  # a column for each label
    elif train.are_flags and objective.classes == [0, 1] and train.source.targets[0].numel() == 1:
        objective = replace(objective, classes=[False, True])
    objective.adapter.install(template)
    is_label = objective.target.classifies and not objective.soft

    def convert(name: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        for values in (x, y):
            if values.dtype == torch.float64:
                check_finite(values, name, dtype)
        return x.to(input_dtype), objective.labels(y) if is_label else y.to(dtype)

    description = [str(input_dtype), str(dtype), objective.values if is_label else None]
    converted = {}
    for name, split in given.items():
        source = samples.converted(split.source, partial(convert, name), description)
        user_model.check_runs(template, source, name)
        converted[name] = replace(split, source=source)
    source = next(iter(converted.values())).source
    check_predictions(template, next(source.batches(samples.spread(source, SAMPLES), SAMPLES))[0])
    return converted, objective


def _hold_out_count(
    asked: Validation, given: dict[str, Samples], weights: Weights, comparable: bool
) -> Validation:
    """How many training samples to hold out. None stands for the usual number."""
    if VALIDATION in given and asked != "folds":
        return 0
    if asked is None and getattr(given[TRAIN].source, "is_random", False):
        log.warning(
            "The ensemble will be uncalibrated, and cannot give a coverage: the samples of "
            "train_data are augmented, so they are unlike new inputs. Pass validation_data with "
            "no random transforms."
        )
        return 0
    if weights != Weights.CHECKPOINT:
        return 0 if asked is None and not comparable else asked
    if asked:
        raise HatchrunError(
            "The model may have seen all of train_data: pass validation_data, and no validation."
        )
    log.warning(
        "The ensemble will be uncalibrated, and cannot give a coverage: the trained model may have "
        "seen all of train_data. Pass validation_data that it has not seen."
    )
    return 0


def first_input(source: BatchSource) -> Tensor:
    return next(source.batches(torch.arange(1), 1))[0].contiguous()


def _key(model: nn.Module, loss: Loss, train: BatchSource, start: StartingWeights) -> str:
    """A notebook's classes and lambdas have no source file, so they are known by what they run."""

    class WithLoss(nn.ModuleList):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return loss(model(x), y)

    both = WithLoss([model, loss] if isinstance(loss, nn.Module) else [model])
    calls = trace_digest(both, *next(train.batches(torch.arange(2), 2)))
    origin = start.kind, start.initialised, bool(start.builder)
    weights = [tensors_digest(both.state_dict()), *origin]
    return digest([source_digest(model), calls, weights, train.digest])
