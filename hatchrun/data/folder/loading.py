"""A user's images, divided into training, validation and test sets."""

import copy
import difflib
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
from hatchrun.data.images.cache import CACHE_FOLDER
from hatchrun.data.images.decode import DECODER
from hatchrun.data.images.files import UnreadableImages, decode_files, entry_name
from hatchrun.data.images.pool import Pool
from hatchrun.data.splitting import draws, leaks
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate

ENOUGH_HELD_OUT = 100  # a small set holds out a fifth, not a tenth, until it has this many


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
        subset: The most images to use in each part, for a short run.
        split_seed: Chooses the splits.
        presplit_only: Take no test or validation image from the training images.
        group_pattern: A regular expression whose first group, found in an image's path under
            `path`, names its patient, site or video.
        near_duplicates: Whether to search for edited copies as well as exact ones.
    """
    listing = replace(listing, notes=copy.deepcopy(listing.notes))
    check_cache_is_outside(path := listing.notes.root, data_dir)
    notes, folders = listing.notes, listing.folders
    groups = {notes.relative(f): name for f, name in find_groups(listing, group_pattern).items()}
    if presplit_only:
        _check_for_checkpoint(listing, listing.files, validation)
    files = [file for labelled in listing.files.values() for file, _ in labelled]
    value_range = geometry.value_range or find_value_range(files, notes, data_dir)
    geometry = replace(geometry, value_range=value_range, decoder=DECODER)
    pools = _decode(listing, geometry, data_dir)
    pools = leaks.separate(pools, groups, notes, data_dir, near_duplicates)
    if presplit_only:  # again, since a part may have held only duplicates
        _check_for_checkpoint(listing, pools, validation)
    if lost := _absent(listing.classes, pools["train"]):
        raise HatchrunError(
            f"Every training image of {abbreviate(lost)} is also in another class. Keep each "
            "image in one class, or use task.near_duplicates=false if they only look alike."
        )
    train, val, test = pools["train"], pools.get("val"), pools.get("test")

    if val is None:
        if test is None:
            train, test = draws.split_off_test(train, split_seed)
        train = draws.shorten(train, subset, split_seed)
        default = max(draws.usual_validation(len(train)), min(len(train) // 5, ENOUGH_HELD_OUT))
        train, held_out = draws.hold_out(train, validation, default, split_seed)
    else:
        train = draws.shorten(train, subset, split_seed)
        held_out, test = _use_val(folders["val"], val, test, validation, split_seed)
        held_out = draws.shorten(held_out, subset, split_seed)
    if not test:
        raise HatchrunError(
            f"task.path={path} has too few different images to set any aside for testing. "
            "Add images, or a test/ folder."
        )
    test = draws.shorten(test, subset).as_stored()
    _note_misspelt(listing.classes, pools["train"], notes)
    if untested := _absent(listing.classes, test):
        notes.add("The scores leave out the classes that have no test image", untested)
    splits = draws.assemble(listing.classes, train, held_out, test, split_seed)
    pictures = digest([part.pictures_digest() for part in (train, held_out, test)])
    return replace(
        splits,
        notes=notes.sentences,
        left_out=notes.left_out,
        decoded_with=geometry,
        pictures=pictures,
    )


def _note_misspelt(classes: list[str], pool: Pool, notes: Notes) -> None:
    counts = dict(zip(classes, np.bincount(pool.labels, minlength=len(classes)), strict=True))
    common = [name for name in classes if counts[name] >= 10]
    pairs = [
        f"{name} for {similar[0]}"
        for name in classes
        if counts[name] <= 2 and (similar := difflib.get_close_matches(name, common, 1, 0.8))
    ]
    if pairs:
        notes.add("These classes have only an image or two, and may be misspelt", pairs)


def _absent(classes: list[str], pool: Pool) -> list[str]:
    return [classes[label] for label in np.setdiff1d(range(len(classes)), pool.labels)]


def check_cache_is_outside(folder: Path, data_dir: Path) -> None:
    if (data_dir / CACHE_FOLDER).resolve().is_relative_to(folder.resolve()):
        raise HatchrunError(
            f"data_dir={data_dir} would put the decoded images inside {folder}, which is only "
            "read. Set data_dir to a folder outside it."
        )


def _check_for_checkpoint(listing: Listing, parts: Container[str], validation: int | None) -> None:
    path, train = listing.notes.root, listing.folders["train"]
    if "val" not in parts and ("test" not in parts or validation != 0):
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


def _decode(listing: Listing, geometry: Geometry, data_dir: Path) -> dict[str, Pool]:
    pools, faults = {}, []
    for part, files in listing.files.items():
        folder = listing.folders[part]
        name = entry_name(part, listing.sheet or folder, geometry)
        try:
            pool = decode_files(folder, files, geometry, data_dir, name, fingerprints=True)
        except UnreadableImages as error:
            faults.append(str(error))
        else:
            paths = np.array([listing.notes.relative(file) for file, _ in files], object)
            pools[part] = replace(pool, paths=paths)
    if faults:
        raise UnreadableImages("\n".join(faults))
    return pools


def _use_val(
    folder: Path, val: Pool, test: Pool | None, validation: int | None, seed: int
) -> tuple[Pool, Pool]:
    """The held-out and the test images. With no test/, val/ is divided between the two."""
    most = len(val) if test is not None else len(val) - len(np.unique(val.labels))
    if validation is not None and validation > most:
        raise HatchrunError(
            f"validation={validation} is more images than {folder} can give. "
            f"Use validation={most} or less."
        )
    if test is not None:
        return draws.shorten(val, validation, seed), test
    if validation is None:
        validation = min(len(val) // 2, draws.MOST_HELD_OUT)
    test, held_out = draws.divide(val, validation, seed, "validation")
    return held_out, test
