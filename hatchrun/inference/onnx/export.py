"""An ensemble as one ONNX file: scaling, members, pooling, temperature and decisions."""

import importlib.util
import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun.calibration.rule import DECISIONS
from hatchrun.inference.onnx import real_inputs
from hatchrun.inference.onnx.comparison import Disagreement
from hatchrun.inference.onnx.examiner import Examiner
from hatchrun.inference.predictor import Predictor
from hatchrun.models.inspection import to_memory_format
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic

MAX_BYTES = 2**31 - 2**24  # a protobuf holds under 2 GB, graph included
# From this version of ONNX on, attention is one operation. Older runtimes do not know it, so only
# an int8 transformer asks for it, which needs the speed.
ATTENTION_OPSET = 23


class _Exported(nn.Module):
    """What `predict` runs, with the results that `names` lists as a tuple."""

    def __init__(self, ensemble: Predictor, accept_from: Any, names: list[str]) -> None:
        super().__init__()
        self.ensemble, self.accept_from, self.names = ensemble, accept_from, names

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        found = self.ensemble.outputs(x, accept_from=self.accept_from)
        return tuple(found[name] for name in self.names)


def export(
    ensemble: Predictor,
    path: Path,
    max_error: float | None = None,
    int8: bool = False,
    check: list[Path] | None = None,
) -> str:
    """Write the file once its very bytes have agreed with the ensemble, and describe it.

    Args:
        check: Images, tables or arrays on which to compare the two. Otherwise inputs are made up.
    """
    _require_onnx()
    manifest = ensemble.manifest
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise HatchrunError(f"{path} is not the name of an .onnx file.")
    if sum(parameter.nbytes for parameter in ensemble.parameters()) > MAX_BYTES:
        raise HatchrunError("One ONNX file holds at most 2 GB of weights. Use fewer members.")
    if int8 and manifest.input_dtype == "float64":
        raise HatchrunError("--int8 would lose the detail for which this ensemble is in float64.")
    accept_from = ensemble.check(None, max_error)
    real = real_inputs.read(check, manifest) if check else []
    examiner = Examiner(ensemble, accept_from, real, int8)
    names = [*ensemble.target.onnx_outputs, *["decision"] * (max_error is not None)]
    model = _Exported(ensemble, accept_from, names + examiner.extra_outputs).eval()
    attention = {kind for part in ensemble.parts for kind in part.model_info.attention}
    graph = _graph(model, ATTENTION_OPSET if int8 and attention == {"plain"} else None)
    metadata = {"hatchrun": manifest.model_dump_json()}
    if max_error is not None:
        metadata |= {"decisions": json.dumps(DECISIONS), "max_error": str(max_error)}
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=value)

    content, remarks = (_in_int8 if int8 else _in_float)(graph, examiner)
    with atomic(path) as draft:
        draft.write_bytes(content)
    scale = ", values from 0 to 1" if manifest.scaling else ""
    lines = [
        f"Wrote {path} ({len(content) / 1e6:.1f} MB): "
        f"input {['batch', *manifest.input_shape]}{scale}; gives {', '.join(names)}"
    ]
    if max_error is not None:
        lines.append("decision: " + ", ".join(f"{i} {name}" for i, name in enumerate(DECISIONS)))
    return "\n".join(lines + remarks)


def _in_float(graph: Any, examiner: Examiner) -> tuple[bytes, list[str]]:
    """The file's bytes, and what to say about them."""
    try:
        return examiner.passed(graph)
    except Disagreement as fault:
        raise HatchrunError(
            f"The exported graph does not agree with the ensemble, so it was not written: {fault}. "
            "The model may be random in eval mode, depend on its batch, or use an operation that "
            "onnxruntime computes differently. Change that, or predict with hatchrun.load."
        ) from fault


def _in_int8(graph: Any, examiner: Examiner) -> tuple[bytes, list[str]]:
    """The fast form if it agrees with the ensemble, or else the form that is only small."""
    from hatchrun.inference.onnx import quantise

    if not (layers := quantise.inner_layers(graph.graph)):
        content, remarks = _in_float(graph, examiner)
        return content, [
            "--int8 changed nothing: there is no layer between the first and the last.",
            *remarks,
        ]
    scale_from = examiner.set_aside() if quantise.has_plain_convolutions(graph) else []
    try:
        content, remarks = examiner.passed(quantise.with_integer_products(graph, scale_from))
        if not scale_from and any(layer.op_type == "Conv" for layer in layers):
            remarks.insert(0, "Its convolutions are stored in 8 bits, but compute in float.")
    except Disagreement as fault:
        cause = f"In 8-bit arithmetic, {fault}. So the file is small, but computes in float."
        try:
            content, remarks = examiner.passed(quantise.with_small_weights(graph))
        except Disagreement as fault:
            raise HatchrunError(
                f"--int8 changes the predictions too much, so the file was not written: {fault}. "
                f"Export without --int8{examiner.other_way_out}."
            ) from fault
        remarks.insert(0, cause)
    return content, remarks


def _require_onnx() -> None:
    if all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        return
    if sys.version_info < (3, 15):
        raise HatchrunError("Exporting needs ONNX: pip install onnx onnxscript onnxruntime")
    raise HatchrunError(
        "Exporting needs onnxruntime, which has no build for Python 3.15 yet. Install hatchrun "
        "with its `onnx` extra on Python 3.14, and export this same ensemble there."
    )


def _graph(model: _Exported, opset: int | None) -> Any:
    from onnx_ir.passes.common import NameFixPass

    to_memory_format(model, torch.contiguous_format)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (model.ensemble.manifest.example(),),
                input_names=["input"],
                output_names=model.names,
                dynamic_shapes=({0: "batch"},),
                opset_version=opset,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise HatchrunError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    assert program
    # PyTorch names inner values after their operations, so one may be called `mean` like an output.
    NameFixPass()(program.model)
    for node in program.model.graph.all_nodes():  # stack traces, with this machine's paths
        node.metadata_props.clear()
    return program.model_proto
