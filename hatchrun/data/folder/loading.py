"""A user's images, divided into training, validation and test sets."""

import copy
import difflib
import hashlib
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import numpy as np

from hatchrun.data.folder.groups import find_groups
from hatchrun.data.folder.listing import Listing
from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.value_range import find_value_range
from hatchrun.data.images import scan
from hatchrun.data.images.arrays import Geometry, Splits
from hatchrun.data.images.cache import CACHE_FOLDER, remembered
from hatchrun.data.images.decode import DECODER
from hatchrun.data.images.files import UnreadableImages, decode_files, entry_name
from hatchrun.data.images.pool import Pool, assemble
from hatchrun.data.splitting import separation
from hatchrun.data.splitting.division import Division, TooFewClusters, divide
from hatchrun.data.splitting.duplicates import VERSION, cluster
from hatchrun.data.splitting.separation import SPLITS, TRAIN, EmptiedByGroups, Separation
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate, counted

MEANINGLESS_GROUPS = "If the groups mean nothing, use task.group_pattern='(.*)'."
REUSED_NAMES = "If the splits only reuse the names of folders, use task.group_pattern='(.*)/'."


def load_folder(
    listing: Listing,
    geometry: Geometry,
    data_dir: Path,
    validation: int | None = None,
    subset: int | None = None,
    split_seed: int = 0,
    *,
    presplit_only: bool = False,
    group_pattern: str | None = None,
    near_duplicates: bool = True,
) -> Splits:
    """Read class folders, with or without train/, val/ and test/ above them, or a label sheet.

    Args:
        listing: The labelled files. It is not changed.
        geometry: The size to decode them to. The result's `geometry` adds what was learnt from
            the files, and is the one to use for any other image.
        data_dir: Where the decoded images are cached.
        validation: How many images to hold out.
        subset: The most images to use in each split, for a short run.
        split_seed: Chooses the splits.
        presplit_only: Take no test or validation image from the training images.
        group_pattern: A regular expression whose first group, found in an image's path under
            the folder, names its patient, site or video.
        near_duplicates: Whether to search for edited copies as well as exact ones.
    """
    listing = replace(listing, notes=copy.deepcopy(listing.notes))
    notes, classes = listing.notes, listing.classes
    check_cache_is_outside(notes.root, data_dir)
    files = [file for labelled in listing.files.values() for file, _ in labelled]
    if presplit_only:
        _check_for_checkpoint(listing, listing.files, validation)
    value_range = geometry.value_range or find_value_range(files, notes, data_dir)
    geometry = replace(geometry, value_range=value_range, decoder=DECODER)
    pools = _decode(listing, geometry, data_dir)

    given = np.repeat([*map(SPLITS.index, listing.files)], [*map(len, pools)])
    labels = np.concatenate([pool.labels for pool in pools])
    prints = np.concatenate([pool.summaries["fingerprint"] for pool in pools])
    groups = separation.numbered(map(find_groups(listing, group_pattern, prints).get, files))
    paths = np.array([*map(notes.relative, files)], object)
    exact, near = _find_copies(prints, data_dir, near_duplicates)
    try:
        found = separation.separate(given, groups, exact, near, labels)
    except EmptiedByGroups as error:
        raise HatchrunError(f"{error} {REUSED_NAMES} {MEANINGLESS_GROUPS}") from error
    _note_separation(found, given, paths, notes)
    if presplit_only:  # again, since a split may have held only duplicates
        _check_for_checkpoint(listing, [SPLITS[x] for x in set(given[found.usable])], validation)
    train_labels = labels[found.usable & (given == TRAIN)]
    if lost := _absent(classes, train_labels):
        raise HatchrunError(
            f"Every training image of {abbreviate(lost)} is also in another class. Put each "
            "image in one class, or use task.near_duplicates=false if they only look alike."
        )

    order = np.lexsort((found.clusters, labels, exact))  # by contents, so that names do not matter
    try:
        division = divide(
            labels, given, found, validation, split_seed, subset, needs_test=True, order=order
        )
    except TooFewClusters as error:
        raise HatchrunError(
            f"{error} Add images of other groups, or give your own train/, val/ and test/ folders, "
            f"or hold none out with validation=0. {MEANINGLESS_GROUPS} If different images were "
            "taken for duplicates, use task.near_duplicates=false."
        ) from error
    if not len(division.test):
        raise HatchrunError(
            f"task.path={notes.root} has too few different images to set any aside for testing. "
            "Add images, or a test/ folder."
        )
    _note_misspelt(classes, train_labels, notes)
    if untested := _absent(classes, labels[division.test]):
        notes.add("The scores leave out the classes that have no test image", untested)

    splits = assemble(classes, pools, division)
    described = {
        name: replace(getattr(splits, name), paths=[*paths[rows]], groups=found.clusters[rows])
        for name, rows in division._asdict().items()
    }
    splits = replace(splits, **described, pictures=_pictures_digest(prints, labels, division))
    splits = replace(splits, private_notes=notes.private)
    return replace(splits, notes=notes.sentences, left_out=notes.left_out, decoded_with=geometry)


def _pictures_digest(prints: np.ndarray, labels: np.ndarray, division: Division) -> str:
    """A digest of each split's pictures and labels that is the same at any decoded size."""
    hashes = (hashlib.sha256(record.tobytes()).hexdigest() for record in prints)
    pairs = list(zip(hashes, labels.tolist(), strict=True))
    splits = division.train, [*division.tuning, *division.conformal], division.test
    return digest([digest(sorted(pairs[row] for row in rows)) for rows in splits])


def _find_copies(prints: np.ndarray, data_dir: Path, search: bool) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers for each image: one is equal for exact copies, and one for near-copies too."""
    hashes, first, exact = np.unique(prints["hash"], return_index=True, return_inverse=True)
    if not search:
        return exact, exact
    key = digest([VERSION, hashes.tobytes().hex()])
    near = remembered(data_dir, "duplicates", key, lambda: cluster(prints[first]).tolist())
    return exact, np.array(near)[exact]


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
            "neither tested on nor held out",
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
    return [classes[label] for label in np.setdiff1d(range(len(classes)), labels)]


def check_cache_is_outside(folder: Path, data_dir: Path) -> None:
    if (data_dir / CACHE_FOLDER).resolve().is_relative_to(folder.resolve()):
        raise HatchrunError(
            f"data_dir={data_dir} would put the decoded images inside {folder}, which is only "
            "read. Set data_dir to a folder outside it."
        )


def _check_for_checkpoint(listing: Listing, splits: Container[str], validation: int | None) -> None:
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
