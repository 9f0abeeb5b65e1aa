"""An ONNX graph with its weights in 8 bits."""

import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor

from hatchrun.inference import inputs
from hatchrun.inference.predictor import Predictor

CALIBRATION_IMAGES = 64
CONVOLUTION_FRACTION = 0.1  # of the weights; less, as in a transformer's first layer, stays float32


def quantised(graph: onnx.ModelProto, ensemble: Predictor, images: list[Path]) -> onnx.ModelProto:
    """Linear layers scale each input as it comes. Convolutions are fast only with fixed scales.

    Those scales come from `images`, or else from patterns of the greatest contrast.
    """
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.graph.initializer}
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv"]
    fraction = sum(sizes.get(node.input[1], 0) for node in convolutions) / sum(sizes.values())
    # A depthwise convolution's channels differ too much in size for one fixed scale.
    is_grouped = any(x.name == "group" and x.i > 1 for n in convolutions for x in n.attribute)
    kinds = ["MatMul"]
    del graph.graph.value_info[:]  # the quantiser infers the shapes again
    logging.disable(logging.WARNING)  # it has advice for every graph
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            if fraction >= CONVOLUTION_FRACTION and ensemble.manifest.geometry and not is_grouped:
                quantization.quantize_static(
                    *(graph, file, _Reader(_samples(ensemble, images))),
                    per_channel=True,
                    activation_type=quantization.QuantType.QUInt8,
                    op_types_to_quantize=["Conv", "Relu", "MaxPool"],
                )
                graph = onnx.load(file)
            elif fraction >= CONVOLUTION_FRACTION:
                kinds.append("Conv")
            _scale_each_row(graph.graph)
            quantization.quantize_dynamic(graph, file, kinds, per_channel=True)
            return onnx.load(file)
    finally:
        logging.disable(logging.NOTSET)


def _scale_each_row(graph: onnx.GraphProto) -> None:
    """Divide each row of a linear layer's input by its largest value, and multiply it back after.

    onnxruntime has one scale for a whole tensor, so a transformer's few very large tokens would
    leave the others almost no precision.
    """
    weights, nodes, node = {tensor.name for tensor in graph.initializer}, [], onnx.helper.make_node
    constants = {"rows.axis": np.array([-1]), "rows.least": np.float32(1e-12)}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x), k) for k, x in constants.items()
    )
    for old in graph.node:
        if old.op_type != "MatMul" or old.input[1] not in weights:
            nodes.append(old)
            continue
        (x, weight), y = old.input, old.output[0]
        nodes += [
            node("Abs", [x], [f"{y}.size"]),
            node("ReduceMax", [f"{y}.size", "rows.axis"], [f"{y}.largest"]),
            node("Add", [f"{y}.largest", "rows.least"], [f"{y}.scale"]),
            node("Div", [x, f"{y}.scale"], [f"{y}.input"]),
            node("MatMul", [f"{y}.input", weight], [f"{y}.output"], old.name),
            node("Mul", [f"{y}.output", f"{y}.scale"], [y]),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _samples(ensemble: Predictor, images: list[Path]) -> Iterator[Tensor]:
    if images:
        spread = images[:: math.ceil(len(images) / CALIBRATION_IMAGES)]
        yield from inputs.batches(spread, 8, ensemble.manifest.geometry)
        return
    channels, *size = ensemble.manifest.input_shape
    generator = torch.Generator().manual_seed(0)
    for cells in (2, 4, 8, 16):
        for colours in (1, channels):
            pattern = torch.rand(8, colours, cells, cells, generator=generator).round()
            stretched = torch.nn.functional.interpolate(pattern, size, mode="bilinear")
            yield stretched.expand(-1, channels, -1, -1)


class _Reader:
    def __init__(self, batches: Iterator[Tensor]) -> None:
        self._feeds = ({"input": batch.contiguous().numpy()} for batch in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)
