"""A user's images, divided into training, validation and test sets."""

import copy
import difflib
import hashlib
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hatchrun.data.folder import split_file
from hatchrun.data.folder.grouping import Grouping
from hatchrun.data.folder.groups import find_groups, masked_paths
from hatchrun.data.folder.listing import Listing
from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.value_range import find_value_range
from hatchrun.data.folder.values import strata_of
from hatchrun.data.images import scan
from hatchrun.data.images.arrays import Geometry, Splits
from hatchrun.data.images.cache import CACHE_FOLDER, remembered
from hatchrun.data.images.decode import DECODER
from hatchrun.data.images.files import UnreadableImages, decode_files, entry_name
from hatchrun.data.images.pool import Pool, assemble
from hatchrun.data.splitting import separation, shots
from hatchrun.data.splitting.division import Division, TooFewClusters, divide
from hatchrun.data.splitting.duplicates import VERSION, cluster
from hatchrun.data.splitting.folds import Validation, deal, fold_or_hold_out
from hatchrun.data.splitting.keys import Keys
from hatchrun.data.splitting.separation import SPLITS, TRAIN, EmptiedByGroups, Separation
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate, counted

if TYPE_CHECKING:  # it loads PyTorch
    from hatchrun.data.folder.shot_search import ShotSearch

MEANINGLESS_GROUPS = "If the groups mean nothing, use task.group_pattern='(.*)'."
REUSED_NAMES = "If the splits only reuse the names of folders, use task.group_pattern='(.*)/'."


def load_folder(
    listing: Listing,
    geometry: Geometry,
    data_dir: Path,
    validation: Validation = None,
    subset: int | None = None,
    split_seed: int = 0,
    *,
    prefers_folds: bool = False,
    presplit_only: bool = False,
    group_pattern: str | None = None,
    near_duplicates: bool = True,
    shot_search: ShotSearch | None = None,
) -> Splits:
    """Read class folders, with or without train/, val/ and test/ above them, or a label sheet.

    Args:
        listing: The labelled files. It is not changed.
        geometry: The size to decode them to. The result's `geometry` adds what was learnt from
            the files, and is the one to use for any other image.
        data_dir: Where the decoded images are cached.
        validation: How many images to hold out, or "folds" for cross-fitting.
        subset: The most images to use in each split, for a short run.
        split_seed: Chooses the splits.
        prefers_folds: Whether cross-fitting is the default.
        presplit_only: Take no test or validation image from the training images.
        group_pattern: A regular expression whose first group, found in an image's path under
            the folder, names its patient, site or video.
        near_duplicates: Whether to search for edited copies and repeated shots.
        shot_search: Finds repeated shots with a backbone.
    """
    listing = replace(listing, notes=copy.deepcopy(listing.notes))
    notes, classes = listing.notes, listing.classes
    check_cache_is_outside(notes.root, data_dir)
    files = listing.paths
    if presplit_only:
        _check_for_checkpoint(listing, listing.files, validation)
    value_range = geometry.value_range or find_value_range(files, notes, data_dir)
    geometry = replace(geometry, value_range=value_range, decoder=DECODER)
    pools = _decode(listing, geometry, data_dir)

    given = np.repeat([*map(SPLITS.index, listing.files)], [*map(len, pools)])
    labels = np.concatenate([pool.labels for pool in pools])
    prints = np.concatenate([pool.summaries["fingerprint"] for pool in pools])
    paths = np.array([*map(notes.relative, files)], object)
    hashes, first, exact = np.unique(prints["hash"], return_index=True, return_inverse=True)
    pictures = hashes.tobytes().hex()

    recorded = split_file.recorded_groups(listing, prints["hash"])
    repeated = all(file in recorded for file in files)
    if repeated:  # searching again, on fewer images or with another model, could change it
        notes.add("The sheet records an earlier run's split, which is repeated")
        near_duplicates = False
    named = recorded if repeated else find_groups(listing, group_pattern, prints, recorded)
    names = [*map(named.get, files)]
    groups, keys = separation.numbered(names), Keys.of(prints["hash"], names)
    near = exact
    if near_duplicates:
        key = digest([VERSION, pictures])
        near = remembered(data_dir, "duplicates", key, lambda: cluster(prints[first]).tolist())
        near = np.array(near)[exact]
    try:
        found = separation.separate(given, groups, exact, near, None if repeated else labels)
    except EmptiedByGroups as error:
        raise HatchrunError(f"{error} {REUSED_NAMES} {MEANINGLESS_GROUPS}") from error
    _note_separation(found, given, paths, notes)
    search, name, neighbours = near_duplicates and shot_search, digest(pictures), {}
    if search and (nearest := search.neighbours(name, pools, first, data_dir)):
        links = shots.link(nearest, first, labels, found.clusters, groups >= 0)
        found, neighbours = _join_shots(found, links, given, paths, notes), {name: nearest}
    if presplit_only:  # again, since a split may have held only duplicates
        _check_for_checkpoint(listing, [SPLITS[x] for x in set(given[found.usable])], validation)
    train_labels = labels[found.usable & (given == TRAIN)]
    values = listing.values.of(files) if listing.values else None
    if values is None and (lost := _absent(classes, train_labels)):
        raise HatchrunError(
            f"Every training image of {abbreviate(lost)} is also in another class. Put each "
            "image in one class, or use task.near_duplicates=false if they only look alike."
        )

    order = np.lexsort((found.clusters, labels, exact))  # by contents, so that names do not matter
    known = labels, given, found
    draw = partial(
        divide, *known, seed=split_seed, subset=subset, needs_test=True, order=order, keys=keys
    )
    try:
        division, folds = fold_or_hold_out(draw, *known, validation, prefers_folds)
    except TooFewClusters as error:
        raise HatchrunError(
            f"{error} Add images of other groups, or give your own train/, val/ and test/ folders, "
            f"or hold none out with validation=0. {MEANINGLESS_GROUPS} If different images were "
            "taken for duplicates or repeated shots, use task.near_duplicates=false."
        ) from error
    if not len(division.test):
        raise HatchrunError(
            f"task.path={notes.root} has too few different images to set any aside for testing. "
            "Add images, or a test/ folder."
        )
    if values is None:
        _note_misspelt(classes, train_labels, notes)
        if untested := _absent(classes, labels[division.test]):
            notes.add("The scores leave out the classes that have no test image", untested)
    elif unseen := _absent(listing.names, values[division.train].nonzero()[1]):
        notes.add("No training image has these labels, so they cannot be learnt", unseen)
    if values is not None and folds is not None:
        # The folds depend on the training images alone, so that split.csv repeats them.
        folds = deal(
            strata_of(values[division.train], listing.names), found.clusters[division.train]
        )

    splits = assemble(listing.names, pools, division, values)
    numbers = split_file.cluster_numbers(keys, found.clusters, division)
    used = np.concatenate(division)
    clusters = np.searchsorted(np.unique(numbers[used]), numbers)  # the same, counted from 0
    described = {
        name: replace(getattr(splits, name), paths=[*paths[rows]], groups=clusters[rows])
        for name, rows in division._asdict().items()
    }
    sheet = listing.contents
    cells = (
        [listing.values.cells[x] for x in files] if listing.values else [classes[x] for x in labels]
    )
    return replace(
        splits,
        **described,
        folds=folds,
        notes=notes.sentences,
        private_notes=notes.private,
        masked_paths={} if recorded else masked_paths(paths, names),
        left_out=notes.left_out,
        decoded_with=geometry,
        pictures=_pictures_digest(prints, labels if values is None else values, division),
        record=split_file.split_rows(paths, cells, numbers, division),
        checked=frozenset(map(notes.relative, sheet.checked if sheet else ())),
        label_headers=sheet.roles.label if sheet else [],
        grouping=Grouping.of(named, group_pattern, sheet),
        neighbours=neighbours,
    )


def _pictures_digest(prints: np.ndarray, labels: np.ndarray, division: Division) -> str:
    """A digest of each split's pictures and labels that is the same at any decoded size."""
    hashes = (hashlib.sha256(record.tobytes()).hexdigest() for record in prints)
    pairs = list(zip(hashes, labels.tolist(), strict=True))
    splits = division.train, [*division.tuning, *division.conformal], division.test
    return digest([digest(sorted(pairs[row] for row in rows)) for rows in splits])


def _join_shots(
    found: Separation, links: shots.Links, given: np.ndarray, paths: np.ndarray, notes: Notes
) -> Separation:
    """Join the clusters that repeated shots link, and name the shots and what they leave out."""
    joined = separation.with_links(found, given, *links)
    if emptied := np.setdiff1d(given[found.usable], given[joined.usable]).tolist():
        raise HatchrunError(
            f"Every {SPLITS[emptied[0]]} image is a repeated shot of something in an earlier "
            "split, so the scores would be too good. Put all the images in one folder for each "
            "class, and hatchrun will split them. If they only look alike, use "
            "task.near_duplicates=false."
        )
    lost = found.usable & ~joined.usable
    details = [f"with {path}" for path in paths[joined.earlier[lost]]]
    notes.leave_out([*paths[lost]], "showing an object that an earlier split has", details)
    a, b = (rows[joined.usable[links[0]] & joined.usable[links[1]]] for rows in links)
    clusters, examples = np.unique(joined.clusters[a], return_index=True)
    if len(clusters):
        count = int(np.sum(joined.usable & np.isin(joined.clusters, clusters)))
        notes.add(
            f"Kept repeated shots on one side of every split. {counted(count)} seem to show "
            f"{counted(len(clusters), 'object')}",
            [f"{paths[a[link]]} ~ {paths[b[link]]}" for link in examples],
        )
    return joined


def _note_separation(found: Separation, given: np.ndarray, paths: np.ndarray, notes: Notes) -> None:
    """Name the images that conflict, that were left out, and that are copies of each other."""

    def pairs(chosen: np.ndarray) -> list[str]:
        copies = defaultdict(list)
        for number, path in zip(found.copies[chosen].tolist(), paths[chosen], strict=True):
            copies[number].append(path)
        return [f"{each[0]} = {each[-1]}" for each in copies.values()]

    if found.conflicts.any():
        notes.add(
            f"{counted(found.conflicts.sum())} have a duplicate in another class, so they are "
            "left out of the test and validation sets",
            pairs(found.conflicts),
        )
    by_group = (found.earlier >= 0) & ~found.repeats
    for split, name in enumerate(SPLITS):
        rows = found.repeats & (given == split)
        details = [f"same as {path}" for path in paths[found.earlier[rows]]]
        notes.leave_out([*paths[rows]], f"in {name} but also in an earlier split", details)
    details = [f"with {path}" for path in paths[found.earlier[by_group]]]
    notes.leave_out([*paths[by_group]], "in a group that an earlier split has", details)
    if by_group.any():
        notes.sentences.append(REUSED_NAMES)
    unusable = ~found.usable & (found.earlier < 0)
    notes.leave_out([*paths[unusable]], "with a duplicate in another class")
    copied = found.usable & (np.bincount(found.copies, found.usable)[found.copies] > 1)
    if examples := pairs(copied):
        notes.add(
            f"Kept duplicates on one side of every split. {counted(copied.sum())} are copies or "
            f"near-copies of {counted(len(examples), 'picture')}",
            examples,
        )


def _note_misspelt(classes: list[str], labels: np.ndarray, notes: Notes) -> None:
    counts = dict(zip(classes, np.bincount(labels, minlength=len(classes)), strict=True))
    common = [name for name in classes if counts[name] >= 10]
    pairs = [
        f"{name} for {similar[0]}"
        for name in classes
        if counts[name] <= 2 and (similar := difflib.get_close_matches(name, common, 1, 0.8))
    ]
    if pairs:
        notes.add("These classes have only an image or two, and may be misspelt", pairs)


def _absent(classes: list[str], labels: np.ndarray) -> list[str]:
    return [classes[label] for label in np.setdiff1d(np.arange(len(classes)), labels)]


def check_cache_is_outside(folder: Path, data_dir: Path) -> None:
    if (data_dir / CACHE_FOLDER).resolve().is_relative_to(folder.resolve()):
        raise HatchrunError(
            f"data_dir={data_dir} would put the decoded images inside {folder}, which is only "
            "read. Set data_dir to a folder outside it."
        )


def _check_for_checkpoint(listing: Listing, splits: Container[str], validation: Validation) -> None:
    path, train = listing.notes.root, listing.folders["train"]
    if "val" not in splits and ("test" not in splits or validation != 0):
        raise HatchrunError(
            f"The checkpoint may have been trained on the images in {train}, so none "
            f"of them can be held out or tested on. Give {path} the folders train/, val/ and "
            "test/, or the sheet a split column. The last two need images that the checkpoint has "
            "not seen. With validation=0, val/ is not needed."
        )
    names = [] if listing.sheet else [folder.name for folder in scan.subfolders(train)]
    if names != sorted(names):
        raise HatchrunError(
            f"The classes in {train} sort differently on macOS and elsewhere, by their accents, so "
            "the checkpoint's outputs cannot be matched to them. Start each name with its "
            "output's number: 00, 01, ..."
        )


def _decode(listing: Listing, geometry: Geometry, data_dir: Path) -> list[Pool]:
    pools, faults = [], []
    for split, files in listing.files.items():
        folder = listing.folders[split]
        name = entry_name(split, listing.sheet or folder, geometry)
        try:
            pools.append(decode_files(folder, files, geometry, data_dir, name, fingerprints=True))
        except UnreadableImages as error:
            faults.append(str(error))
    if faults:
        raise UnreadableImages("\n".join(faults))
    return pools
