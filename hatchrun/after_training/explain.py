"""Why an ensemble said what it did: a heat map, the members' votes, and the nearest images."""

import logging
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hatchrun.after_training import destination
from hatchrun.after_training.examine import NewInputs, examine
from hatchrun.after_training.heatmaps import resized, with_heat_maps
from hatchrun.after_training.neighbours import Neighbour, nearest
from hatchrun.inference.predictor import Predictor
from hatchrun.kernels.side_by_side import MemberRunner
from hatchrun.report import explanation as page
from hatchrun.utils.arrays import write_array
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

MOST_VOTES = 10  # a method that samples has hundreds of members, of which the first are shown


@dataclass(frozen=True)
class Explanation:
    """Each list has an entry for each image, in the order in which they were given."""

    paths: list[str]  # or, of images that are no files, their numbers
    prediction: Any  # as `predict` gives it
    votes: list[list[str]]  # each member's label, as a sheet gives it
    neighbours: list[list[Neighbour]]
    size: tuple[int, int]  # of the ensemble's input
    coarse: Tensor = field(repr=False)  # the maps with one value for each position in the model

    @cached_property
    def heatmaps(self) -> np.ndarray:
        """float32 [N, H, W] from 0 to 1, over the image as the ensemble sees it."""
        return np.concatenate([*self.in_pieces()])

    def in_pieces(self) -> Iterator[np.ndarray]:
        for maps in self.coarse.split(64):
            yield _enlarged(maps, self.size).numpy()


@dataclass
class _Noted:
    """What `examine` is to collect besides: see its `Observer`."""

    ensemble: Predictor
    draws: bool  # whether the page's pictures are needed
    maps: list[Tensor] = field(default_factory=list)
    votes: list[list[str]] = field(default_factory=list)
    pictures: list[tuple[str, str]] = field(default_factory=list)

    def run(self, x: Tensor, runner: MemberRunner) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        members, features, maps = with_heat_maps(self.ensemble, x, runner)
        return members, features, [maps, *members[:MOST_VOTES]]

    def note(self, x: Tensor, results: list[Tensor]) -> None:
        (maps, *members), target = results, self.ensemble.target
        answers = (target.answers(target.plain(target.member(each).numpy())) for each in members)
        texts = (target.text(each, self.ensemble.names) for each in answers)
        self.votes += map(list, zip(*texts, strict=True))
        self.maps.append(maps)
        if self.draws:
            heat, pixels = _enlarged(maps, (x.shape[2], x.shape[3])), _as_pixels(x, self.ensemble)
            self.pictures += map(page.pictures, pixels, heat.numpy(), strict=True)


def explain(
    ensemble: Predictor, given: NewInputs, output_dir: Any = None, training_images: Any = None
) -> Explanation:
    shape, target, names = ensemble.manifest.input_shape, ensemble.target, ensemble.names
    if len(shape) != 3 or not ensemble.has_columns:
        raise HatchrunError("explain needs an ensemble that gives labels or one number for images.")
    folder, root = destination.new_folder(output_dir), _training_folder(ensemble, training_images)
    noted = _Noted(ensemble, draws=bool(folder))
    examined, votes = examine(ensemble, given, noted), noted.votes
    neighbours, thumbnails = nearest(ensemble, examined.features, root)
    prediction, size = target.predicted(examined.outputs), (shape[1], shape[2])
    found = Explanation(examined.paths, prediction, votes, neighbours, size, torch.cat(noted.maps))
    if note := _neighbours_note(ensemble, neighbours):
        log.warning(note)
    if folder:
        columns = target.columns(prediction, names)
        entries = page.entries(found, columns, noted.pictures, thumbnails, root)
        with destination.filling(folder) as draft:
            for name, content in page.render(entries, target.name, note):
                (draft / name).write_bytes(content)
            with zipfile.ZipFile(draft / "heatmaps.npz", "w") as archive:
                with archive.open("paths.npy", "w") as file:
                    np.save(file, np.array(found.paths))
                write_array(archive, "heatmaps", "<f4", (len(votes), *size), found.in_pieces())
    return found


def _training_folder(ensemble: Predictor, given: Any) -> Path | None:
    if given is None:
        recorded = ensemble.seen and ensemble.seen.origin.folder
        return Path(recorded) if recorded else None
    if not (folder := Path(given).expanduser()).is_dir():
        raise HatchrunError(f"--training-images {given} is not a folder.")
    return folder


def _enlarged(maps: Tensor, size: tuple[int, int]) -> Tensor:
    large = resized(maps, *size)
    return large.div_(large.amax((1, 2), keepdim=True).clamp(min=1e-30)).clamp_(0, 1)


def _as_pixels(x: Tensor, ensemble: Predictor) -> np.ndarray:
    """uint8 [N, H, W, C]. Tensors have no known range, so each is stretched to fill it."""
    x = x.detach().cpu()
    if not ensemble.manifest.geometry:
        x = x - x.amin((1, 2, 3), keepdim=True)
        x = x / x.amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
    return (x.movedim(1, 3) * 255).round().clamp(0, 255).byte().numpy()


def _neighbours_note(ensemble: Predictor, neighbours: list[list[Neighbour]]) -> str:
    if not ensemble.seen:
        return (
            "This ensemble is from an older format, which has no record of its training images, so "
            "no neighbours are shown. Run its training command again to get them."
        )
    if not ensemble.seen.gallery:
        return "Neighbours are shown only for an ensemble that was trained on a folder."
    if any(each.path is None for row in neighbours for each in row):
        return (
            "Some of the nearest training images are no longer where they were, so only their "
            "labels are shown. If the folder has moved, name it with --training-images."
        )
    return ""
