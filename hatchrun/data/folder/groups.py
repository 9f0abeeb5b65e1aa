"""Which patient, site or video each image belongs to. A group stays on one side of every split."""

import re
import statistics

from hatchrun.data.folder.layout import SPLIT_NAMES
from hatchrun.data.folder.listing import Listing
from hatchrun.data.images import scan
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate, counted

# A typical class needs two groups to train on, one to hold out and one to test on.
FEWEST_SUBFOLDERS = 4


def find_groups(listing: Listing, pattern: str | None) -> dict[str, str]:
    """The name of each grouped file's group, from `pattern`, the sheet or else the subfolders."""
    if pattern:
        groups, source = _by_pattern(listing, pattern), "task.group_pattern"
    elif listing.sheet_groups:
        groups, source = listing.sheet_groups, "the sheet"
    else:
        groups, source = _by_subfolder(listing), "the subfolders"
    files = [file for labelled in listing.files.values() for file, _ in labelled]
    names = [groups[file] for file in files if file in groups]
    if len(distinct := sorted(set(names))) == len(names):
        return {}
    listing.notes.add(
        f"Kept each group on one side of every split. From {source}, {counted(len(names))} "
        f"are in {counted(len(distinct), 'group')}",
        distinct,
    )
    return groups


def _by_pattern(listing: Listing, pattern: str) -> dict[str, str]:
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise HatchrunError(
            f"task.group_pattern={pattern} is not a regular expression: {error}."
        ) from error
    paths = {f: listing.notes.relative(f) for files in listing.files.values() for f, _ in files}
    matches = {file: regex.search(scan.normalise(path)) for file, path in paths.items()}
    if unmatched := [paths[file] for file, match in matches.items() if not match]:
        raise HatchrunError(
            f"task.group_pattern={pattern} is not found in {counted(len(unmatched), 'path')}: "
            f"{abbreviate(unmatched, 3)}. Correct it, or end it with |$ if those images are in "
            "no group."
        )
    names = {file: match[min(regex.groups, 1)] for file, match in matches.items() if match}
    return {file: name for file, name in names.items() if name}


def _by_subfolder(listing: Listing) -> dict[str, str]:
    """Take the first level of folders that divides a class as groups, if there are enough."""
    labels = {file: label for labelled in listing.files.values() for file, label in labelled}
    below = _subfolders(listing)
    for level in range(max(map(len, below.values()))):
        groups = {file: steps[level] for file, steps in below.items() if len(steps) > level}
        names: list[set[str]] = [set() for _ in listing.classes]
        for file, name in groups.items():
            names[labels[file]].add(name)
        if counts := [len(each) for each in names if len(each) > 1]:
            break
    else:  # no level divides a class, as with CLASS/images/
        return {}

    common = sorted(set.intersection(*names))
    if len(common) > 1 and not listing.sheet:
        raise HatchrunError(
            f"Each of {abbreviate(listing.classes, 3)} in {listing.folders['train']} has the "
            f"subfolders {abbreviate(common, 3)}, so it is not clear which are the classes. If "
            "the subfolders are, as in fold_0/CLASS/, move them to the top or give task.labels. "
            "If they are groups, such as patients, use task.group_pattern='([^/]+)/[^/]+$'. "
            "If they mean nothing, use task.group_pattern='(.*)'."
        )
    if statistics.median_high(counts) >= FEWEST_SUBFOLDERS:
        return groups
    listing.notes.add(
        "The subfolders are too few to be split as groups, so their images were mixed. If they are "
        "patients, sites or videos, the scores are too good for new ones",
        sorted(set.union(*names)),
    )
    return {}


def _subfolders(listing: Listing) -> dict[str, list[str]]:
    """The folders in each file's path that name neither its split nor its class."""
    below, in_class_folder = {}, 0
    for split, labelled in listing.files.items():
        above = 0 if listing.sheet else 1 if listing.folders[split] == listing.notes.root else 2
        for file, label in labelled:
            below[file] = scan.normalise(listing.notes.relative(file)).split("/")[above:-1]
            in_class_folder += listing.classes[label] in below[file]
    if not listing.sheet:
        return below
    # A sheet's images may lie in class folders too. A folder counts as one only if most images are
    # in a folder named after their class, since the folder 1/ could also be patient 1.
    classes = set(listing.classes if 2 * in_class_folder > len(below) else ())
    return {
        file: [step for step in steps if step not in classes and step.lower() not in SPLIT_NAMES]
        for file, steps in below.items()
    }
