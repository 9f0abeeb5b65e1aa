"""Faster linear layers and attention for CPUs with AVX-512 bf16 and no AMX.

There PyTorch's float32 `linear` runs at half of oneDNN's speed, and its fused attention in bfloat16
takes two to five times as long as two plain matrix products.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from hatchrun.utils.machine import has_amx, has_bf16

MIN_MODEL_WORK = 2e7  # multiply-adds for one input; a smaller model would only pay the overhead
MIN_WEIGHTS = 2**15
MAX_TOKENS = 600  # plain attention holds a matrix of tokens × tokens for each head


def transformer_kernels(multiply_adds: int, device: torch.device) -> AbstractContextManager[Any]:
    """A context in which a model of this size uses them, if they help on this device."""
    helps = device.type == "cpu" and has_bf16(device) and not has_amx()
    return _Kernels() if helps and multiply_adds >= MIN_MODEL_WORK else nullcontext()


class _Kernels(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        own = _REPLACEMENTS.get(func)
        result = own(*args, **kwargs or {}) if own else None
        return func(*args, **kwargs or {}) if result is None else result


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """oneDNN's has no gradient, so it serves only in prediction."""
    plain = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = input.ndim > 2 and weight.numel() >= MIN_WEIGHTS and not input.is_nested
    if torch.is_grad_enabled() or not (plain and large):
        return None
    return torch.ops.mkldnn._linear_pointwise(input.contiguous(), weight, bias, "none", [], "")


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Tensor | None:
    """Only without a mask, dropout or any other option."""
    plain = not rest and not any(isinstance(x, Tensor) or x for x in options.values())
    if not plain or query.dtype != torch.bfloat16 or key.shape[-2] > MAX_TOKENS:
        return None
    scores = (query.contiguous() * query.shape[-1] ** -0.5) @ key.contiguous().mT
    return scores.softmax(-1) @ value.contiguous()


_REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    linear: _linear,
    scaled_dot_product_attention: _attention,
}
