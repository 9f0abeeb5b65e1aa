"""How float32 products are computed: by which library on a CPU, and how precisely on a GPU.

PyTorch gives float32 matrix products to MKL, which does not use AVX-512 on AMD's CPUs and so runs
at under half of oneDNN's speed there. PyTorch uses oneDNN only if it is allowed to round to
bfloat16. On a CPU without AMX, oneDNN stays in float32 even when it is allowed to round. This
module checks that, and only then allows it.

On a GPU, cuDNN by default rounds float32 to TF32, which has only three digits.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from threading import Lock
from typing import Any, cast

import torch

from hatchrun.kernels.attention import PlainAttention
from hatchrun.models.inspection import ModelInfo
from hatchrun.utils.machine import has_amx, has_bf16

ONEDNN_FROM = 2e5  # multiply-adds for one input; a smaller model would only pay the overhead

_lock = Lock()
# For each setting, the value that each open context found on entry. The first is the original
# value, which is restored last.
_found = defaultdict[str, list[object]](list)


@contextmanager
def matmul_settings(
    model: ModelInfo | None, device: torch.device, tf32: bool = False
) -> Iterator[None]:
    """Run a model inside this context, in the thread that entered it.

    On a CPU the model then uses oneDNN and plain attention if they help. On a GPU, float32 is
    rounded to TF32 only if `tf32` allows it.
    """
    with ExitStack() as stack:
        if device.type == "cuda" and not tf32:
            # PyTorch raises if the caller has set a precision per operation. Their choice then
            # applies.
            with suppress(RuntimeError):
                stack.enter_context(_holding(torch.backends.cudnn, "allow_tf32", False))
        suits = device.type == "cpu" and has_bf16(device) and not has_amx()
        if suits and model and model.multiply_adds >= ONEDNN_FROM:
            # Fused attention makes many tiny products, which take oneDNN up to 20 times as long.
            if "other" not in model.attention and _onednn_stays_in_float32():
                stack.enter_context(_allowing_bf16())
            if "plain" in model.attention:
                stack.enter_context(PlainAttention())
        yield


def uses_onednn(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 or (dtype == torch.float32 and bool(_found["fp32_precision"]))


def _allowing_bf16() -> AbstractContextManager[None]:
    return _holding(cast(Any, torch.backends.mkldnn).matmul, "fp32_precision", "bf16")


@contextmanager
def _holding(backend: object, setting: str, value: object) -> Iterator[None]:
    """Set a backend's setting inside the block.

    The setting is global to the process, and several threads may predict at once, hence the lock.
    """
    with _lock:
        _found[setting].append(getattr(backend, setting))
        setattr(backend, setting, value)
    try:
        yield
    finally:
        with _lock:
            setattr(backend, setting, _found[setting].pop())


@cache
def _onednn_stays_in_float32() -> bool:
    x = torch.arange(2 * 128 * 128.0).sin().view(2, 128, 128)
    with _allowing_bf16(), torch.autocast("cpu", enabled=False):
        products = x @ x, (x[0] @ x[0], x[1] @ x[1])
    exact = x.double() @ x.double()
    return all((y - exact).abs().max() < 1e-4 for y in (products[0], torch.stack(products[1])))
