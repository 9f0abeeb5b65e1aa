"""Attention as two plain matrix products.

On a CPU with AVX-512 bf16 and no AMX, PyTorch's fused attention takes two to five times as long as
this in bfloat16. In float32 it is slower still once matrix products go to oneDNN: see `matmul`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from hatchrun.models.attention import plain_arguments

MAX_TOKENS = 600  # a limit on memory: each head needs a matrix of tokens × tokens


class PlainAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention and (
            plain := plain_arguments(*args, **kwargs or {})
        ):
            query, key, value = plain
            if query.dtype != torch.float64 and key.shape[-2] <= MAX_TOKENS:
                scores = (query.contiguous() * query.shape[-1] ** -0.5) @ key.contiguous().mT
                return scores.softmax(-1) @ value.contiguous()
        return func(*args, **kwargs or {})
