"""Which level of subfolders names groups, as the patients do in CLASS/subtype/patient/."""

import re

import numpy as np

from hatchrun.data.folder.evidence import FEWEST_GROUPS, MANY_GROUPS, Evidence, sizes_of
from hatchrun.data.folder.group_columns import Names, as_numbers
from hatchrun.data.folder.layout import SPLIT_NAMES
from hatchrun.data.folder.listing import Listing
from hatchrun.data.folder.sheet.headers import suggests
from hatchrun.data.images import scan
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate


def by_subfolder(listing: Listing, evidence: Evidence) -> tuple[Names, list[str]]:
    """Each image's group, and the names of the subfolders if they are too few to be groups."""
    levels = [names for names in _levels(listing) if not _are_kinds(listing, names)]
    # A level such as CLASS/images/ divides no class.
    counted = [(names, evidence.per_class(as_numbers(names))) for names in levels]
    dividing = [names for names, count in counted if count > 1]
    if dividing and not listing.sheet:
        _refuse_shared_subfolders(listing, dividing[0], evidence.labels)
    enough = [names for names, count in counted if count >= FEWEST_GROUPS]
    if not enough:
        if dividing and not listing.sheet and "val" not in listing.files:
            _refuse_few_groups(listing, dividing[0], evidence)
        return [""] * len(evidence.labels), sorted(set(dividing[0]) - {""}) if dividing else []
    chosen = enough[0]
    if listing.values and not enough[1:] and _are_few_words(chosen):
        raise HatchrunError(
            f"The subfolders of {listing.notes.root}, such as {max(chosen)}/, could be kinds of "
            "image or groups. If they are kinds, add task.group_pattern='(.*)'. If they are "
            "patients or sites, which must stay on one side of the split, add "
            "task.group_pattern='(.*)/'."
        )
    for inner in enough[1:]:
        chosen = _choose(listing, chosen, inner, evidence)
    return chosen, []


def by_recorded_subfolder(listing: Listing, recorded: Names) -> Names:
    """Each image's subfolder, at the outermost level that an earlier run's groups kept together.

    That puts a new image into the group of the older ones beside it.
    """
    for names in _levels(listing):
        pairs = {pair for pair in zip(names, recorded, strict=True) if all(pair)}
        if FEWEST_GROUPS <= len(pairs) == len({name for name, _ in pairs}):
            return names
    return [""] * len(recorded)


def _levels(listing: Listing) -> list[Names]:
    """Each image's subfolder at each depth."""
    below = _subfolders(listing)
    depths = range(max(map(len, below)))
    return [[steps[depth] if len(steps) > depth else "" for steps in below] for depth in depths]


def _are_kinds(listing: Listing, names: Names) -> bool:
    """Whether a sheet's images are sorted by some other label than the one that is learnt."""
    if not ((sheet := listing.contents) and _are_few_words(names)):
        return False
    splits = [split for split, files in listing.files.items() for _ in files]
    distinct = set(names) - {""}
    in_each = [{x for x, at in zip(names, splits, strict=True) if at == k} for k in listing.files]
    if in_each[1:] and all(2 * len(each & distinct) > len(distinct) for each in in_each):
        return True  # the user's own splits do not keep them apart
    columns = (set(sheet.table.columns[header]) for header in sheet.spare_columns)
    labels = [set(listing.names), *columns] if listing.values else []
    return any(2 * len(distinct & each) > len(distinct) for each in labels)


def _are_few_words(names: Names) -> bool:
    return len(set(names)) < MANY_GROUPS and not (_are_numbered(names) or _are_patients(names))


def _choose(listing: Listing, outer: Names, inner: Names, evidence: Evidence) -> Names:
    """Of two levels, the groups. The outer one may be subtypes, or the inner one visits."""
    outer_ids, inner_ids = as_numbers(outer), as_numbers(inner)
    paths = [f"{a}/{b}" if b else a for a, b in zip(outer, inner, strict=True)]
    sizes, folders = sizes_of(inner_ids), len(set(paths))
    if sizes.sum() < len(inner) / 2 or folders > 0.9 * len(inner):
        is_crossed = len(sizes) > 2 * len(set(outer)) and sizes.max() > 1 and all(inner)
        return inner if is_crossed and _are_patients(inner) else outer
    if evidence.per_class(outer_ids) >= MANY_GROUPS or _are_patients(outer):
        return outer
    if _are_patients(inner):
        return inner
    if len(sizes) < 2 * len(set(outer)):  # the same few names in each folder, as with 40X and 100X
        return outer
    if folders >= 2 * len(sizes):  # each name is in several outer folders, so those would divide it
        return inner
    # The inner level has the many small groups. Taking it leaks only if the outer one names
    # individuals too, which numbers in its names or a likeness between its folders would suggest.
    if not _are_numbered(outer) and not evidence.look_alike(outer_ids, inner_ids):
        return inner
    row = next(row for row, name in enumerate(inner) if name)
    steps = scan.normalise(listing.notes.relative(listing.paths[row])).split("/")
    first = steps.index(outer[row])
    patterns = [
        f"task.group_pattern='^(?:[^/]+/){{{depth}}}([^/]+)/|$'"
        for depth in (first, steps.index(inner[row], first + 1))
    ]
    raise HatchrunError(
        f"Two levels of subfolders in {listing.notes.root} could be the groups. If those such as "
        f"{outer[row]}/ are patients, sites or videos, use {patterns[0]}. If they are kinds of a "
        f"class and those such as {inner[row]}/ are the groups, use {patterns[1]}."
    )


def _are_numbered(names: Names) -> bool:
    distinct = set(names) - {""}
    return 2 * sum(bool(re.search(r"\d", name)) for name in distinct) > len(distinct)


def _are_patients(names: Names) -> bool:
    """Whether the names say that they are groups, as patient_7 and p07 do."""
    stems = {re.split(r"\d", name)[0].strip("_- ").lower() for name in set(names) if name}
    # A patient may have several videos or lesions, so those words settle nothing.
    stems = {stem for stem in stems if not stem.startswith(("video", "lesion", "group"))} or {""}
    return all(stem == "p" or suggests(stem, "group") for stem in stems)


def _refuse_few_groups(listing: Listing, names: Names, evidence: Evidence) -> None:
    """Mixing the images of a few patients or videos would flatter the scores."""
    if _are_patients(names) or (_are_numbered(names) and evidence.look_alike(as_numbers(names))):
        raise HatchrunError(
            f"The subfolders in {listing.folders['train']} seem to be patients, sites "
            f"or videos, but a class needs {FEWEST_GROUPS} of those to be split. Add more, or sort "
            "them into train/, val/ and test/ yourself. If they mean nothing, use "
            "task.group_pattern='(.*)'."
        )


def _refuse_shared_subfolders(listing: Listing, names: Names, labels: np.ndarray) -> None:
    in_class: list[set[str]] = [set() for _ in listing.classes]
    for name, label in zip(names, labels.tolist(), strict=True):
        in_class[label].add(name)
    if len(common := sorted(set.intersection(*in_class) - {""})) > 1:
        raise HatchrunError(
            f"Each of {abbreviate(listing.classes, 3)} in {listing.folders['train']} has the "
            f"subfolders {abbreviate(common, 3)}, so it is not clear which are the classes. If "
            "the subfolders are, as in fold_0/CLASS/, move them to the top or give task.labels. "
            "If they are groups, such as patients, use task.group_pattern='([^/]+)/[^/]+$'. "
            "If they mean nothing, use task.group_pattern='(.*)'."
        )


def _subfolders(listing: Listing) -> list[list[str]]:
    """The folders in each file's path that name neither its split nor its class."""
    below, in_class_folder = [], 0
    for split, labelled in listing.files.items():
        depth = len(listing.folders[split].relative_to(listing.notes.root).parts)
        above = 0 if listing.sheet else depth + 1
        for file, label in labelled:
            below.append(scan.normalise(listing.notes.relative(file)).split("/")[above:-1])
            in_class_folder += listing.classes[label] in below[-1]
    if not listing.sheet:
        return below
    # A sheet's images may lie in class folders too. A folder counts as one only if most images are
    # in a folder named after their class, since the folder 1/ could also be patient 1.
    classes = set(listing.classes if 2 * in_class_folder > len(below) else ())
    return [
        [step for step in steps if step not in classes and step.lower() not in SPLIT_NAMES]
        for steps in below
    ]
