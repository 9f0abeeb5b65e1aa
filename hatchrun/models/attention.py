"""Which kinds of attention a network uses."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


def plain_arguments(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The query, key and value of a call to `scaled_dot_product_attention`.

    None if the call also has a mask, dropout or any other option.
    """
    plain = not rest and not any(isinstance(x, Tensor) or x for x in options.values())
    return (query, key, value) if plain else None


class AttentionCalls(TorchFunctionMode):
    """Records whether a model calls fused attention without options ("plain") or otherwise."""

    def __init__(self) -> None:
        self.kinds: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention and plain_arguments(*args, **kwargs or {}):
            self.kinds.add("plain")
        elif func in (scaled_dot_product_attention, multi_head_attention_forward):
            self.kinds.add("other")
        return func(*args, **kwargs or {})
