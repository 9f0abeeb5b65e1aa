"""Attention as two plain matrix products.

On a CPU with AVX-512 bf16 and no AMX, PyTorch's fused attention in bfloat16 takes two to five times
as long.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

MAX_TOKENS = 600  # it holds a matrix of tokens × tokens for each head


class PlainAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = _attention(*args, **kwargs or {}) if func is scaled_dot_product_attention else None
        return func(*args, **kwargs or {}) if result is None else result


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Tensor | None:
    """Only without a mask, dropout or any other option."""
    plain = not rest and not any(isinstance(x, Tensor) or x for x in options.values())
    if not plain or query.dtype != torch.bfloat16 or key.shape[-2] > MAX_TOKENS:
        return None
    scores = (query.contiguous() * query.shape[-1] ** -0.5) @ key.contiguous().mT
    return scores.softmax(-1) @ value.contiguous()
