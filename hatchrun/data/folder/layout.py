"""How a user's folder is laid out: which of its folders are splits, and which are classes."""

import re
from pathlib import Path

from hatchrun.data.images import scan
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def split_folders(path: Path) -> dict[str, Path]:
    """The folders of train, val and test. With only class folders, `path` itself is train.

    A folder named train is a class (of vehicles, say) if it lies beside other classes and has no
    class folders inside it.
    """
    folders = [folder for folder in scan.subfolders(path) if scan.has_images(folder)]
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    others = [folder.name for folder in folders if folder not in named]
    if not named or (others and all(len(scan.subfolders(folder)) < 2 for folder in named)):
        _refuse_other_splits(path, folders)
        return {"train": path}

    splits: dict[str, Path] = {}
    for folder in named:
        split = SPLIT_NAMES[folder.name.lower()]
        if splits.setdefault(split, folder) != folder:
            raise HatchrunError(
                f"{path} has both {splits[split].name}/ and {folder.name}/. Remove one."
            )
    if "train" not in splits:
        raise HatchrunError(
            f"task.path={path} has {named[0].name}/ but no images in train/. "
            "Put the training images' class folders in train/."
        )
    if others and len(splits) == 1:
        raise HatchrunError(
            f"{path} has {named[0].name}/ beside {abbreviate(others)}. If it holds the "
            f"classes, use task.path={named[0]}, or rename the others to val/ and test/. If it is "
            "a class, rename it or take its images out of their subfolders."
        )
    return {x: _unwrapped(splits[x]) for x in ("train", "val", "test") if x in splits}


def _unwrapped(split: Path) -> Path:
    """The folder with a split's classes. Unpacking train.zip often gives train/train/CLASS/."""
    inner = split / split.name
    if not inner.is_dir() or not scan.subfolders(inner):
        return split
    return inner if all(Path(file).is_relative_to(inner) for file in scan.walk(split)) else split


def _refuse_other_splits(path: Path, classes: list[Path]) -> None:
    """Refuse splits under unusual names or inside each class: they would be mistaken for data."""
    remedy = "Arrange them as train/CLASS/, val/CLASS/ and test/CLASS/."
    if splits := _named_like_splits([folder for folder in classes if scan.subfolders(folder)]):
        raise HatchrunError(f"In {path}, {splits} look like splits and not classes. {remedy}")
    inner = [_named_like_splits(scan.subfolders(folder)) for folder in classes]
    if inner and all(inner):
        raise HatchrunError(f"Each class in {path} is split into {inner[0]}. {remedy}")


def _named_like_splits(folders: list[Path]) -> str:
    """Names such as `training_set and seg_test`, if there is a training split and another."""
    word = rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?:set|data|images)?(?![a-z])"
    found = {SPLIT_NAMES[m[1]]: f.name for f in folders if (m := re.search(word, f.name.lower()))}
    return " and ".join(found.values()) if "train" in found and len(found) > 1 else ""
