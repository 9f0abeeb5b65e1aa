"""Recording what an ensemble was trained, calibrated and tested on."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from hatchrun.calibration.outputs import OutOfFold, Outputs, joined
from hatchrun.data import Images
from hatchrun.data.batches import BatchSource, in_order
from hatchrun.data.images.scaling import unit_range
from hatchrun.data.splitting import sketches
from hatchrun.data.splitting.division import Division
from hatchrun.data.tensors.holdout import repeats_by_chance
from hatchrun.experiment.evaluate import TrainedPart
from hatchrun.experiment.runs import Run
from hatchrun.inference.seen import SEEN, TESTED, Gallery, Known, Origin, Sample, Seen
from hatchrun.inference.traits import Traits, name_hash
from hatchrun.methods.planner import Weights
from hatchrun.targets import Target

_VALUES_AT_ONCE = 2**19


def seen_by(
    run: Run,
    part: TrainedPart,
    target: Target,
    halves: Mapping[str, Outputs | None],
    folds: OutOfFold | None,
) -> Seen:
    """`halves` has the outputs on the tuning and the conformal samples."""
    task, splits = part.task.whole, part.task.splits
    sources = {name: getattr(splits or task, name) for name in Division._fields}
    searches = task.is_folder and run.settings.task.near_duplicates
    traits = {name: traits_of(source, searches) for name, source in sources.items() if len(source)}
    known = Known.joined(*(Known.of(x, TESTED if k == "test" else SEEN) for k, x in traits.items()))
    # Which rows of each split were held out, with their outputs.
    held_out = {k: (np.arange(len(x.targets)), x) for k, x in halves.items() if x is not None}
    held_out |= {"train": (folds.rows, folds.outputs)} if folds else {}
    features = {name: np.zeros((len(sources[name]), 0)) for name in ["train", *held_out]}
    # Samples cannot be recognised if they are transformed at random, or padded to their batch's
    # length. And a checkpoint may have been trained on others.
    is_complete = task.one_shape and not (
        getattr(task.train, "is_random", False) or run.planner.given
    )
    by_chance = not splits and repeats_by_chance(task.train)
    origin, gallery = (
        Origin(is_complete=is_complete and not by_chance, repeats_by_chance=by_chance),
        None,
    )
    if task.is_folder and splits:
        features = {name: part.last_features(getattr(part.task, name)).numpy() for name in features}
        names = np.array([name_hash(PurePosixPath(x).name) for x in splits.train.paths or []])
        gallery = Gallery.of(features["train"], names, splits.train.targets)
        features = {name: gallery.projected(values) for name, values in features.items()}
        origin = _of_folder(run, part, Traits.joined(traits.values()), is_complete)
    if (outputs := joined(*(x for _, x in held_out.values()))) is None:
        return Seen(origin, known, None, gallery)
    properties = np.concatenate([traits[k].properties[rows] for k, (rows, _) in held_out.items()])
    projected = np.concatenate([features[k][rows] for k, (rows, _) in held_out.items()])
    return Seen(
        origin, known, Sample.of(target, outputs, properties, projected).shortened(), gallery
    )


def traits_of(source: Images | BatchSource, with_prints: bool = False) -> Traits:
    def batches() -> Iterator[torch.Tensor]:
        if not isinstance(source, Images):
            yield from (x for x, _ in in_order(source, 64))
            return
        step = max(1, _VALUES_AT_ONCE // source.pixels[0].size)
        for start in range(0, len(source), step):
            yield unit_range(torch.from_numpy(source[start : start + step]))

    return Traits.joined(Traits.of(x, with_prints) for x in batches())


def _of_folder(run: Run, part: TrainedPart, traits: Traits, is_complete: bool) -> Origin:
    task, splits = run.settings.task, part.task.splits
    assert splits and splits.grouping
    is_pretrained = part.task.info.weights == Weights.PRETRAINED
    distinct = np.unique(traits.hashes, return_index=True)[1]
    thumbnails = traits.take(distinct).prints["thumbnail"]
    return Origin(
        folder=str(Path(str(task.path)).absolute()),
        data_dir=str(Path(run.settings.data_dir).absolute()) if part.task.trunk else None,
        label_headers=tuple(splits.label_headers),
        label_separator=task.label_separator,
        grouping=splits.grouping,
        finds_shots=bool(task.near_duplicates and part.task.trunk and is_pretrained),
        is_complete=is_complete,
        sketch_limit=sketches.limit_for(thumbnails) if len(thumbnails) else None,
    )
