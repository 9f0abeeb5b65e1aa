"""A stand-in for one GPU. It computes on the CPU, and raises where CUDA would raise or race.

A tensor is on this GPU if its storage has an `origin`: the stream that made it, and when. These
rules are enforced, in the calling thread only:

- An operation does not mix it with a CPU tensor, unless that is a scalar or an index.
- It does not become a NumPy array, and is not drawn with a CPU generator.
- Another stream reads it only after waiting for the one that made it.
- In strict deterministic mode, adaptive max-pooling has no gradient.

There are no CUDA kernels, and a "graph" just takes the step again.
"""

import re
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import MagicMock, patch

import torch
import torch._dynamo  # it looks at `torch.cuda` as it loads, and must see the real one
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hatchrun.kernels.cuda_graph import CudaGraphRunner

DEVICE = torch.device("cuda", 0)
PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
READS_VALUES = re.compile(r"item|tolist|nonzero|equal|__(bool|float|int|index)__")
TAKES_BOTH = re.compile(r"copy_|__set__|_has_compatible_shallow_copy_type|\w+_as")
DRAWS = re.compile(r".*(dropout|rand|bernoulli|normal_|uniform).*")


class Stream:
    """`done` has, for each stream, how many of its operations come before this one's next."""

    def __init__(self, *_):
        self.done = Counter()

    def record_event(self):
        return self.done.copy()

    def wait_event(self, event):
        self.done |= event

    def wait_stream(self, other):
        self.done |= other.done


def origin_of(tensor):
    with torch._C.DisableTorchFunction():
        return None if tensor.is_meta else getattr(tensor.untyped_storage(), "origin", None)


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.default_stream = self.stream = Stream()
        self.finished = Counter()  # the operations that the host has waited for
        self.sync_debug_mode = 0
        self.kept_for = []  # the arguments of each call of `record_stream`

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        given = tensors_in(args, kwargs)
        if name == "_parse_to" or any(map(torch.nn.parameter.is_lazy, given)):
            return func(*args, **kwargs)
        on_gpu = [x for x in given if origin_of(x)]
        if name == "__get__":
            if on_gpu and (key := getattr(func.__self__, "__name__", "")) in PROPERTIES:
                return PROPERTIES[key]
            return self._made(func(*args)) if on_gpu else func(*args)
        if name in ("to", "cpu", "cuda"):
            return self._to(name, *args, **kwargs)
        if kwargs.get("device") is not None:
            if torch.device(kwargs["device"]).type != "cuda":
                return func(*args, **kwargs)
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                return self._to("cuda", func(*args, **kwargs))
        elif not on_gpu:
            return func(*args, **kwargs)
        else:
            self._check_devices(name, args, given)
        return self._launch(func, name, args, kwargs, on_gpu)

    def _launch(self, func, name, args, kwargs, on_gpu):
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        # The GPU has a generator of its own, so the CPU's must not move.
        with torch.random.fork_rng([]) if DRAWS.fullmatch(name) else nullcontext():
            result = func(*args, **kwargs)
        if name in ("copy_", "__set__", "__setitem__"):  # its first argument stays where it is
            return result
        if any(not origin_of(x) for x in tensors_in(result)):  # more than a view or a shape
            self._check_streams(name, on_gpu)
        if "adaptive_max_pool" in name and result.requires_grad:
            result.register_hook(_not_deterministic)
        return self._made(result)

    def _to(self, name, x, *args, **kwargs):
        args = args if name == "to" else (name,)
        device, dtype, _, memory_format = torch._C._nn._parse_to(
            *args, **{key: value for key, value in kwargs.items() if key != "copy"}
        )
        if device is not None and device.type == "meta":
            return x.to(device)
        source = next(iter(tensors_in(args)), x if device is None else None)
        to_gpu = device.type == "cuda" if source is None else bool(origin_of(source))
        moves = to_gpu != bool(origin_of(x))
        copy = moves or kwargs.get("copy", False)
        result = x.to(dtype or x.dtype, copy=copy, memory_format=memory_format)
        if origin_of(x) and result is not x:
            self._check_streams(name, [x])
        if to_gpu:
            self._made(result)
        if moves:
            self._synchronise()
        return result

    def _check_devices(self, name, args, given):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        on_cpu = [x for x in given if x.ndim and not origin_of(x)]
        waits = bool(on_cpu or READS_VALUES.fullmatch(name))
        if name in ("__getitem__", "__setitem__"):
            indices = tensors_in(args[1])
            if not origin_of(args[0]) and any(map(origin_of, indices)):
                raise RuntimeError("indices should be either on cpu or on the same device")
            # Assigning to a slice is a copy, which may cross devices.
            on_cpu = [x for x in on_cpu if indices and all(x is not each for each in indices)]
        if on_cpu and not TAKES_BOTH.fullmatch(name):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if waits:
            self._synchronise()

    def _check_streams(self, name, tensors):
        for stream, count in map(origin_of, tensors):
            if count > max(self.stream.done[stream], self.finished[stream]):
                raise AssertionError(f"{name} reads a tensor that another stream is still making")

    def _made(self, result):
        self.stream.done[self.stream] += 1
        for x in tensors_in(result):
            if not (x.is_meta or origin_of(x)):
                x.untyped_storage().origin = self.stream, self.stream.done[self.stream]
        return result

    def _synchronise(self):
        self.finished |= self.stream.done
        if self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream or self.stream
        try:
            yield
        finally:
            self.stream = before


def _not_deterministic(_):
    if torch.get_deterministic_debug_mode() == 2:
        raise RuntimeError(
            "It has no deterministic kernel, but you set use_deterministic_algorithms"
        )


def _grouped(lists, indices, real=torch._C._group_tensors_by_device_and_dtype):
    """Optimisers group their tensors by device in C++, which sees the CPU."""
    groups = real(lists, indices)
    return {(x[0][0][0].device, dtype): x for (_, dtype), x in groups.items()}


@contextmanager
def simulated_gpu():
    gpu, shared = SimulatedGpu(), MagicMock()
    shared.clone_state.return_value.configure_mock(
        device=DEVICE, get_state=torch.get_rng_state, set_state=torch.set_rng_state
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "simulated",
        "get_device_capability": (9, 0),
        "mem_get_info": (2**36, 2**36),
        "memory_reserved": 0,
        "is_current_stream_capturing": False,
        "get_rng_state": None,
        "set_rng_state": None,
        "device": nullcontext(),
        "default_stream": gpu.default_stream,
    }
    cuda = {name: lambda *_, x=x: x for name, x in answers.items()} | {
        "default_generators": [shared],
        "Stream": Stream,
        "stream": gpu.on_stream,
        "current_stream": lambda *_: gpu.stream,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_debug_mode", mode),
    }

    def autocast(_, *args, real=torch.autocast, **kwargs):
        return real("cpu", *args, **kwargs)

    def record_stream(tensor, stream):
        gpu.kept_for.append((tensor, stream))

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.object(torch, "autocast", autocast))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", record_stream))
        stack.enter_context(patch.object(torch._C, "_group_tensors_by_device_and_dtype", _grouped))
        stack.enter_context(patch.object(CudaGraphRunner, "capture", lambda _, step: step))
        yield stack.enter_context(gpu)
