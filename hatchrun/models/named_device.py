"""Running models and losses whose code is tied to one device.

Such code may name a device, as in `x.cuda()`, or hold a tensor that `to` does not move, such as
class weights. hatchrun inspects and widens a model on the CPU, and may train it on any GPU. So
every tensor that such code makes or holds is sent to the device that its input is on.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hatchrun.models.reinit import clone

LIBRARIES = ("torch.", "torchvision.", "timm.")  # their code already uses its input's device

# Copies of tensors on other devices, each with the version of the tensor that was copied. They are
# cached because a CUDA graph cannot make the copy at each step.
_copies = WeakIdKeyDictionary()


def on_cpu(model: nn.Module) -> nn.Module:
    """A copy on the CPU that runs on any device."""
    custom = list(filter(_is_custom, model.modules()))
    attributes = [x for module in custom for x in vars(module).values()]
    names_gpu = any(map(_is_gpu, [*model.parameters(), *attributes]))
    holds_tensor = torch.cuda.is_available() and any(map(torch.is_tensor, attributes))
    copy = clone(model).cpu()
    return _with_hooks(copy) if custom and (names_gpu or holds_tensor) else copy


def on_any_device(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a loss so that it runs on the device of the outputs that it is given."""
    modules = loss.modules() if isinstance(loss, nn.Module) else [loss]
    if not (torch.cuda.is_available() and any(map(_is_custom, modules))):
        return loss
    return _with_hooks(clone(loss)) if isinstance(loss, nn.Module) else partial(_redirected, loss)


def _is_custom(code: object) -> bool:
    return not (getattr(code, "__module__", None) or "").startswith(LIBRARIES)


def _is_gpu(value: Any) -> bool:
    """Whether the value is a GPU device, a GPU's name, or a tensor on a GPU."""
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
        args, kwargs = tree_map(self._moved_off_gpu, (args, kwargs or {}))
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            # CPU tensors are moved only after a call has failed, since some must stay on the CPU,
            # such as the lengths of packed sequences.
            left = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.is_cpu]
            if self.device.type == "cpu" or not left:
                raise
            versions = [self._moved(x)._version for x in left]
            args, kwargs = tree_map_only(Tensor, self._moved, (args, kwargs))
            result = func(*args, **kwargs)
            # The call wrote to a copy, so the original missed the change.
            if versions != [self._moved(x)._version for x in left]:
                raise error
            return result

    def _moved_off_gpu(self, value: Any) -> Any:
        if not _is_gpu(value):
            return value
        return self._moved(value) if isinstance(value, Tensor) else self.device

    def _moved(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device or tensor.requires_grad:
            return tensor.to(self.device)
        copies = _copies.setdefault(tensor, {})
        if self.device not in copies or copies[self.device][0] != tensor._version:
            copies[self.device] = tensor._version, tensor.to(self.device)
        return copies[self.device][1]


def _redirected(loss: Callable[..., Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    with _Redirect(outputs.device):
        return loss(outputs, targets)


def _with_hooks(module: nn.Module) -> nn.Module:
    if _enter not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_enter)
        module.register_forward_hook(_leave, always_call=True)
    return module


def _enter(model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    _Redirect(inputs[0].device).__enter__()


def _leave(*_: Any) -> None:
    if isinstance(mode := _get_current_function_mode(), _Redirect):
        mode.__exit__(None, None, None)
