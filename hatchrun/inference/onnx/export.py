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

from hatchrun.calibration.classes import DECISIONS
from hatchrun.inference.onnx import comparison
from hatchrun.inference.predictor import Predictor
from hatchrun.models.inspection import to_memory_format
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic

MAX_BYTES = 2**31 - 2**24  # a protobuf holds under 2 GB, graph included


class _Exported(nn.Module):
    """What `predict` runs, with its results as a tuple."""

    def __init__(self, ensemble: Predictor, accept_from: float | None) -> None:
        super().__init__()
        self.ensemble, self.accept_from = ensemble, accept_from
        self.names = [*ensemble.target.onnx_outputs, *["decision"] * (accept_from is not None)]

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
    """Write the file once onnxruntime has been seen to agree, and say what it takes and gives.

    Args:
        check: Image files and folders on which to compare the file with the ensemble.
    """
    _require_onnx()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise HatchrunError(f"{path} is not the name of an .onnx file.")
    if sum(parameter.nbytes for parameter in ensemble.parameters()) > MAX_BYTES:
        raise HatchrunError("One ONNX file holds at most 2 GB of weights. Use fewer members.")
    manifest, model = ensemble.manifest, _Exported(ensemble, ensemble.check(None, max_error)).eval()
    images = comparison.images_in(check, ensemble) if check else []
    graph = _graph(model)
    comparison.check_on_random_inputs(graph.SerializeToString(), ensemble)
    if int8:
        if manifest.input_dtype == "float64":
            raise HatchrunError(
                "--int8 would lose the detail for which this ensemble is in float64."
            )
        from hatchrun.inference.onnx.quantise import quantised

        graph = quantised(graph, ensemble, images)
    metadata = {"hatchrun": manifest.model_dump_json()}
    if max_error is not None:
        metadata |= {"decisions": json.dumps(DECISIONS), "max_error": str(max_error)}
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=value)
    content = graph.SerializeToString()
    scale = ", values from 0 to 1" if manifest.scaling else ""
    lines = [
        f"Wrote {path} ({len(content) / 1e6:.1f} MB): "
        f"input {['batch', *manifest.input_shape]}{scale}; gives {', '.join(model.names)}"
    ]
    if max_error is not None:
        lines.append("decision: " + ", ".join(f"{i} {name}" for i, name in enumerate(DECISIONS)))
    if images:
        lines.append(comparison.agreement(content, ensemble, images, max_error))
    elif int8:
        lines.append("Rounding to int8 changes some predictions. --check IMAGES measures how many.")
    with atomic(path) as draft:
        draft.write_bytes(content)
    return "\n".join(lines)


def _require_onnx() -> None:
    if all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        return
    if sys.version_info < (3, 15):
        raise HatchrunError("Exporting needs ONNX: pip install onnx onnxscript onnxruntime")
    raise HatchrunError(
        "Exporting needs onnxruntime, which has no build for Python 3.15 yet. Install hatchrun "
        "with its `onnx` extra on Python 3.14, and export this same ensemble there."
    )


def _graph(model: _Exported) -> Any:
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
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise HatchrunError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    assert program
    for node in program.model.graph.all_nodes():  # stack traces, with this machine's paths
        node.metadata_props.clear()
    return program.model_proto
