"""`hatchrun predict ENSEMBLE_DIR IMAGES... > out.csv`."""

from collections.abc import Sequence

from hatchrun.cli import images, saved
from hatchrun.utils.errors import HatchrunError


def main(arguments: Sequence[str]) -> int:
    parser = images.parser_for(
        "predict",
        "Write a CSV row for each image, with its class, its labels or its value, and how far that "
        "can be trusted.",
    )
    saved.add_max_error(parser)
    parser.add_argument("--probs", action="store_true", help="add every label's probability")
    parser.add_argument(
        "--coverage",
        type=float,
        help="add sets of classes, or intervals, that hold the truth this often, such as 0.9",
    )
    parser.add_argument(
        "--score", action="store_true", help="IMAGES hold class folders: also print the metrics"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the calibration")
    options = parser.parse_intermixed_args(arguments)
    ensemble, unreadable = images.start(options)
    saved.warn_if_none_is_accepted(ensemble, options.max_error)

    from hatchrun.inference.predict_csv import Columns, write_predictions

    columns = Columns(
        options.probs, options.coverage, options.score, options.raw, options.max_error
    )
    count = write_predictions(ensemble, options.images, columns, unreadable)
    if not (count or unreadable.count):
        raise HatchrunError(f"There are no images in {', '.join(map(str, options.images))}.")
    return unreadable.status(count)
