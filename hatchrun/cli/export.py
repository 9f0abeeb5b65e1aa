"""`hatchrun export ENSEMBLE_DIR model.onnx`."""

from collections.abc import Sequence
from pathlib import Path

from hatchrun.cli.saved import open_ensemble, parser_for


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("export", "Write an ensemble as one ONNX file with a free batch size.")
    parser.add_argument("file", metavar="FILE.onnx", type=Path)
    options = parser.parse_args(arguments)

    from hatchrun.inference.onnx_export import export

    print(export(open_ensemble(options, "cpu"), options.file))
    return 0
