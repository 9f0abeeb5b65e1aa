"""`hatchrun report DIR`."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "hatchrun report",
        description="Write tables, figures and report.html from every finished run under DIR.",
    )
    parser.add_argument("directory", metavar="DIR", type=Path)
    directory = parser.parse_args(arguments).directory

    from hatchrun import report

    print(f"{report.build(directory)}\n\nReport: {directory / 'report.html'}")
    return 0
