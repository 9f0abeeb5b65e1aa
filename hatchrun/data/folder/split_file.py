"""`split.csv`: the record of a run's split, which repeats that split when it is given as labels."""

from collections.abc import Sequence

import numpy as np

from hatchrun.data.folder.listing import Listing
from hatchrun.data.splitting.division import Division
from hatchrun.data.splitting.keys import Keys, lowest
from hatchrun.utils.files import escape_formula

# A cluster's number is the top of a key. That leaves 11 digits, which a spreadsheet does not round.
DROPPED_BITS = 28


def cluster_numbers(keys: Keys, clusters: np.ndarray, division: Division) -> np.ndarray:
    """A number for each sample's cluster, from the hash of one of its pictures that are in use.

    So a cluster usually keeps its number as the set grows, and `recorded_groups` can tell these
    numbers from a user's own.
    """
    used, numbers = np.concatenate(division), np.zeros(len(clusters), np.int64)
    numbers[used] = lowest(keys.contents[used], clusters[used]) >> DROPPED_BITS
    return numbers


def split_rows(
    paths: np.ndarray, labels: Sequence[str], numbers: np.ndarray, division: Division
) -> list[tuple[str, str, int, str]]:
    """The file, label, group and split of each image that is in use."""
    names = "train", "val", "val", "test"
    # A path such as -1/a.png starts with ./ so that no spreadsheet takes it for a formula.
    files = [path if escape_formula(path) == path else f"./{path}" for path in paths]
    return sorted(
        (files[row], labels[row], int(numbers[row]), name)
        for name, rows in zip(names, division, strict=True)
        for row in rows
    )


def recorded_groups(listing: Listing, hashes: np.ndarray) -> dict[str, str]:
    """Each file's group, if the sheet is the record of a split of these very pictures.

    It may have been renamed, sorted or relabelled since, and may have lost some rows. Rows that
    were added without a group are not in the result.
    """
    groups = listing.sheet_groups
    if "test" not in listing.files or not groups:
        return {}
    contents = Keys.of(hashes, ()).contents
    numbers = {groups[file] for file in listing.paths if file in groups}
    known = numbers.intersection(map(str, (contents >> DROPPED_BITS).tolist()))
    return groups if 2 * len(known) > len(numbers) else {}
