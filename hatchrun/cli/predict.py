"""`hatchrun predict ENSEMBLE_DIR IMAGES... > out.csv`."""

from collections.abc import Sequence
from pathlib import Path

from hatchrun.cli.saved import open_ensemble, parser_for


def main(arguments: Sequence[str]) -> int:
    parser = parser_for(
        "predict",
        "Write a CSV row for each image: path, label, confidence, entropy, mutual_information, "
        "unfamiliar. "
        "An unreadable image is reported, the rest are scored, and the exit status is 1.",
    )
    parser.add_argument("images", metavar="IMAGES", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--probs", action="store_true", help="add every class's probability")
    parser.add_argument(
        "--coverage", type=float, help="add sets that hold the true class this often, such as 0.9"
    )
    parser.add_argument(
        "--score", action="store_true", help="IMAGES hold class folders: also print the metrics"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the calibration")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    options = parser.parse_intermixed_args(arguments)

    from hatchrun.inference.predict_csv import Columns, write_predictions
    from hatchrun.utils import machine

    machine.retain_freed_memory()
    machine.limit_threads()
    columns = Columns(
        options.probs, options.coverage, options.score, options.raw, options.max_error
    )
    return int(
        not write_predictions(open_ensemble(options, options.device), options.images, columns)
    )
