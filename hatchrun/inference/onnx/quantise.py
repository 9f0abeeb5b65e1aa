"""An ONNX graph with its weights in 8 bits.

Each member's first layer and head stay in float, as does the distance. A first layer may read
columns of very different sizes, and an error in the other two goes straight into a decision.
"""

import copy
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from onnx.helper import make_node
from onnxruntime import quantization
from torch import Tensor

from hatchrun.inference.onnx.shortcuts import with_shortcuts

# An x86 CPU without VNNI adds two products of an 8-bit input and a weight in 16 bits. With larger
# weights than this, that sum can overflow. onnxruntime calls this limit `reduce_range`.
SAFE_WEIGHT = 64
LARGEST_WEIGHT = 127  # where the weights are only stored in 8 bits, and multiplied as floats
# These give few negative values or none, so more of the 256 codes can go to the positive ones.
# Each has the code that stands for 0, and the lowest value that it gives.
ACTIVATIONS = {"Relu": (1, 0.0), "Gelu": (16, -0.171)}


def has_plain_convolutions(model: ModelProto) -> bool:
    """Whether it has convolutions to quantise, and fixed scales suit them all.

    A depthwise convolution's channels differ too much in size for one scale.
    """
    convolutions = [node for node in inner_layers(model.graph) if node.op_type == "Conv"]
    return bool(convolutions) and all(_attribute(node, "group", 1) == 1 for node in convolutions)


def with_integer_products(model: ModelProto, scale_from: list[Tensor]) -> ModelProto:
    """A copy that is smaller and faster.

    Linear layers scale each row as it comes. Convolutions are fast only with fixed scales, which
    are set on the batches in `scale_from`. If there are none, they multiply in float.
    """
    model = with_shortcuts(model)
    layers = {node.name for node in inner_layers(model.graph)}
    if scale_from:
        model = _with_fixed_scales(model, layers, scale_from)
    return _rewritten(model, layers, integer_products=True)


def with_small_weights(model: ModelProto) -> ModelProto:
    """A copy that is as small and closer to the original, but no faster: it computes in float."""
    layers = {node.name for node in inner_layers(model.graph)}
    return _rewritten(copy.deepcopy(model), layers, integer_products=False)


def inner_layers(graph: GraphProto) -> list[NodeProto]:
    """The members' convolutions and linear layers that have such a layer before and after them."""
    weights = {tensor.name for tensor in graph.initializer if len(tensor.dims) >= 2}

    def is_layer(node: NodeProto) -> bool:
        return node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights

    after_a_layer: set[str] = set()
    for node in graph.node:
        gives_values = node.op_type != "Shape"
        if is_layer(node) or (gives_values and after_a_layer.intersection(node.input)):
            after_a_layer.update(node.output)
    # The first output is the prediction, which does not depend on the distance.
    predicts, before_a_layer = {graph.output[0].name}, set[str]()
    for node in reversed(graph.node):
        if node.op_type != "Shape" and predicts.intersection(node.output):
            predicts.update(node.input)
            if is_layer(node) or before_a_layer.intersection(node.output):
                before_a_layer.update(node.input)
    return [
        node
        for node in filter(is_layer, graph.node)
        if node.input[0] in after_a_layer and node.output[0] in before_a_layer
    ]


def _with_fixed_scales(model: ModelProto, layers: set[str], batches: list[Tensor]) -> ModelProto:
    """onnxruntime's quantiser, on the convolutions and on what lies directly after them."""
    chosen, outputs = [], set[str]()
    for node in model.graph.node:
        follows = node.op_type in ("Relu", "MaxPool") and node.input[0] in outputs
        if follows or (node.op_type == "Conv" and node.name in layers):
            chosen.append(node.name)
            outputs.update(node.output)
    del model.graph.value_info[:]  # the quantiser infers the shapes again
    logging.disable(logging.WARNING)  # it has advice for every graph
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            quantization.quantize_static(
                *(model, file, _Reader(batches)),
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "Relu", "MaxPool"],
                nodes_to_quantize=chosen,
            )
            return onnx.load(file)
    finally:
        logging.disable(logging.NOTSET)


class _Reader:
    def __init__(self, batches: Iterable[Tensor]) -> None:
        self._feeds = ({"input": batch.contiguous().numpy()} for batch in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def _rewritten(model: ModelProto, layers: set[str], integer_products: bool) -> ModelProto:
    """Quantise, in place, those of the layers whose weights are still in float."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    producers = {output: node.op_type for node in graph.node for output in node.output}
    writer = _Writer()
    for node in graph.node:
        if node.name not in layers or node.input[1] not in weights:
            writer.nodes.append(node)
            continue
        weight = numpy_helper.to_array(weights[node.input[1]])
        if integer_products and _is_linear(node, weight):
            _write_integer_product(writer, node, weight, producers[node.input[0]])
        else:
            _write_small_weight(writer, node, weight)
    used = {name for node in writer.nodes for name in _inputs(node)}
    kept = [tensor for name, tensor in weights.items() if name in used]
    graph.ClearField("node")
    graph.node.extend(writer.nodes)
    graph.ClearField("initializer")
    graph.initializer.extend([*kept, *writer.constants.values()])
    return model


class _Writer:
    """Collects a graph's nodes, and names their results and constants."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[tuple[Any, ...], TensorProto] = {}

    def constant(self, values: np.ndarray | np.generic) -> str:
        """Equal values are stored once, so that layers which share a weight still do."""
        array = np.asarray(values)
        tensor = numpy_helper.from_array(array, f"int8.constant{len(self.constants)}")
        return self.constants.setdefault((array.dtype, array.shape, array.tobytes()), tensor).name

    def add(self, operation: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        result = f"int8.{operation}{len(self.nodes)}"
        self.nodes.append(make_node(operation, names, [result], result, **attributes))
        return result


def _write_integer_product(
    writer: _Writer, layer: NodeProto, weight: np.ndarray, activation: str
) -> None:
    """Each row of the input gets its own scale, so that no result depends on its batch.

    That also keeps a transformer's few very large tokens from taking the others' precision.
    """
    add, x, last_axis = writer.add, layer.input[0], np.array([-1])
    weight = weight.T if _attribute(layer, "transB", 0) else weight
    codes, scales = _rounded(weight, 1, SAFE_WEIGHT)
    zero_point, floor = ACTIVATIONS.get(activation, (128, None))
    rows = add("Reshape", x, np.array([-1, len(weight)]))
    highest = add("ReduceMax", rows, last_axis)
    lowest: Any = add("ReduceMin", rows, last_axis) if floor is None else np.float32(floor)
    above = add("Mul", highest, np.float32(1 / (255 - zero_point)))
    steps = add("Max", above, add("Mul", lowest, np.float32(-1 / zero_point)), np.float32(1e-20))
    flat_steps = add("Reshape", steps, last_axis)
    zero_points = add("Expand", np.uint8(zero_point), add("Shape", flat_steps))
    rows = add("QuantizeLinear", rows, flat_steps, zero_points, axis=0)
    product = add("MatMulInteger", rows, codes, np.uint8(zero_point))
    # onnxruntime recognises this form, and then scales the result inside the product.
    result = add("Mul", add("Cast", product, to=TensorProto.FLOAT), add("Mul", steps, scales[0]))
    shape = add("Concat", add("Shape", x, end=-1), np.array(weight.shape[1:]), axis=0)
    result = add("Reshape", result, shape)
    if bias := layer.input[2:]:
        add("Add", result, *bias)
    writer.nodes[-1].output[0] = layer.output[0]


def _write_small_weight(writer: _Writer, layer: NodeProto, weight: np.ndarray) -> None:
    """onnxruntime turns the weight back into floats once, when it opens the file."""
    outputs_first = layer.op_type == "Conv" or _attribute(layer, "transB", 0)
    codes, scales = _rounded(weight, 0 if outputs_first else weight.ndim - 1, LARGEST_WEIGHT)
    layer.input[1] = writer.add("Mul", writer.add("Cast", codes, to=TensorProto.FLOAT), scales)
    writer.nodes.append(layer)


def _rounded(weight: np.ndarray, axis: int, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers up to ±`largest`, and their scale for each index along `axis`."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scales = np.abs(weight).max(others, keepdims=True).clip(1e-20) / largest
    return (weight / scales).round().astype(np.int8), scales


def _is_linear(node: NodeProto, weight: np.ndarray) -> bool:
    usual = {"alpha": 1, "beta": 1, "transA": 0}
    is_plain = all(_attribute(node, name, value) == value for name, value in usual.items())
    return weight.ndim == 2 and is_plain


def _attribute(node: NodeProto, name: str, default: float) -> Any:
    found = (onnx.helper.get_attribute_value(x) for x in node.attribute if x.name == name)
    return next(found, default)


def _inputs(node: NodeProto) -> list[str]:
    """With those that its branches or its loop read."""
    inner = (name for x in node.attribute for each in x.g.node for name in _inputs(each))
    return [*node.input, *inner]
