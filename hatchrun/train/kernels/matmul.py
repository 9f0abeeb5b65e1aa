"""Which library multiplies matrices on this CPU.

PyTorch gives float32 products to MKL, which does not use AVX-512 on AMD's CPUs and so runs at under
half of oneDNN's speed there. PyTorch turns to oneDNN only when it may round to bfloat16. Without
AMX, oneDNN makes no use of that permission, which is checked before it is given.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any, cast

import torch

from hatchrun.models.inspection import ModelInfo
from hatchrun.train.kernels.attention import PlainAttention
from hatchrun.utils.machine import has_amx, has_bf16

ONEDNN_FROM = 2e5  # multiply-adds for one input; a smaller model would only pay the overhead

_lock, _users = Lock(), list[str]()  # each open context's; the first holds the setting to restore


@contextmanager
def faster_products(model: ModelInfo | None, device: torch.device) -> Iterator[None]:
    """In this context and this thread, the model uses oneDNN and plain attention if they help."""
    with ExitStack() as stack:
        suits = device.type == "cpu" and has_bf16(device) and not has_amx()
        if suits and model and model.multiply_adds >= ONEDNN_FROM:
            # Fused attention makes many tiny products, which take oneDNN up to 20 times as long.
            if "other" not in model.attention and _onednn_keeps_float32():
                stack.enter_context(_allowing_bf16())
            if "plain" in model.attention:
                stack.enter_context(PlainAttention())
        yield


def uses_onednn(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 or (dtype == torch.float32 and bool(_users))


@contextmanager
def _allowing_bf16() -> Iterator[None]:
    """The setting belongs to the process, and several threads may predict at once."""
    setting = cast(Any, torch.backends.mkldnn).matmul
    with _lock:
        _users.append(setting.fp32_precision)
        setting.fp32_precision = "bf16"
    try:
        yield
    finally:
        with _lock:
            setting.fp32_precision = _users.pop()


@cache
def _onednn_keeps_float32() -> bool:
    x = torch.arange(2 * 128 * 128.0).sin().view(2, 128, 128)
    with _allowing_bf16(), torch.autocast("cpu", enabled=False):
        products = x @ x, (x[0] @ x[0], x[1] @ x[1])
    exact = x.double() @ x.double()
    return all((y - exact).abs().max() < 1e-4 for y in (products[0], torch.stack(products[1])))
