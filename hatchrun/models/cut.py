"""Cut a model into a trunk and a top, at a module whose output is all that the rest reads.

Neither half is rewritten, so both run the model's original code under its original names. The trunk
is the model, stopped at that module. The top is the model with a stub in place of each module of
the trunk: the last stub returns the trunk's output, and the others return placeholders that nothing
depends on.
"""

import copy
import threading
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from hatchrun.models.inspection import evaluating
from hatchrun.models.reinit import clone, with_module
from hatchrun.models.trace import VALUE_READS, Call, Trace, record

_TRACED_BATCH = 2
_running = threading.local()  # `activation` is the trunk's latest output in this thread


@dataclass(frozen=True, eq=False)
class Cut:
    name: str  # the name of the trunk's last module
    stubs: dict[str, Any]  # the trunk's modules, with the shapes that they return
    frozen: frozenset[str]  # the parameters that the trunk uses
    example: Tensor  # the model's input, on the meta device
    top_fraction: float  # the fraction of the model's multiply-adds that are in the top

    def trunk(self, model: nn.Module) -> nn.Module:
        """A view of `model` that returns the output of the module `name`."""
        last = _hookable(model.get_submodule(self.name))
        last.register_forward_hook(_stop)
        return _Trunk(with_module(model, self.name, last))

    def top(self, model: nn.Module) -> nn.Module:
        """A copy of the rest of `model`, which takes the trunk's output."""
        for name, shapes in self.stubs.items():
            stub = _Stub(model.get_submodule(name), None if name == self.name else shapes)
            model = with_module(model, name, stub)
        top = clone(model)
        for name, parameter in top.named_parameters():
            # A trunk parameter that is outside the trunk's modules, such as a class token.
            if name in self.frozen:
                parameter.requires_grad_(False)
        top.register_forward_pre_hook(_Entry(self.example), prepend=True)
        return top

    def join(self, model: nn.Module, top: nn.Module) -> nn.Module:
        """A view that runs the trunk of `model` and then `top`, on the model's usual inputs."""
        whole = _hookable(top)
        hooks = whole._forward_pre_hooks.items()
        whole._forward_pre_hooks = OrderedDict(x for x in hooks if not isinstance(x[1], _Entry))
        return reduce(lambda m, x: with_module(m, x, model.get_submodule(x)), self.stubs, whole)

    def split(self, weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Split a state dict into the trunk's weights and the top's."""
        prefixes = tuple(f"{name}." for name in self.stubs)
        trunk = {key: value for key, value in weights.items() if key.startswith(prefixes)}
        return trunk, {key: value for key, value in weights.items() if key not in trunk}

    def preserves_function(self, model: nn.Module, example: Tensor) -> bool:
        """Whether the trunk followed by the top gives the model's outputs.

        The batch size differs from the traced one, to catch code that depends on it.
        """
        x = example[[0] * (_TRACED_BATCH + 1)]
        trunk, top = self.trunk(model), self.top(model)
        _running.checking = True
        try:
            with evaluating(model), evaluating(trunk), evaluating(top):
                return torch.allclose(top(trunk(x.clone())), model(x), 1e-4, 1e-5)
        except Exception:  # the model's own code may raise anything when it meets a stub
            return False
        finally:
            _running.checking = False


def find_cuts(model: nn.Module, example: Tensor) -> dict[str, Cut]:
    """The cuts that leave weights to train in the top, by name, from the input onwards."""
    x = example[[0] * _TRACED_BATCH]
    traces = [record(model, (x,), training=training) for training in (False, True)]
    nodes = [node for trace in traces for node in trace.graph.nodes]
    if any(trace.error for trace in traces) or any(map(_reads_values, nodes)):
        return {}
    in_training = {call.name for call in _bottlenecks(traces[1])}
    trace, cuts = traces[0], {}
    nodes, counts = list(trace.graph.nodes), Counter(call.name for call in trace.calls)
    work = [_multiply_adds(node) for node in nodes]
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for call in _bottlenecks(trace):
        frozen, rest = _parameters(nodes[: call.end]), _parameters(nodes[call.end :])
        if call.name not in in_training or counts[call.name] > 1 or not frozen:
            continue
        # A module's submodules return before it does. Once it has returned, its stub replaces
        # theirs.
        stubs: dict[str, Any] = {}
        for each in trace.calls[: trace.calls.index(call) + 1]:
            if counts[each.name] == 1:
                stubs = {k: v for k, v in stubs.items() if not k.startswith(f"{each.name}.")}
                stubs[each.name] = each.shapes
        if rest & trainable and not rest & frozen:
            fraction = sum(work[call.end :]) / max(1, sum(work))
            cuts[call.name] = Cut(call.name, stubs, frozenset(frozen), x.to("meta"), fraction)
    return cuts


def _bottlenecks(trace: Trace) -> list[Call]:
    """The module calls after which nothing else that was computed from the input is used."""
    position = {node: index for index, node in enumerate(trace.graph.nodes)}
    last_use = {
        node: max(map(position.__getitem__, node.users))
        for node in position
        if node.meta["varies"] and node.users
    }

    def is_bottleneck(call: Call) -> bool:
        alive = [node for node, last in last_use.items() if position[node] < call.end <= last]
        return alive == [call.output] and call.shapes.shape[:1] == (_TRACED_BATCH,)

    return [call for call in trace.calls if call.name and is_bottleneck(call)]


def _reads_values(node: fx.Node) -> bool:
    return node.meta["op"] in VALUE_READS and node.meta["varies"] and node.meta["shape"] is None


def _parameters(nodes: list[fx.Node]) -> set[str]:
    """The names of the parameters and buffers that these operations read."""
    operands = (operand for node in nodes for operand in node.all_input_nodes)
    return {str(operand.target) for operand in operands if operand.op == "get_attr"}


def _multiply_adds(node: fx.Node) -> int:
    """A rough count for a convolution, a linear layer or attention's projections; otherwise 0."""
    if node.op != "call_function" or not node.meta["shape"]:
        return 0
    shapes = [x.meta["shape"] for x in node.all_input_nodes[1:] if x.op == "get_attr"]
    weights = [torch.Size(shape) for shape in shapes if len(shape) > 1]
    if node.meta["op"].startswith(("conv", "linear")) and weights:
        return torch.Size(node.meta["shape"]).numel() * weights[0][1:].numel()
    is_attention = "attention" in node.meta["op"]
    return (
        is_attention * torch.Size(node.meta["shape"][:-1]).numel() * sum(x.numel() for x in weights)
    )


def _hookable(module: nn.Module) -> nn.Module:
    """A view of the module to which hooks can be added without affecting the original."""
    view = copy.copy(module)
    view._forward_hooks = module._forward_hooks.copy()
    view._forward_pre_hooks = module._forward_pre_hooks.copy()
    return view


class _Reached(Exception):
    """Ends the model's `forward` after the trunk."""


def _stop(module: nn.Module, inputs: Any, output: Tensor) -> None:
    # torch.export cannot trace through an exception. During an export the rest of the model
    # therefore runs, and is later dropped as unused. It may write to the output in place, hence the
    # copy.
    _running.activation = output.clone() if torch.compiler.is_exporting() else output
    if not torch.compiler.is_exporting():
        raise _Reached


class _Trunk(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        _running.activation = None
        with suppress(_Reached):
            self.model(x)
        if _running.activation is None:
            raise RuntimeError("The model did not call the last module of its trunk.")
        return _running.activation


@dataclass(frozen=True)
class _Entry:
    """A top's first hook: saves the activation for the last stub, and passes on a placeholder."""

    example: Tensor

    def __call__(self, top: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        _running.activation = inputs[0]
        return _placeholder(self.example)


class _Stub(nn.Module):
    def __init__(self, module: nn.Module, shapes: Any) -> None:
        super().__init__()
        self.shapes = shapes
        for key, value in vars(module).items():  # the model may read sizes from its submodules
            if key not in vars(self) and isinstance(value, int | float | str | tuple):
                setattr(self, key, value)

    def forward(self, *_: Any, **__: Any) -> Any:
        if self.shapes is None:
            return _running.activation.clone()  # a copy, since the top may write to it in place
        return tree_map_only(Tensor, _placeholder, self.shapes)


def _placeholder(traced: Tensor) -> Tensor:
    activation, shape = _running.activation, list(traced.shape)
    if shape and shape[0] % _TRACED_BATCH == 0:
        shape[0] = shape[0] // _TRACED_BATCH * activation.shape[0]
    unset = torch.empty(shape, dtype=traced.dtype, device=activation.device)
    if not traced.is_floating_point():  # it may be used as an index
        return unset.zero_()
    # During the check, NaN exposes a top that reads a placeholder. At other times, filling it would
    # only waste time.
    return unset.fill_(torch.nan) if getattr(_running, "checking", False) else unset
