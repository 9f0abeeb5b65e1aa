"""An ensemble as one ONNX file: scaling, members, pooling and temperature."""

import importlib.util
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from hatchrun.inference.ensembles import Ensemble
from hatchrun.models.inspection import to_memory_format
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import atomic

MAX_BYTES = 2**31 - 2**24  # a protobuf holds under 2 GB, graph included


class _Calibrated(nn.Module):
    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.temperature = ensemble.calibration.temperature if ensemble.calibration else 1.0

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.ensemble(x, self.temperature)


def export(ensemble: Ensemble, path: Path) -> str:
    """Write the file once onnxruntime has been seen to agree, and say what it takes and gives."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise HatchrunError("Exporting needs ONNX: pip install onnx onnxscript onnxruntime")
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise HatchrunError(f"{path} is not the name of an .onnx file.")
    if sum(parameter.nbytes for parameter in ensemble.parameters()) > MAX_BYTES:
        raise HatchrunError("One ONNX file holds at most 2 GB of weights. Use fewer members.")
    import onnxruntime

    manifest, model = ensemble.manifest, _Calibrated(ensemble).eval()
    to_memory_format(model, torch.contiguous_format)
    names = (
        ["probs", "entropy", "mutual_information"] if ensemble.calibration else ["mean", "variance"]
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (manifest.example(),),
                input_names=["input"],
                output_names=names,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise HatchrunError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    assert program
    for node in program.model.graph.all_nodes():  # stack traces, with this machine's paths
        node.metadata_props.clear()
    program.model.metadata_props["hatchrun"] = manifest.model_dump_json()
    content = program.model_proto.SerializeToString()

    x = torch.rand(3, *manifest.input_shape, generator=torch.Generator().manual_seed(0))
    x = x.to(manifest.example().dtype)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(x)[0]
    if not torch.allclose(
        torch.tensor(session.run(None, {"input": x.numpy()})[0]), expected, 1e-3, 1e-3
    ):
        raise HatchrunError(
            "The exported graph gives other outputs than the ensemble. Not written."
        )
    with atomic(path) as draft:
        draft.write_bytes(content)
    scale = ", values from 0 to 1" if manifest.scaling else ""
    return (
        f"Wrote {path}: input {['batch', *manifest.input_shape]}{scale}; gives {', '.join(names)}"
    )
