"""`hatchrun export ENSEMBLE_DIR model.onnx`."""

from collections.abc import Sequence
from pathlib import Path

from hatchrun.cli.saved import add_max_error, open_ensemble, parser_for, warn_if_none_is_accepted


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("export", "Write an ensemble as one ONNX file with a free batch size.")
    parser.add_argument("file", metavar="FILE.onnx", type=Path)
    add_max_error(parser)
    parser.add_argument("--int8", action="store_true", help="a smaller and faster file")
    parser.add_argument(
        "--check",
        metavar="INPUTS",
        type=Path,
        nargs="+",
        help="compare the file with the ensemble on these, and not on made-up inputs: images and "
        "folders, or for an ensemble trained on tensors .csv, .xlsx or .npy files",
    )
    options = parser.parse_args(arguments)

    from hatchrun.inference.onnx.export import export

    ensemble = open_ensemble(options, "cpu")
    warn_if_none_is_accepted(ensemble, options.max_error)
    print(export(ensemble, options.file, options.max_error, options.int8, options.check))
    return 0
