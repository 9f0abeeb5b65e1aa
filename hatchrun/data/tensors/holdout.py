"""The library's samples, given to the splitter with what is known of their copies and groups."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hatchrun.data.batches import ArraySource, BatchSource, in_order
from hatchrun.data.splitting import division, shots
from hatchrun.data.splitting.duplicates import find_duplicates
from hatchrun.data.splitting.folds import Validation, fold_or_hold_out
from hatchrun.data.splitting.separation import Separation, join, numbered, separate, with_links
from hatchrun.data.tensors.conversion import row_hashes
from hatchrun.data.tensors.samples import Samples, take
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

# These are in the order of the splitter's numbers.
SPLITS = TRAIN, VALIDATION, TEST = "train_data", "validation_data", "test_data"
# Equal rows of a table are not copies if this fraction of its rows would be equal by chance, or if
# the table only repeats a few different rows many times.
CHANCE_REPEATS = 0.05
FEW_ROWS = 32
SMALLEST_IMAGE = 16  # smaller images, in pixels a side, are not searched for near-copies
MOST_COPIES = 16  # more near-copies than this, and than 5 % of the data, are only look-alikes


def divide(
    data: dict[str, Samples],
    groups: Any,
    count: Validation,
    seed: int,
    stratify: bool,
    near_duplicates: bool = True,
    backbone: Callable[[], shots.Backbone | None] = lambda: None,
    prefers_folds: bool = False,
) -> tuple[list[BatchSource], dict[str, np.ndarray], np.ndarray | None]:
    """The training, tuning, conformal and test samples, their clusters by split, and any folds.

    Args:
        data: The splits that the user gave, by the names in `SPLITS`.
        groups: The caller's `groups`.
        count: How many training samples to hold out, "folds" for cross-fitting, or None for the
            default. Validation data is all held out, and leaves no room for a number.
        seed: Chooses the held-out samples and their halves.
        stratify: Whether the targets are classes.
        near_duplicates: Whether to search images for edited copies and repeated shots.
        backbone: Gives the pretrained network that finds those shots, if there is one.
        prefers_folds: Whether cross-fitting is the default.
    """
    data = {name: data[name] for name in SPLITS if name in data}
    sources = [samples.source for samples in data.values()]
    given = np.repeat([*map(SPLITS.index, data)], [*map(len, sources)])
    labels = np.zeros_like(given)
    if stratify:
        targets = [x.targets.argmax(1) if x.targets.ndim > 1 else x.targets for x in sources]
        labels = torch.cat(targets).numpy()
    inputs = next(iter(data.values())).inputs
    named = _links(data, _groups_by_split(groups, data))
    are_pictures = len(inputs) == 1 and inputs[0].ndim == 4
    near = exact = _exact_copies(data)
    searches = near_duplicates and are_pictures and (count != 0 or data.keys() != {TRAIN})
    if searches and min(inputs[0].shape[2:]) >= SMALLEST_IMAGE:
        near = _near_copies(sources)
    found = separate(given, named, exact, near, labels if are_pictures else None)
    _warn_of_left_out(found, given)
    if near is not exact and (network := backbone()):
        first = np.unique(exact, return_index=True)[1]
        nearest = shots.nearest(np.concatenate([*map(network.features, sources)])[first])
        links = shots.link(nearest, first, labels, found.clusters, named >= 0)
        found = _without_later_shots(found, given, links)
    count = None if VALIDATION in data and count != "folds" else count
    draw = partial(division.divide, labels, given, found, seed=seed)
    try:
        splits, folds = fold_or_hold_out(draw, labels, given, found, count, prefers_folds)
    except division.TooFewClusters as error:
        raise HatchrunError(f"{error} Pass validation_data, or validation=0.") from error

    if folds is None and (VALIDATION in data or count == 0):
        if groups is not None and not isinstance(groups, Mapping):
            log.warning(
                "No samples of train_data are held out, so its groups change nothing. To leave "
                'them out of other data, pass groups={"train_data": ..., "validation_data": ...}.'
            )
    elif (distinct := len(np.unique(found.clusters[: len(sources[0])]))) < len(sources[0]):
        log.info(f"The {distinct:,} groups or sets of copies in train_data are not divided.")
    uses = [(splits.tuning, VALIDATION, "calibrated"), (splits.test, TEST, "scored")]
    uses += [] if folds is None else [(splits.train, VALIDATION, "calibrated")]
    for rows, name, use in uses:
        if len(rows) and getattr(data[origin := SPLITS[given[rows[0]]]].source, "is_random", False):
            log.warning(
                f"The samples of {origin} change each time that they are read, so the ensemble is "
                f"{use} on augmented ones. Pass {name} with no random transforms, and with none of "
                "the training samples."
            )
    located = (division.locate(sources, rows) for rows in splits)
    taken = [x if len(rows) == len(x) else take(x, torch.from_numpy(rows)) for x, rows in located]
    return taken, {name: found.clusters[rows] for name, rows in splits._asdict().items()}, folds


def _warn_of_left_out(found: Separation, given: np.ndarray) -> None:
    """Say what each split loses, and refuse a split that has nothing left."""
    for split in np.unique(given[~found.usable]):
        name, inside = SPLITS[split], given == split
        earlier = found.earlier[inside & ~found.usable]
        faults = ["copies of a picture in another class"] if (earlier < 0).any() else []
        if others := " or ".join(SPLITS[x] for x in np.unique(given[earlier[earlier >= 0]])):
            faults.insert(0, f"also in {others}, as copies or by their group")
        fault = ", or ".join(faults)
        if len(earlier) == inside.sum():
            raise HatchrunError(
                f"All samples of {name} are {fault}, so none can be used. Give it other samples."
            )
        log.warning(f"Leaving out {len(earlier):,} of {inside.sum():,} samples of {name}, {fault}.")


def _without_later_shots(found: Separation, given: np.ndarray, links: shots.Links) -> Separation:
    joined = with_links(found, given, *links)
    lost = found.usable & ~joined.usable
    for split in np.unique(given[lost]):
        name, inside = SPLITS[split], given == split
        fault = "repeated shots of objects in an earlier split"
        if not joined.usable[inside].any():
            raise HatchrunError(
                f"All samples of {name} are {fault}. Give it other samples or, if they only look "
                'alike, pass settings={"task.near_duplicates": False}.'
            )
        log.warning(f"Leaving out {lost[inside].sum():,} samples of {name}, which are {fault}.")
    return joined


def _groups_by_split(groups: Any, data: dict[str, Samples]) -> dict[str, list[Hashable]]:
    given = {} if groups is None else groups if isinstance(groups, Mapping) else {TRAIN: groups}
    found = {}
    for name, values in given.items():
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
        if name not in data or array.shape != (len(data[name].source),):
            sizes = ", ".join(f"{len(x.source):,} in {key}" for key, x in data.items())
            raise HatchrunError(
                f"groups needs one value for each sample ({sizes}), but has shape "
                f"{[*array.shape]} for {name}."
            )
        found[name] = array.tolist()
        if any(str(x) in ("None", "nan", "<NA>") for x in found[name]):
            raise HatchrunError(f"Some groups of {name} are missing. Give each sample one.")
    return found


def _links(data: dict[str, Samples], keys: Mapping[str, Sequence[Hashable]]) -> np.ndarray:
    """A number for each sample that is equal for equal keys, or -1 in a split that has no keys."""
    return numbered(chain(*(keys.get(name) or [None] * len(data[name].source) for name in data)))


def _exact_copies(data: dict[str, Samples]) -> np.ndarray:
    """A number for each sample that is equal for samples with the same origin or the same input."""
    # The same data, passed as two splits, is a copy even if its rows also repeat by chance.
    ids = numbered((x.source.digest, row) for x in data.values() for row in range(len(x.source)))
    ids = join(ids, _links(data, {name: x.origins for name, x in data.items()}))
    if repeats_by_chance(next(iter(data.values())).source):
        return ids
    return join(ids, numbered(chain(*(x.hashes or _hashes(x.source) for x in data.values()))))


def _near_copies(sources: list[BatchSource]) -> np.ndarray:
    """A number for each image that is equal for its edited copies, or -1 for a look-alike."""
    batches = (x for source in sources for x, _ in in_order(source, 32))
    found = find_duplicates(image for x in batches for image in x.movedim(1, -1).float().numpy())
    # Synthetic images may differ only in what the search ignores, such as brightness or direction.
    # So copies must have the same target, and cannot be a large fraction of the data.
    alike = np.bincount(found)[found] > max(len(found) / 20, MOST_COPIES)
    targets = (target for source in sources for target in row_hashes(source.targets))
    return np.where(alike, -1, numbered(zip(found.tolist(), targets, strict=True)))


def _hashes(source: BatchSource) -> list[int]:
    assert isinstance(source, ArraySource)
    x = torch.as_tensor(source.inputs)
    return row_hashes(x if x.ndim == 2 and x.dtype == torch.float64 else x.float())


def repeats_by_chance(source: BatchSource) -> bool:
    """Whether this is a table with so few possible rows that unrelated samples are often equal.

    A table of flags is an example. Shuffling each column of the distinct rows shows how often rows
    are equal by chance.
    """
    x = getattr(source, "inputs", None)
    if x is None or x.ndim != 2:
        return False
    _, first = np.unique(_hashes(source), return_index=True)
    if len(first) == len(x) or len(first) <= min(FEW_ROWS, len(x) / 4):
        return len(first) < len(x)
    shuffled = np.random.default_rng(0).permuted(x.numpy()[np.sort(first)], axis=0)
    return len(set(row_hashes(torch.from_numpy(shuffled)))) < (1 - CHANCE_REPEATS) * len(first)
