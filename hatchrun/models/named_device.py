"""Models whose own code names a device, as in `torch.zeros(n, device="cuda")` or `x.cuda()`.

hatchrun inspects and widens a model on the CPU, and may train it on any GPU. Hooks send whatever
such a model makes to the device that its input is on.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_map

from hatchrun.models.reinit import clone

LIBRARIES = ("torch.", "torchvision.", "timm.")  # their models follow their input already


def on_cpu(model: nn.Module) -> nn.Module:
    """A copy on the CPU that runs on any device."""
    own = [x for x in model.modules() if not type(x).__module__.startswith(LIBRARIES)]
    values = [*model.parameters(), *(x for module in own for x in vars(module).values())]
    copy = clone(model).cpu()
    if own and any(map(_is_gpu, values)) and _enter not in copy._forward_pre_hooks.values():
        copy.register_forward_pre_hook(_enter)
        copy.register_forward_hook(_leave, always_call=True)
    return copy


def _is_gpu(value: Any) -> bool:
    """Whether it is a GPU, the name of one, or a tensor on one."""
    if isinstance(value, Tensor):
        return value.is_cuda
    return isinstance(value, str | torch.device) and bool(re.fullmatch(r"cuda(:\d+)?", str(value)))


class _Redirect(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0].to(self.device)
        args, kwargs = tree_map(self._moved, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _moved(self, value: Any) -> Any:
        if not _is_gpu(value):
            return value
        return value.to(self.device) if isinstance(value, Tensor) else self.device


def _enter(model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    _Redirect(inputs[0].device).__enter__()


def _leave(*_: Any) -> None:
    if isinstance(mode := _get_current_function_mode(), _Redirect):
        mode.__exit__(None, None, None)
