"""`hatchrun evaluate ENSEMBLE_DIR IMAGES... --output-dir DIR`."""

from collections.abc import Sequence
from pathlib import Path

from hatchrun.cli import images, saved


def main(arguments: Sequence[str]) -> int:
    parser = images.parser_for(
        "evaluate",
        "Say whether new images have drifted and, if they have labels, how the ensemble does on "
        "them. Images that it has seen are left out.",
    )
    images.add_output_dir(parser)
    images.add_labels(parser)
    parser.add_argument("--against", type=Path, metavar="OTHER_ENSEMBLE", help="compare with this")
    saved.add_max_error(parser, "check this promised error rate, in place of the usual five")
    parser.add_argument("--coverage", type=float, help="of the sets or intervals; by default 0.9")
    parser.add_argument("--show-images", action="store_true", help="show the mistakes' pictures")
    images.add_data_dir(parser)
    options = parser.parse_intermixed_args(arguments)
    ensemble, unreadable = images.start(options)

    from hatchrun.after_training.evaluate import evaluate

    _, summary = evaluate(
        ensemble,
        images.new_inputs(options, unreadable),
        options.labels,
        label_column=options.label_column,
        against=options.against and saved.open_ensemble(options, options.device, options.against),
        max_error=options.max_error,
        coverage=options.coverage,
        output_dir=options.output_dir,
        show_images=options.show_images,
    )
    print(f"{summary}\n\nReport: {options.output_dir / 'report.html'}")
    return unreadable.status()
