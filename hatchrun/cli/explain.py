"""`hatchrun explain ENSEMBLE_DIR IMAGES... --output-dir DIR`."""

from collections.abc import Sequence
from pathlib import Path

from hatchrun.cli import images


def main(arguments: Sequence[str]) -> int:
    parser = images.parser_for(
        "explain",
        "Write a page with each image's heat map, the members' votes, and the nearest training "
        "images.",
    )
    images.add_output_dir(parser)
    purpose = "the folder of the training images, if it has moved"
    parser.add_argument("--training-images", type=Path, metavar="DIR", help=purpose)
    images.add_data_dir(parser)
    options = parser.parse_intermixed_args(arguments)
    ensemble, unreadable = images.start(options)

    from hatchrun.after_training.explain import explain

    given = images.new_inputs(options, unreadable)
    explain(ensemble, given, options.output_dir, options.training_images)
    print(f"Report:    {options.output_dir / 'report.html'}")
    print(f"Heat maps: {options.output_dir / 'heatmaps.npz'}")
    return unreadable.status()
