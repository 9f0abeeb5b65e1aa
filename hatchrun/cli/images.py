"""What the commands that run a saved ensemble on images have in common."""

import argparse
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hatchrun.cli import saved
from hatchrun.utils.errors import HatchrunError

if TYPE_CHECKING:
    from hatchrun.after_training.examine import NewInputs
    from hatchrun.inference.predictor import Predictor

log = logging.getLogger(__name__)


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    parser = saved.parser_for(
        command,
        f"{description} An unreadable image is reported, the rest are used, and the exit status "
        "is 1.",
    )
    parser.add_argument("images", metavar="IMAGES", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    return parser


def add_data_dir(parser: argparse.ArgumentParser) -> None:
    purpose = "has the cache of the trunk's outputs; by default, the data_dir of training"
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help=purpose)


def add_output_dir(parser: argparse.ArgumentParser, name: str = "DIR") -> None:
    purpose = "a new or empty folder"
    parser.add_argument("--output-dir", type=Path, metavar=name, required=True, help=purpose)


def add_labels(parser: argparse.ArgumentParser) -> None:
    purpose = "a sheet with a row for each image; without it, class folders give the labels"
    parser.add_argument("--labels", type=Path, metavar="SHEET", help=purpose)
    parser.add_argument("--label-column", metavar="HEADER", help="if the sheet has several")


def start(options: argparse.Namespace) -> tuple[Predictor, Unreadable]:
    """The command's ensemble, and what takes the errors of its images."""
    for path in options.images:
        if (path / "manifest.json").exists() and (path / "member-1.safetensors").exists():
            raise HatchrunError(f"{path} is a second ensemble, not images. Name only one.")

    from hatchrun.utils import machine

    machine.retain_freed_memory()
    machine.limit_threads()
    return saved.open_ensemble(options, options.device), Unreadable()


def new_inputs(options: argparse.Namespace, unreadable: Unreadable) -> NewInputs:
    from hatchrun.after_training.examine import NewInputs

    if missing := [path for path in options.images if not path.exists()]:
        raise HatchrunError(f"{missing[0]} does not exist.")
    return NewInputs.of(options.images, options.data_dir, unreadable)


@dataclass
class Unreadable:
    count: int = 0

    def __call__(self, fault: HatchrunError) -> None:
        log.error(str(fault))
        self.count += 1

    def status(self, readable: int | None = None) -> int:
        """The command's exit status, after saying how many there were."""
        if self.count:
            of = "" if readable is None else f" of {self.count + readable}"
            log.error(f"{self.count}{of} images or folders could not be read.")
        return int(bool(self.count))
