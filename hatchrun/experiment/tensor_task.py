"""A model and data from Python, checked and posed as a problem to train on."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data import samples
from hatchrun.data.batches import BatchSource
from hatchrun.data.split import usual_validation
from hatchrun.experiment.column_scaler import ColumnScaler
from hatchrun.experiment.regression import regression_loss
from hatchrun.models.inspection import head_of, inspect_model
from hatchrun.models.reinit import clone, reinitialise
from hatchrun.train.problem import Loss, Problem
from hatchrun.utils.errors import HatchrunError


@dataclass(frozen=True)
class Posed:
    problem: Problem
    held_out: tuple[
        BatchSource | None, BatchSource | None
    ]  # for the temperature, and the conformal thresholds
    units: ColumnScaler | None
    classes: list[str] | None
    columns: list[str] | None


def pose(
    model: nn.Module,
    data: Any,
    trained: bool,
    loss: Loss | None,
    validation_data: Any,
    validation: int | None,
) -> Posed:
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise HatchrunError("loss must be a function or an instance, such as nn.L1Loss().")
    template = _template(model)
    dtype = next(template.parameters()).dtype
    source = samples.source_of(data, "train_data", dtype)
    example, targets = samples.look(source, "train_data")
    measured = inspect_model(template, example)
    held_out = tuning = conformal = None
    columns = samples.columns_of(data)
    if validation_data is not None:
        held_out = samples.source_of(validation_data, "validation_data", dtype, columns)
    shape, classifies = measured.output_shape, not targets.is_floating_point()
    loss = clone(loss).cpu() if isinstance(loss, nn.Module) else loss
    if classifies:
        loss = loss or nn.functional.cross_entropy
        _check_labels(targets, shape, "train_data")
        if held_out is None:
            source, held_out = _hold_out(source, trained, validation)
        if held_out:
            other, labels = samples.look(held_out, "validation_data")
            inspect_model(template, other)
            _check_labels(labels, shape, "validation_data")
            conformal, tuning = samples.divide(held_out, len(held_out) // 2)
    else:
        head = None if measured.head is None else head_of(template, measured.head)
        loss = regression_loss(loss, targets, shape, head, trained)
    build = partial(reinitialise, template, strict=False)
    units = (
        None
        if trained or not measured.layers
        else ColumnScaler.of(template, measured.layers[0], source)
    )
    source = units.source(source) if units else source
    problem = Problem("library", template, build, example, source, None, loss, classifies)
    names = list(map(str, getattr(data, "classes", [])))  # as torchvision's data sets have
    classes = names if classifies and shape == (len(names),) else None
    return Posed(problem, (tuning, conformal), units, classes, columns)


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
) -> tuple[BatchSource, BatchSource | None]:
    if count is None:
        count = 0 if trained else usual_validation(len(source))
    elif count and trained:
        raise HatchrunError("The model may have seen all of train_data: pass validation_data.")
    if count > len(source) - 2:
        raise HatchrunError(f"validation={count} leaves too little of {len(source)} samples.")
    return samples.divide(source, count)[::-1] if count else (source, None)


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
