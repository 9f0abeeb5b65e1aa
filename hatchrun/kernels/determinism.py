"""Deterministic GPU kernels. Autotuning and atomic sums would give another result each run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def deterministic(device: torch.device, strict: bool) -> Iterator[None]:
    """Use deterministic kernels. An operation without one raises if `strict`, and otherwise warns.

    Attention takes its deterministic kernel only in strict mode.
    """
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn  # `cudnn.flags` would also reset the caller's TF32 setting
    memory: Any = torch.utils.deterministic
    before = cudnn.deterministic, cudnn.benchmark, memory.fill_uninitialized_memory
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn.deterministic, cudnn.benchmark, memory.fill_uninitialized_memory = True, False, False
    was_strict = enabled and not warn_only
    torch.use_deterministic_algorithms(True, warn_only=not (strict or was_strict))
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark, memory.fill_uninitialized_memory = before
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def lacks_deterministic_kernel(error: Exception) -> bool:
    """PyTorch has no exception class for this error, but its message names the setting."""
    return "use_deterministic_algorithms" in str(error)
