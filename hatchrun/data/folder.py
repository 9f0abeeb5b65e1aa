"""A user's class folders, divided into the parts that a task needs."""

import logging
from collections.abc import Container
from pathlib import Path

import numpy as np

from hatchrun.data import scan, split
from hatchrun.data.cache import CACHE_FOLDER
from hatchrun.data.imagefiles import UnreadableImages, decode_files, entry_name
from hatchrun.data.images import Geometry, Splits
from hatchrun.data.parts import part_folders
from hatchrun.data.pool import Pool
from hatchrun.utils.errors import HatchrunError

log = logging.getLogger(__name__)

ENOUGH_HELD_OUT = 100  # a small set holds out a fifth, not a tenth, until it has this many


def load_folder(
    path: Path,
    geometry: Geometry,
    data_dir: Path,
    validation: int | None = None,
    subset: int | None = None,
    split_seed: int = 0,
    *,
    presplit_only: bool = False,
) -> Splits:
    """Read class folders, with or without train/, val/ and test/ above them.

    With `presplit_only`, no test or held-out image is taken from the training images.
    """
    folders = part_folders(path)
    check_cache_is_outside(path, data_dir)
    beside = [] if folders["train"] == path else scan.subfolders(path)
    if others := [f.name for f in beside if f not in folders.values() and scan.has_images(f)]:
        log.warning("Leaving out folders beside %s: %s", folders["train"], scan.abbreviate(others))
    classes, files = _list_files(folders)
    if presplit_only:
        _check_for_checkpoint(path, folders["train"], files, validation)
    pools = _without_repeats(_decode(folders, files, geometry, data_dir), folders)
    if presplit_only:  # again, since a part may have been all repeats
        _check_for_checkpoint(path, folders["train"], pools, validation)
    train, val, test = pools["train"], pools.get("val"), pools.get("test")

    if val is None:
        if test is None:
            train, test = split.split_off_test(train, split_seed)
        train = split.shorten(train, subset, split_seed)
        default = max(split.usual_validation(len(train)), min(len(train) // 5, ENOUGH_HELD_OUT))
        train, held_out = split.hold_out(train, validation, default, split_seed)
    else:
        train = split.shorten(train, subset, split_seed)
        held_out, test = _use_val(folders["val"], val, test, validation, split_seed)
        held_out = split.shorten(held_out, subset, split_seed)
    if not test:
        raise HatchrunError(
            f"task.path={path} has too few different images to set any aside for testing. "
            "Add images, or a test/ folder."
        )
    test = split.shorten(test, subset).as_stored()
    return split.assemble(classes, train, held_out, test, split_seed)


def check_cache_is_outside(folder: Path, data_dir: Path) -> None:
    if (data_dir / CACHE_FOLDER).resolve().is_relative_to(folder.resolve()):
        raise HatchrunError(
            f"data_dir={data_dir} would put the decoded images inside {folder}, which is only "
            "read. Set data_dir to a folder outside it."
        )


def _check_for_checkpoint(
    path: Path, train: Path, parts: Container[str], validation: int | None
) -> None:
    if "val" not in parts and ("test" not in parts or validation != 0):
        raise HatchrunError(
            f"The checkpoint may have been trained on the images in {train}, so none "
            f"of them can be held out or tested on. Give {path} the folders train/, val/ and "
            "test/, the last two with images that the checkpoint has not seen. With "
            "validation=0, val/ is not needed."
        )
    names = [folder.name for folder in scan.subfolders(train)]
    if names != sorted(names):
        raise HatchrunError(
            f"The classes in {train} sort differently on macOS and elsewhere, by their accents, so "
            "the checkpoint's outputs cannot be matched to them. Start each name with its "
            "output's number: 00, 01, ..."
        )


def _list_files(folders: dict[str, Path]) -> tuple[list[str], dict[str, list[tuple[str, int]]]]:
    """The training images' classes, and the files and labels of each part that has labels."""
    found = {part: scan.files_by_class(folder) for part, folder in folders.items()}
    classes = sorted(found["train"])
    if len(classes) < 2:
        held = f"only one class, {classes[0]}" if classes else "no class folder with images"
        raise HatchrunError(
            f"{folders['train']} has {held}. "
            "task.path must hold two or more folders of images, each named after its class."
        )
    if garbled := [name for name in classes if name.encode(errors="replace").decode() != name]:
        raise HatchrunError(
            f"The name of the class {garbled[0]!a} in {folders['train']} is not UTF-8. Rename it."
        )
    if empty := [f.name for f in scan.subfolders(folders["train"]) if not scan.has_images(f)]:
        log.warning("Leaving out folders with no images: %s", scan.abbreviate(empty))

    files = {}
    for part, folder in folders.items():
        # Competitions ship test/*.jpg or test/images/*.jpg, and keep the labels.
        if part == "test" and len(found[part]) < 2 and found[part].keys().isdisjoint(classes):
            log.warning("Leaving out %s: its images are in no class folder", folder)
        else:
            files[part] = scan.label_known(folder, found[part], classes)
    return classes, files


def _decode(
    folders: dict[str, Path],
    files: dict[str, list[tuple[str, int]]],
    geometry: Geometry,
    data_dir: Path,
) -> dict[str, Pool]:
    pools, faults = {}, []
    for part, labelled in files.items():
        folder = folders[part]
        try:
            name = entry_name(part, folder, geometry)
            pools[part] = decode_files(folder, labelled, geometry, data_dir, name).by_content()
        except UnreadableImages as error:
            faults.append(str(error))
    if faults:
        raise UnreadableImages("\n".join(faults))
    return pools


def _without_repeats(pools: dict[str, Pool], folders: dict[str, Path]) -> dict[str, Pool]:
    """No image that training or calibration has seen may be scored. An emptied part is absent."""
    kept = {"train": pools["train"]}
    for part in [part for part in ("val", "test") if part in pools]:
        pool = pools[part]
        for earlier, seen in kept.items():
            if (again := np.isin(pool.hashes, seen.hashes)).any():
                where = again.sum(), folders[part], folders[earlier]
                log.warning("Leaving out %d images of %s that are in %s too", *where)
                pool = pool.take(~again)
        kept[part] = pool
    return {part: pool for part, pool in kept.items() if len(pool)}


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
        return split.shorten(val, validation, seed), test
    if validation is None:
        validation = min(len(val) // 2, split.MOST_HELD_OUT)
    test, held_out = split.divide(val, validation, seed, "validation")
    return held_out, test
