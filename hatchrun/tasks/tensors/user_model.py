"""Preparing a user's module, or a function that builds one, for training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.data.batches import BatchSource, in_order
from hatchrun.data.tensors import samples
from hatchrun.models.adapter import Adapter, adapter_of
from hatchrun.models.forward import outputs_on
from hatchrun.models.inspection import embeddings, evaluating, run_model
from hatchrun.models.named_device import on_cpu
from hatchrun.models.reinit import clone, seeded
from hatchrun.utils.errors import HatchrunError

FAR = 1e4  # a column this many standard deviations from 0 loses its detail in float32
EXTREME = 1e15  # float32 cannot square a column whose scale is above this, or below its inverse
SCORED = 256  # the samples on which a model is scored, to tell whether it has been trained


def prepared(model: Any, seed: int = 0) -> nn.Module:
    """A copy on the CPU, without DataParallel or torch.compile, in float32 unless it is float64."""
    if callable(model) and not isinstance(model, nn.Module):
        try:
            with seeded(seed):
                model = model()
        except TypeError as error:
            raise HatchrunError(
                f"A function that builds the model must need no arguments: {error}."
            ) from error
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise HatchrunError(
            "model must be an nn.Module with parameters to train, or a function that returns one."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return prepared(model.module)
    if isinstance(compiled := getattr(model, "_orig_mod", None), nn.Module):
        return prepared(compiled)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.layout != torch.strided:
            raise HatchrunError(f"The model's {name} is a sparse tensor. Store it with to_dense().")
    adapter = adapter_of(model) or Adapter()  # an ensemble's member may have one
    copy = adapter.only_units().install(on_cpu(model))
    for table in embeddings(copy).values():
        table.sparse = False  # the optimisers take dense gradients
    return copy if next(model.parameters()).dtype == torch.float64 else copy.float()


def in_container(model: Any) -> Any:
    """Wrap a model that is a single layer in a Sequential. For a builder, wrap what it builds."""
    if not isinstance(model, nn.Module):
        return lambda: in_container(model())
    adapter = adapter_of(model) or Adapter()
    return adapter.install(nn.Sequential(Adapter().install(clone(model))))


def shape_lazy_layers(model: nn.Module, example: Tensor) -> None:
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with evaluating(model):
            run_model(model, torch.cat([example[:1]] * 2))


def needs_float64(values: Tensor) -> bool:
    """Whether this is a table with a column that float32 cannot hold, such as a timestamp."""
    if values.ndim > 2:
        return False
    values = values[:: len(values) // 10_000 + 1].double()
    std, mean = torch.std_mean(values, 0)
    extreme = (std > EXTREME) | (std < 1 / EXTREME) | (mean.abs() > FAR * std)
    return bool((extreme & (values != values[0]).any(0)).any())


def check_runs(model: nn.Module, source: BatchSource, name: str) -> None:
    """Run the model on one batch. With embeddings, run every batch to find indices out of range."""
    with evaluating(model):
        for x, _ in in_order(source, 256 if embeddings(model) else 2):
            try:
                run_model(model, x.contiguous())
            except HatchrunError as error:
                raise HatchrunError(f"In {name}: {error}") from error
            if not embeddings(model):
                break


def skill_on(source: BatchSource, classifies: bool) -> Callable[[nn.Module], float]:
    """A function that scores a model on a sample of `source`.

    The score is the fraction of a constant guess's error that the model removes, so 1 is perfect.
    """
    rows = samples.spread(source, SCORED)

    def skill(model: nn.Module) -> float:
        batches = source.batches(rows, 32)
        outputs, y = outputs_on(model, torch.contiguous_format, batches)
        if classifies:
            y = y.argmax(1) if y.ndim > 1 else y
            error = nn.functional.cross_entropy(outputs, y)
            guess = torch.special.entr(y.bincount() / len(y)).sum()
        elif outputs.numel() == y.numel():
            y = y.reshape(outputs.shape)
            error, guess = (outputs - y).square().mean(), y.var(0).mean()
        else:
            return 0.0
        return float((1 - error / guess).nan_to_num(0, 0, 0))

    return skill
