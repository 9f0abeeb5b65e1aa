"""What one forward pass tells about a network."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from hatchrun.models.attention import AttentionCalls
from hatchrun.models.reinit import with_module
from hatchrun.utils.errors import HatchrunError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
WEIGHTED = (*CONVOLUTIONS, nn.Linear)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class ModelInfo:
    output_shape: tuple[int, ...]  # for one input
    multiply_adds: int  # for one input
    activations: int  # the values of one input, and those that the layers put out for it
    parameters: int
    kernel_weights: int  # those of them that are in convolutions
    layers: list[str]  # the convolutions and linear layers, in the order they run
    head: str | None  # the linear layer whose output is the network's
    batch_norms: int
    normalised: bool  # a BatchNorm follows every layer but the last, so their scale has no effect
    attention: set[str]  # the kinds that it calls: see `AttentionCalls`

    @property
    def output_size(self) -> int:
        return torch.Size(self.output_shape).numel()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, with every module's own mode put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def run_model(model: nn.Module, x: Tensor) -> Any:
    """Call the model, and explain a failure."""
    try:
        return model(x)
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        message = (
            f"The model fails on an input of shape {[*x.shape[1:]]}: {str(error).rstrip('.')}."
        )
        raise HatchrunError(message + index_hint(model, error)) from error


def index_hint(model: nn.Module, error: Exception) -> str:
    """The end of a message, if the error could be that of an index beyond an embedding."""
    tables = embeddings(model) if re.search("out of range|valid range", str(error)) else {}
    limits = [f"0 to {x.num_embeddings - 1} in {name}" for name, x in tables.items()]
    return f" An embedding's indices must be from {', '.join(limits)}." if limits else ""


def embeddings(model: nn.Module) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
    return {k: x for k, x in model.named_modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)}


def inspect_model(model: nn.Module, example: Tensor) -> ModelInfo:
    names = {module: name for name, module in model.named_modules()}
    calls: list[tuple[nn.Module, Tensor]] = []
    versions: dict[int, int] = {}  # an in-place operation raises a tensor's version
    example = torch.cat([example[:1]] * 2)  # `squeeze()` would take a batch of one for an axis

    def note(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            calls.append((module, output))
            versions[id(output)] = output._version

    def is_final(out: Tensor) -> bool:
        same = out.data_ptr() == output.data_ptr() and out._version == versions[id(out)]
        return same and out.shape in (output.shape, (*output.shape, 1))

    hooks = [module.register_forward_hook(note) for module in names if not any(module.children())]
    try:
        with evaluating(model), AttentionCalls() as attention:
            output = run_model(model, example)
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(output, Tensor):
        raise HatchrunError(f"The model must return a tensor, not a {type(output).__name__}.")
    weighted = [(module, out) for module, out in calls if isinstance(module, WEIGHTED)]
    head = [names[m] for m, out in weighted if isinstance(m, nn.Linear) and is_final(out)]
    following = [b for (a, _), (b, _) in pairwise(calls) if isinstance(a, WEIGHTED)]
    norms = sum(isinstance(module, BATCH_NORMS) for module in following)
    return ModelInfo(
        output_shape=tuple(output.shape[1:]),
        multiply_adds=_multiply_adds(model, example, weighted) // len(example),
        activations=(example.numel() + sum(out.numel() for _, out in calls)) // len(example),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        kernel_weights=sum(m.weight.numel() for m in names if isinstance(m, CONVOLUTIONS)),
        layers=list(dict.fromkeys(names[module] for module, _ in weighted)),
        head=head[0] if head else None,
        batch_norms=sum(isinstance(module, BATCH_NORMS) for module in names),
        normalised=0 < norms == len(weighted) - 1,
        attention=attention.kinds,
    )


def _multiply_adds(model: nn.Module, x: Tensor, weighted: list[tuple[Any, Tensor]]) -> int:
    """Of a forward pass. `weighted` has the calls of convolutions and linear layers."""
    counted = sum(layer.weight[0].numel() * out.numel() for layer, out in weighted)
    seen = {id(parameter) for layer, _ in weighted for parameter in layer.parameters()}
    others = any(each.ndim > 1 and id(each) not in seen for each in model.parameters())
    on_tokens = any(isinstance(layer, nn.Linear) and out.ndim > 2 for layer, out in weighted)
    if not (others or on_tokens):  # then that is all, and the counter takes a second to load
        return counted
    with evaluating(model):
        return max(counted, count_multiply_adds(lambda: model(x)))


def count_multiply_adds(run: Callable[[], object]) -> int:
    """Of the matrix products, convolutions and attention that a call makes."""
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    on_cpu = {attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)}
    # Under a function mode, PyTorch's transformer layers take no fused path that hides products.
    with BaseTorchFunctionMode(), FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        run()
    return counter.get_total_flops() // 2


def fastest_memory_format(model: nn.Module, example: Tensor) -> torch.memory_format:
    """Move the model to channels_last if it can run so (`x.view(n, -1)` cannot), and say which."""
    if example.ndim == 4:
        pair = torch.cat([example[:1]] * 2).to(memory_format=torch.channels_last)
        with suppress(RuntimeError), evaluating(model):
            to_memory_format(model, torch.channels_last)(pair)
            return torch.channels_last
        to_memory_format(model, torch.contiguous_format)
    return torch.contiguous_format


def to_memory_format(model: nn.Module, memory_format: torch.memory_format) -> nn.Module:
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=memory_format, copy=True)
    return model


def head_of(model: nn.Module, name: str | None) -> nn.Linear:
    """The last layer, by the name in `ModelInfo.head`."""
    head = None if name is None else model.get_submodule(name)
    if not isinstance(head, nn.Linear):
        raise HatchrunError(
            "This needs a model whose last operation is a Linear layer. Take out any softmax or "
            "sigmoid after it, and give a classifier an output for each class: two for yes or no."
        )
    return head


def without_head(model: nn.Module, head: str | None) -> nn.Module:
    """A view of the model that puts out the features which its head would read."""
    head_of(model, head)
    return with_module(model, str(head), nn.Identity())
