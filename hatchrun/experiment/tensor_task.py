"""A task from Python objects: a module, and tensors or a Dataset."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data import samples
from hatchrun.data.batches import BatchSource
from hatchrun.data.split import usual_validation
from hatchrun.experiment.column_scaler import ColumnScaler
from hatchrun.experiment.regression import ScaledLoss, regression_loss
from hatchrun.experiment.task import Task
from hatchrun.methods.base import Loss
from hatchrun.methods.planner import TaskInfo
from hatchrun.methods.widths import Layer
from hatchrun.models.custom import source_digest
from hatchrun.models.describe import describe
from hatchrun.models.inspection import head_of, inspect_model
from hatchrun.models.reinit import clone, reinitialise
from hatchrun.models.trace import trace_digest
from hatchrun.settings import Settings
from hatchrun.train.problem import Problem
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest


def tensor_task(
    settings: Settings,
    model: nn.Module,
    data: dict[str, Any],
    loss: Loss | None,
    trained: bool,
    data_key: str | None,
    stored: bool,
) -> Task:
    """`data` is by argument name. If the networks are `stored`, their keys must be lasting."""
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise HatchrunError("loss must be a function or an instance, such as nn.L1Loss().")
    template, columns = _template(model), samples.columns_of(data["train_data"])
    dtype = next(template.parameters()).dtype
    sources = {
        name: samples.source_of(x, name, dtype, columns, data_key) for name, x in data.items()
    }
    train, example = sources["train_data"], _example(sources["train_data"])
    measured, classifies = inspect_model(template, example), not train.targets.is_floating_point()
    for name, source in sources.items():
        if stored and data_key is None and getattr(source, "is_random", False):
            raise HatchrunError(
                f"The samples of {name} are random, so the store cannot recognise them. Name them "
                "with data_key=..., and change the name whenever the data or its transforms change."
            )
        inspect_model(template, _example(source))
        if classifies:
            _check_labels(source.targets, measured.output_shape, name)
    empty = samples.take(train, torch.arange(0))
    held_out = sources.get("validation_data", empty)
    if classifies and not held_out:
        train, held_out = _hold_out(train, trained, settings.validation)
    conformal, tuning = samples.divide(held_out, len(held_out) // 2)

    manifest = {"architecture": describe(template, example), "columns": columns}
    names = list(map(str, getattr(data["train_data"], "classes", [])))  # as torchvision has them
    manifest["classes"] = names if classifies and measured.output_shape == (len(names),) else None
    loss = clone(loss).cpu() if isinstance(loss, nn.Module) else loss
    if not classifies:
        head = None if measured.head is None else head_of(template, measured.head)
        loss = regression_loss(loss, train.targets, measured.output_shape, head, trained)
    scaler = None if trained else ColumnScaler.of(template, measured.layers, train)
    seen = [scaler.source(x) if scaler else x for x in (train, tuning)]
    build, loss = partial(reinitialise, template, strict=False), loss or nn.functional.cross_entropy
    key = _key(template if trained else build(0), loss, seen[0]) if stored else "library"
    problem = Problem(key, template, build, example, seen[0], seen[1] or None, loss, classifies)

    def restore_units(member: nn.Module) -> None:
        if scaler:
            scaler.restore(member)
        if isinstance(loss, ScaledLoss) and loss.rewrites:
            loss.restore_units(head_of(member, measured.head))

    def layers() -> dict[str, Layer]:
        found = problem.layers(settings.task.layers)
        return {name: found[name] for name in settings.task.layers or found}

    weights, reshapes = "checkpoint" if trained else "scratch", bool(settings.task.layers)
    info = TaskInfo(key, len(train), tuning.digest if tuning else None, weights, layers, reshapes)
    test = sources.get("test_data", empty)
    return Task(
        problem, info, train, tuning, conformal, test, manifest, restore_units=restore_units
    )


def _example(source: BatchSource) -> Tensor:
    return next(source.batches(torch.arange(1), 1))[0].contiguous()


def _key(model: nn.Module, loss: Loss, train: BatchSource) -> str:
    """A notebook's classes and lambdas have no source file, so they are known by what they run."""

    class WithLoss(nn.ModuleList):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return loss(model(x), y)

    both = WithLoss([model, loss] if isinstance(loss, nn.Module) else [model])
    calls = trace_digest(both, *next(train.batches(torch.arange(2), 2)))
    return digest([source_digest(model), calls, tensors_digest(both.state_dict()), train.digest])


def _template(model: nn.Module) -> nn.Module:
    """A copy on the CPU, out of any wrapper, in float32 unless it is in float64."""
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise HatchrunError("model must be an nn.Module with parameters to train.")
    if isinstance(model, torch.jit.ScriptModule):
        raise HatchrunError("A TorchScript model cannot be widened. Pass the original module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _template(model.module)
    if isinstance(compiled := getattr(model, "_orig_mod", None), nn.Module):
        return _template(compiled)
    template = clone(model).cpu()
    return template if next(model.parameters()).dtype == torch.float64 else template.float()


def _hold_out(
    source: BatchSource, trained: bool, count: int | None
) -> tuple[BatchSource, BatchSource]:
    if count is None:
        count = 0 if trained else usual_validation(len(source))
    elif count and trained:
        raise HatchrunError("The model may have seen all of train_data: pass validation_data.")
    if count > len(source) - 2:
        raise HatchrunError(f"validation={count} leaves too little of {len(source)} samples.")
    return (
        samples.divide(source, count)[::-1]
        if count
        else (source, samples.take(source, torch.arange(0)))
    )


def _check_labels(labels: Tensor, shape: tuple[int, ...], name: str) -> None:
    if labels.is_floating_point():
        raise HatchrunError(f"train_data has class labels, but {name} has floats. Use y.long().")
    if len(shape) != 1 or labels.ndim != 1 or shape[0] < 2:
        raise HatchrunError(
            f"Whole-number targets in {name} mean one class for each sample, so the model must "
            f"give a logit for each class (two for yes or no), not shape {[*shape]}. For "
            "regression, use float targets."
        )
    if labels.min() < 0 or labels.max() >= shape[0]:
        raise HatchrunError(
            f"{name} has labels from {labels.min()} to {labels.max()}, but the model's "
            f"{shape[0]} outputs are the classes 0 to {shape[0] - 1}."
        )
