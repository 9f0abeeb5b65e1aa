"""`hatchrun pick ENSEMBLE_DIR IMAGES... --count 100 > to_label.csv`."""

from collections.abc import Sequence

from hatchrun.cli import images


def main(arguments: Sequence[str]) -> int:
    parser = images.parser_for(
        "pick",
        "Write a sheet of the images that are most worth labelling. Fill in its label column, and "
        "add it to task.labels.",
    )
    parser.add_argument("--count", type=int, default=100, help="how many; by default 100")
    images.add_data_dir(parser)
    options = parser.parse_intermixed_args(arguments)
    ensemble, unreadable = images.start(options)

    from hatchrun.after_training.pick import pick
    from hatchrun.data.folder.sheet.headers import SUGGESTED
    from hatchrun.inference.predict_csv import write_rows

    picks = pick(ensemble, images.new_inputs(options, unreadable), options.count)
    write_rows([("file", "label", SUGGESTED), *((x.file, "", x.suggested_label) for x in picks)])
    return unreadable.status()
