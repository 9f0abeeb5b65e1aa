"""One pass of an ensemble over new inputs, which gives all that the four commands start from."""

import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hatchrun.after_training.trunk_cache import CachingRunner
from hatchrun.calibration.outputs import Outputs
from hatchrun.data.folder.masks import find_masks
from hatchrun.data.folder.notes import Notes
from hatchrun.data.images.scan import ErrorHandler
from hatchrun.data.images.uploads import ImageSource
from hatchrun.data.splitting import duplicates, separation, shots
from hatchrun.inference import inputs
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import Sample, Seen
from hatchrun.inference.traits import Traits
from hatchrun.kernels.side_by_side import MemberRunner
from hatchrun.models.forward import over_batches
from hatchrun.models.inspection import evaluating
from hatchrun.tasks.trunk.backbone import shot_features
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import common_folder
from hatchrun.utils.text import counted

log = logging.getLogger(__name__)


class Observer(Protocol):
    """Gets more from the pass than `examine` does."""

    def run(self, x: Tensor, runner: MemberRunner) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The ensemble's `run`, and further results. It is repeated if memory runs out."""

    def note(self, x: Tensor, results: list[Tensor]) -> None:
        """Called once for each batch, with those further results."""


@dataclass(frozen=True)
class NewInputs:
    """What the user has given, before any of it is decoded."""

    x: Any
    files: list[ImageSource] | None  # if they are image files
    data_dir: Path | None = None  # by default, the one that the ensemble was trained with
    on_error: ErrorHandler | None = None  # takes an unreadable image's error, which is else raised
    masks: frozenset[ImageSource] = frozenset()  # those of the files that are left out

    @classmethod
    def of(
        cls, x: Any, data_dir: Path | None = None, on_error: ErrorHandler | None = None
    ) -> NewInputs:
        if (found := inputs.files_of(x, on_error)) is None:
            return cls(x, None, data_dir, on_error)
        if not (files := list(found)):
            named = ", ".join(map(str, x if isinstance(x, list | tuple) else [x]))
            raise HatchrunError(f"There are no images in {named}.")
        if masks := _masks_among([file for file in files if isinstance(file, Path)]):
            log.warning(
                f"Leaving out {counted(len(masks), 'segmentation mask')}, as training does."
            )
        return cls(x, files, data_dir, on_error, masks)


def _masks_among(files: list[Path]) -> frozenset[Path]:
    if not files:
        return frozenset()
    paths = {str(file.absolute()): file for file in files}
    notes = Notes(common_folder(files))
    by_folder = defaultdict(list)
    for path in paths:
        folder, _, below = notes.relative(path).partition("/")
        by_folder[folder * bool(below)].append(path)
    return frozenset(paths[path] for path in find_masks(by_folder, notes))


@dataclass(frozen=True)
class Examined:
    """Each array has a row for each input."""

    ensemble: Predictor
    rows: np.ndarray  # which of the given inputs these are
    paths: list[str]  # or, of inputs that are no files, their numbers
    groups: np.ndarray  # the name of its patient, site or video, if its path shows one, or None
    outputs: Outputs  # without targets and clusters
    traits: Traits
    features: np.ndarray  # in the gallery's components; without columns if there is no gallery
    shot_features: np.ndarray  # without columns unless the ensemble finds repeated shots

    def take(self, rows: np.ndarray) -> Examined:
        arrays = {
            x: getattr(self, x)[rows] for x in ("rows", "groups", "features", "shot_features")
        }
        paths = [self.paths[row] for row in np.arange(len(self.paths))[rows]]
        outputs, traits = self.outputs.take(rows), self.traits.take(rows)
        return replace(self, paths=paths, outputs=outputs, traits=traits, **arrays)

    def copies(self) -> np.ndarray:
        """A number for each input, which is equal for its copies and near-copies."""
        if len(self.traits.prints):
            return duplicates.cluster(self.traits.prints)
        if (seen := self.ensemble.seen) and seen.origin.repeats_by_chance:
            return np.arange(len(self.rows))
        return np.unique(self.traits.hashes, return_inverse=True)[1]

    def clusters(self, copies: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """`copies`, joined by repeated shots and by groups. A sheet's `groups` have -1 for none."""
        if groups is None or (groups < 0).all():
            groups = separation.numbered(self.groups.tolist())
        found = separation.join(copies, groups)
        first = np.unique(self.traits.hashes, return_index=True)[1]
        if not self.shot_features.size or len(first) < 2:
            return found
        is_classifier = self.ensemble.target.classifies
        labels = self.outputs.pooled.argmax(1) if is_classifier else np.zeros_like(found)
        neighbours = shots.nearest(self.shot_features[first])
        return separation.linked(found, *shots.link(neighbours, first, labels, found, groups >= 0))

    def sample(self, outputs: Outputs) -> Sample:
        """`outputs` are its own, with their clusters and any targets."""
        return Sample.of(self.ensemble.target, outputs, self.traits.properties, self.features)


def record_of(ensemble: Predictor, subject: str = "This ensemble") -> Seen:
    """Raise unless it knows what it has seen."""
    if ensemble.seen is None:
        raise HatchrunError(
            f"{subject} has no record of the images that it was trained on, so it cannot tell them "
            "from new ones. It is from an older format, or its seen.safetensors was deleted. Run "
            "its training command again."
        )
    return ensemble.seen


def examine(ensemble: Predictor, given: NewInputs, observer: Observer | None = None) -> Examined:
    seen, part, target = ensemble.seen, ensemble.parts[0], ensemble.target
    gallery, origin = seen and seen.gallery, seen and seen.origin
    runner = CachingRunner(ensemble, given.data_dir or _trained_with(ensemble))
    rows, traits, results = list[int](), list[Traits](), list[list[Tensor]]()

    def step(x: Tensor) -> list[Tensor]:
        with ensemble.taking(x) as x:
            members, features, more = (
                observer.run(x, runner) if observer else (*ensemble.run(x, runner), [])
            )
            distances, nothing = ensemble.distance(features), members.new_zeros(len(x), 0)
        found = [*target.pool(members.double()), nothing if distances is None else distances]
        found.append(features[-1] if gallery else nothing)
        has_shots = origin and origin.finds_shots and part.trunk in runner.last_outputs
        outputs = runner.last_outputs.get(part.trunk or part, nothing)
        found.append(shot_features(part.members[0], outputs) if has_shots else nothing)
        return [each.cpu() for each in (*found, *more)]

    with evaluating(ensemble), runner:
        for x in _batches(ensemble, given, runner.batch_size, rows):
            found = over_batches(step, [(x,)])
            results.append(found[:5])
            traits.append(Traits.of(x, bool(origin and origin.sketch_limit is not None)))
            if observer:
                observer.note(x, found[5:])
    if not results:
        raise HatchrunError("None of the images could be read." if given.files else "x is empty.")
    columns = (torch.cat(each).numpy() for each in zip(*results, strict=True))
    pooled, disagreement, distances, features, of_shots = columns
    outputs = Outputs(pooled, np.zeros(0), distances if distances.size else None, disagreement)
    files = [file for row in rows if given.files and isinstance(file := given.files[row], Path)]
    groups: list[str | None] = [None] * len(pooled)
    if origin and len(files) == len(pooled):
        groups = origin.grouping.names(files, ensemble.names)
    return Examined(
        ensemble,
        np.array(rows) if given.files else np.arange(len(pooled)),
        [str(given.files[row]) for row in rows] if given.files else [*map(str, range(len(pooled)))],
        np.array(groups, object),
        outputs,
        Traits.joined(traits),
        gallery.projected(features) if gallery else features,
        of_shots,
    )


def _trained_with(ensemble: Predictor) -> Path | None:
    """The `data_dir` of its training, if this machine has it."""
    data_dir = ensemble.seen and ensemble.seen.origin.data_dir
    return Path(data_dir) if data_dir and Path(data_dir).is_dir() else None


def _batches(ensemble: Predictor, given: NewInputs, size: int, rows: list[int]) -> Iterator[Tensor]:
    """Of files, the indices of the readable ones are added to `rows`."""
    if given.files is None:
        yield from ensemble.batches(given.x, size)
        return
    files, places = (
        [x for x in given.files if x not in given.masks],
        defaultdict[Any, deque[int]](deque),
    )
    for row, file in enumerate(given.files):  # a file may be given twice
        places[file].append(row)
    images = inputs.readable(files, ensemble.manifest.geometry, given.on_error)
    with Bar(None, "Predicting", len(files), unit=" images") as bar:
        for batch in itertools.batched(images, size, strict=False):
            rows += [places[file].popleft() for file, _ in batch]
            yield inputs.stacked([pixels for _, pixels in batch])
            bar.update(len(batch))
