"""`hatchrun calibrate ENSEMBLE_DIR IMAGES... --output-dir NEW_ENSEMBLE_DIR`."""

from collections.abc import Sequence

from hatchrun.cli import images


def main(arguments: Sequence[str]) -> int:
    parser = images.parser_for(
        "calibrate",
        "Write an ensemble with the same members, whose temperature and thresholds come from these "
        "newly labelled images alone. Nothing is trained.",
    )
    images.add_output_dir(parser, "NEW_ENSEMBLE_DIR")
    images.add_labels(parser)
    images.add_data_dir(parser)
    options = parser.parse_intermixed_args(arguments)
    ensemble, unreadable = images.start(options)

    from hatchrun.after_training.calibrate import calibrate
    from hatchrun.report.formats import sentences_to_terminal

    given = images.new_inputs(options, unreadable)
    _, sentences = calibrate(
        ensemble, given, options.labels, options.label_column, options.output_dir
    )
    print(f"{sentences_to_terminal(sentences)}\n\nEnsemble: {options.output_dir}")
    return unreadable.status()
