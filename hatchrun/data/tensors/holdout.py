"""Dividing the library's samples so that no copy and no group is on two sides."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hatchrun.data.batches import ArraySource, BatchSource, in_order
from hatchrun.data.splitting import draws
from hatchrun.data.splitting.duplicates import connect, find_duplicates
from hatchrun.data.tensors.conversion import row_hashes
from hatchrun.data.tensors.samples import Samples, take
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

TRAIN, VALIDATION, TEST = "train_data", "validation_data", "test_data"
CHANCE_REPEATS = 0.05  # a table in which this share of rows repeats by chance has no "copies"
FEW_ROWS = 32  # nor has one that repeats at most this many different rows, many times each
SMALLEST_IMAGE = 16  # pixels a side, for edited copies to be searched for
MOST_COPIES = 16  # of one image, in a small data set


def divide(
    data: dict[str, Samples],
    groups: Any,
    count: int,
    seed: int,
    stratify: bool,
    near_duplicates: bool = True,
) -> tuple[list[BatchSource], np.ndarray]:
    """The training, tuning, conformal and test samples, and each training sample's cluster.

    Args:
        groups: The caller's `groups`.
        count: How many training samples to hold out, if there is no validation data.
        stratify: Whether the targets are classes.
        near_duplicates: Whether to search images for edited copies too.
    """
    searches = near_duplicates and (count > 0 or len(data) > 1)
    ids = _clusters(data, _groups_by_part(groups, data), searches)
    rows = {name: _unseen(name, data, ids) for name in data}
    sources = {name: samples.source for name, samples in data.items()}
    if VALIDATION not in data:
        targets = sources[TRAIN].targets
        labels = targets.argmax(1) if stratify and targets.ndim > 1 else targets
        held = _held_out(labels.numpy() if stratify else None, ids[TRAIN], count, seed)
        rows[TRAIN], rows[VALIDATION] = np.flatnonzero(~held), np.flatnonzero(held)
        sources[VALIDATION], ids[VALIDATION] = sources[TRAIN], ids[TRAIN]
    if groups is not None and not isinstance(groups, Mapping) and (VALIDATION in data or not count):
        log.warning(
            "No samples of train_data are held out, so its groups change nothing. To keep them out "
            'of the other data, pass groups={"train_data": ..., "validation_data": ...}.'
        )
    # Not stratified: conformal coverage assumes a plain random sample.
    held_out = rows[VALIDATION]
    half = _draw(None, ids[VALIDATION][held_out], len(held_out) // 2, seed, "halves")

    def part(name: str, chosen: np.ndarray) -> BatchSource:
        source = sources.get(name, sources[TRAIN])
        return source if len(chosen) == len(source) else take(source, torch.from_numpy(chosen))

    for name, use in ((VALIDATION, "calibrated"), (TEST, "scored")):
        if len(rows.get(name, ())) and getattr(sources[name], "is_random", False):
            log.warning(
                f"The samples of {name if name in data else TRAIN} change each time that they are "
                f"read, so the ensemble is {use} on augmented ones. Pass {name} with no random "
                "transforms, and with none of the training samples."
            )
    parts = [
        part(TRAIN, rows[TRAIN]),
        part(VALIDATION, held_out[~half]),
        part(VALIDATION, held_out[half]),
        part(TEST, rows.get(TEST, held_out[:0])),
    ]
    return parts, ids[TRAIN][rows[TRAIN]]


def _held_out(labels: np.ndarray | None, ids: np.ndarray, count: int, seed: int) -> np.ndarray:
    if count > len(ids) - draws.FEWEST_TO_TRAIN:
        raise HatchrunError(f"validation={count} leaves too little of {len(ids)} samples.")
    held, distinct = _draw(labels, ids, count, seed, "validation"), len(np.unique(ids))
    if count and distinct < len(ids):
        formed = (
            f"The {len(ids):,} samples of train_data form {distinct:,} groups or sets of copies"
        )
        if held.sum() < count / 4:
            raise HatchrunError(
                f"{formed}, too few to hold some out. Pass validation_data, or validation=0."
            )
        log.info(f"{formed}. Each is either trained on or held out.")
    return held


def _draw(
    labels: np.ndarray | None, ids: np.ndarray, count: int, seed: int, purpose: str
) -> np.ndarray:
    labels = np.zeros(len(ids), np.int64) if labels is None else labels
    return draws.draw_groups(labels, ids, count, seed, purpose)


def _unseen(name: str, data: dict[str, Samples], ids: dict[str, np.ndarray]) -> np.ndarray:
    """The rows of one part that share no cluster with the parts before it."""
    seen, sources = np.zeros(len(ids[name]), bool), list[str]()
    for earlier in list(data)[: list(data).index(name)]:
        same = data[earlier].source.digest == data[name].source.digest
        if (overlap := np.isin(ids[name], ids[earlier]) | same).any():
            seen, sources = seen | overlap, [*sources, earlier]
    fault = f"also in {' or '.join(sources)}, as copies or by their group"
    if seen.all():
        raise HatchrunError(
            f"All samples of {name} are {fault}, and that overlap would flatter the ensemble. "
            f"Give {name} samples of its own."
        )
    if seen.any():
        log.warning(f"Leaving out {seen.sum():,} of {len(seen):,} samples of {name}, {fault}.")
    return np.flatnonzero(~seen)


def _groups_by_part(groups: Any, data: dict[str, Samples]) -> dict[str, list[Hashable]]:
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


def _clusters(
    data: dict[str, Samples], groups: dict[str, list[Hashable]], near_duplicates: bool
) -> dict[str, np.ndarray]:
    """A number for each sample of each part. Copies and a group's samples share theirs."""
    sizes = [len(samples.source) for samples in data.values()]
    starts = dict(zip(data, np.cumsum([0, *sizes]).tolist(), strict=False))
    keys: list[Mapping[str, Sequence[Hashable]]] = [
        groups,
        _near_copies(data) if near_duplicates else {},
    ]
    keys.append({name: samples.origins for name, samples in data.items()})
    if not _repeats_by_chance(data[TRAIN].source):
        keys.append({name: x.hashes or _hashes(x.source) for name, x in data.items()})
    edges = []
    for by_part in keys:
        first: dict[Hashable, int] = {}
        for name, values in by_part.items():
            for row, key in enumerate(values, starts[name]):
                if first.setdefault(key, row) != row:
                    edges.append((row, first[key]))
    ids = connect(sum(sizes), *np.array(edges).T) if edges else np.arange(sum(sizes))
    return dict(zip(data, np.split(ids, np.cumsum(sizes)), strict=False))


def _near_copies(data: dict[str, Samples]) -> dict[str, list[Hashable]]:
    """A key for each image, which its edited copies share. There are none for other inputs."""
    first = data[TRAIN].inputs
    if len(first) > 1 or first[0].ndim != 4 or min(first[0].shape[2:]) < SMALLEST_IMAGE:
        return {}
    batches = (x for samples in data.values() for x, _ in in_order(samples.source, 32))
    found = find_duplicates(image for x in batches for image in x.movedim(1, -1).float().numpy())
    # Made-up images may differ only in what the search ignores, such as brightness or direction.
    # So copies must have one target, and cannot be a large part of the data.
    alike = np.bincount(found)[found] > max(len(found) / 20, MOST_COPIES)
    found = np.where(alike, -1 - np.arange(len(found)), found)
    keys = iter(found.tolist())
    return {
        name: [(next(keys), target) for target in row_hashes(samples.source.targets)]
        for name, samples in data.items()
    }


def _hashes(source: BatchSource) -> list[int]:
    assert isinstance(source, ArraySource)
    x = torch.as_tensor(source.inputs)
    return row_hashes(x if x.ndim == 2 and x.dtype == torch.float64 else x.float())


def _repeats_by_chance(source: BatchSource) -> bool:
    """Whether it is a table with so few possible rows, such as of flags, that new data repeats too.

    Shuffling each column of the distinct rows shows how often rows are equal by chance.
    """
    x = getattr(source, "inputs", None)
    if x is None or x.ndim != 2:
        return False
    _, first = np.unique(_hashes(source), return_index=True)
    if len(first) == len(x) or len(first) <= min(FEW_ROWS, len(x) / 4):
        return len(first) < len(x)
    shuffled = np.random.default_rng(0).permuted(x.numpy()[np.sort(first)], axis=0)
    return len(set(row_hashes(torch.from_numpy(shuffled)))) < (1 - CHANCE_REPEATS) * len(first)
