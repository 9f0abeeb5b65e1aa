"""Record what a model does to an example input, as a torch.fx graph.

The graph is taken from a real run, at the level of torch functions. Unlike symbolic tracing this
sees inside torch's own modules and through Python that branches on shapes, and unlike
torch.export it takes no longer than the forward pass.
"""

import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hatchrun.models.unsaved import unsaved_tensors, values_digest
from hatchrun.utils.files import digest


def names(text: str) -> set[str]:
    return set(text.split())


LAYERS = {"linear"} | {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
VALUE_READS = names(
    "item tolist numpy array bool int float index contains equal allclose is_nonzero"
)
# Casts are left out of the graph. Whether one does anything depends on the device and dtype, and
# the graph must be the same for all of them.
_CASTS = names("to type type_as float double half bfloat16 contiguous cpu cuda")


@dataclass(frozen=True)
class Call:
    """One call of a submodule."""

    name: str
    start: int  # `start` and `end` count the graph's nodes before and after the call
    end: int
    output: fx.Node | None  # None unless the call returned a single tensor
    shapes: Any  # the call's result, with each tensor on the meta device


@dataclass
class Trace:
    """One forward pass.

    Each node's `meta` has its `op`, `shape` and `module`, and whether it `varies` with the input.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    # With `record_values`: the input of each Conv and Linear layer, and the model's outputs.
    values: list[tuple[fx.Node, Tensor]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # in the order in which they returned
    # Tensors that are neither parameters nor buffers.
    constants: list[Tensor] = field(default_factory=list)
    error: Exception | None = None


def describe(node: fx.Node) -> str:
    """An operation and where it is, for a message."""
    if node.op == "output":
        return "the model's output"
    return f"`{node.meta['op']}` in {node.meta['module'] or 'forward'}"


def trace_digest(model: nn.Module, *inputs: Tensor) -> str:
    """A digest of the operations that a model runs in eval and training mode, with constants.

    With the model's state dict, that is all that its outputs depend on.
    """
    traces = [record(model, inputs, training=training) for training in (False, True)]
    calls = [repr((x.meta["op"], x.args, x.kwargs)) for t in traces for x in t.graph.nodes]
    in_eval, in_training = (values_digest(trace.constants) for trace in traces)
    # The `repr` of an array shows only some of its values.
    arguments = tree_leaves([(x.args, dict(x.kwargs)) for t in traces for x in t.graph.nodes])
    others = [x for x in arguments if isinstance(x, np.ndarray)] + unsaved_tensors(model, *inputs)
    # These two are left out where they add nothing, which keeps the keys of most models.
    extra = [in_eval] * bool(traces[0].constants and in_eval != in_training)
    extra += [values_digest(others)] * bool(others)
    return digest([calls, in_training, *extra])


def is_unused(node: fx.Node) -> bool:
    """Whether the node is an unused extra result, such as the indices of a maximum."""
    return node.target is operator.getitem and not node.users


def is_mask_test(node: fx.Node) -> bool:
    """Whether Python asks a yes or no of the input's indices or masks, as in `if mask.all():`."""
    return node.meta["op"] == "bool" and node.meta["shape"] is None and node.meta["of_indices"]


def state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers; a tied tensor appears once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def record(
    model: nn.Module,
    inputs: tuple[Any, ...],
    *,
    training: bool = False,
    record_values: bool = False,
    double: bool = False,
    other_way: bool = False,
) -> Trace:
    """Run the model. If it raises, the trace ends there and holds the error.

    With `double`, a float64 model stays in float64 even where its code casts to another type.
    With `other_way`, each `is_mask_test` gets the opposite answer, to show the other path.
    """
    device = next((tensor.device for tensor in state(model).values()), torch.device("cpu"))
    recorder = _Recorder(model, record_values, double, other_way)
    # Copies, since a model may write to its input.
    inputs = tree_map_only(Tensor, lambda x: recorder.promote(x.to(device, copy=True)), inputs)
    for tensor in _tensors(inputs):
        recorder.add("placeholder", "input", "input", tensor)
    with _sandbox(model, training, device), recorder.following_modules(), torch.no_grad():
        try:
            with recorder:
                outputs = list(_tensors(model(*inputs)))
        except Exception as error:  # the model's own code may raise anything
            recorder.trace.error = error
        else:
            recorder.finish(outputs)
    return recorder.trace


@contextmanager
def _sandbox(model: nn.Module, training: bool, device: torch.device) -> Iterator[None]:
    """Set the mode and fix the random draws; then undo whatever the run did to the model."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    # A cache that one run fills would change the graph of the next.
    containers = [
        (value, value.copy())
        for module in modes
        for value in (vars(module), *vars(module).values())
        if type(value) in (dict, list)
    ]
    python_rng = random.getstate()
    for module in modes:
        # BatchNorm has the same graph in both modes, and cannot train on a batch of one.
        module.training = training and not isinstance(module, nn.modules.batchnorm._BatchNorm)
    try:
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            yield
    finally:
        random.setstate(python_rng)
        for module, mode in modes.items():
            module.training = mode
        for buffer, saved in buffers:
            buffer.data = saved
        for container, contents in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)


def _tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in a tensor, a container or a dataclass."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors([getattr(value, name) for name in value.__dataclass_fields__])


def _op_name(func: Any) -> str:
    """One name for a function, its method and its in-place form."""
    name = getattr(func, "__name__", str(func))
    if name == "__get__":  # a property, such as `x.T`
        return getattr(func.__self__, "__name__", name)
    module = getattr(func, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
        return f"{module}.{name}"  # someone else's `relu` need not be torch's
    return name.strip("_")


class _Recorder(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, record_values: bool, double: bool, other_way: bool
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self._model, self._record_values, self._double = model, record_values, double
        self._other_way = other_way
        self._keys = {id(tensor): key for key, tensor in state(model).items()}
        self._nodes = WeakIdKeyDictionary()
        self._path = [""]

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        """Keep track of the module that is running, so that a refusal can name it."""

        nodes, starts = self.trace.graph.nodes, []

        def enter(name: str, *_: Any) -> None:
            self._path.append(name)
            starts.append(len(nodes))

        def leave(_: nn.Module, __: Any, result: Any) -> None:
            output = self._nodes.get(result) if isinstance(result, Tensor) else None
            # Do not record this as one of the model's operations.
            with torch._C.DisableTorchFunction():
                shapes = tree_map_only(Tensor, lambda x: x.to("meta"), result)
            self.trace.calls.append(
                Call(self._path.pop(), starts.pop(), len(nodes), output, shapes)
            )

        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                hook = partial(enter, name)
                hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def promote(self, tensor: Tensor) -> Tensor:
        return tensor.double() if self._double and tensor.is_floating_point() else tensor

    def add(
        self,
        kind: str,
        target: Any,
        op: str,
        result: Tensor | None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> fx.Node:
        graph = self.trace.graph
        node = graph.create_node(kind, target, args, kwargs, name=f"n{len(graph.nodes)}")
        varies = kind == "placeholder" or any(x.meta["varies"] for x in node.all_input_nodes)
        shape = None if result is None else tuple(result.shape)
        node.meta.update(op=op, shape=shape, module=self._path[-1], varies=varies)
        # Whether it is computed from whole-number inputs alone, with no weights.
        sources = [x for x in node.all_input_nodes if x.meta["varies"]]
        learnt = kind == "get_attr" or any(x.meta["learnt"] for x in node.all_input_nodes)
        whole = op == "long" or (
            op == "input" and not (result is None or result.is_floating_point())
        )
        whole = whole or (bool(sources) and all(x.meta["of_indices"] for x in sources))
        node.meta.update(learnt=learnt, of_indices=varies and whole and not learnt)
        if result is not None:
            self._nodes[result] = node
        return node

    def finish(self, outputs: list[Tensor]) -> None:
        for tensor in outputs:
            self._record_value(tensor)
        self.add("output", "output", "output", None, ([self._node(x) for x in outputs],))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        op = _op_name(func)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            result = self.promote(result)
            if op in _CASTS:
                self._nodes[result] = self._node(args[0])
                return result
        results = [args[0]] if op == "setitem" else list(_tensors(result))
        if not results and op not in VALUE_READS:
            return result  # the call only asks for a shape, a dtype or the like
        if op in LAYERS:
            self._record_value(args[0] if args else kwargs["input"])
        arguments = fx.node.map_aggregate((tuple(args), kwargs), self._node)
        node = self.add("call_function", func, op, results[0] if results else None, *arguments)
        for index, other in enumerate(results[1:], 1):
            self.add("call_function", operator.getitem, f"{op}[{index}]", other, (node, index))
        return not result if self._other_way and is_mask_test(node) else result

    def _record_value(self, tensor: Tensor) -> None:
        if self._record_values:
            self.trace.values.append((self._node(tensor), tensor.clone()))

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            if id(value) in self._keys:
                self.add("get_attr", self._keys[id(value)], "parameter", value)
            else:  # a plain attribute, or the result of compiled code
                self.add("placeholder", "constant", "constant", value).meta["varies"] = False
                self.trace.constants.append(value)
        return self._nodes[value]
