"""The first step of splitting: which samples belong together, and which must be left out.

A cluster is a set of samples that are linked, directly or through others, by being copies of each
other, by being in one named group, or by being repeated shots of one object.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from hatchrun.data.splitting.duplicates import connect
from hatchrun.utils.errors import HatchrunError

# The splits that a user can give, from the earliest to the latest, and their numbers.
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
# If near-copies put more than this fraction of the pictures under two classes, then the edits are
# what tells the classes apart, and only exact copies count as conflicts.
MOST_CONFLICTS = 0.25


class EmptiedByGroups(HatchrunError):
    """The groups of a given split are all in earlier splits too, so none of it would be left."""


@dataclass(frozen=True)
class Separation:
    """Each array has a value for each sample."""

    copies: np.ndarray  # a number that is equal for a sample's exact copies and near-copies
    clusters: np.ndarray  # a number that is equal within a cluster
    conflicts: np.ndarray  # whether it has a copy under another class, so can only be trained on
    earlier: np.ndarray  # the index of an earlier split's sample in its cluster, or -1 if none is
    repeats: np.ndarray  # whether that earlier sample is a copy of it
    usable: np.ndarray  # False for a sample that is left out


def separate(
    given: np.ndarray,
    groups: np.ndarray,
    exact: np.ndarray,
    near: np.ndarray,
    picture_labels: np.ndarray | None = None,
) -> Separation:
    """Find the clusters, and leave out each sample whose cluster is also in an earlier split.

    Args:
        given: The split that the user gave each sample, in ascending order.
        groups: A number for each sample's named group, or -1 if it is in none.
        exact: A number from 0 up that is equal for exact copies. The clusters are numbered in the
            same order, so these numbers decide which clusters a seed draws.
        near: A number that is equal for near-copies, or -1 for a sample that has none.
        picture_labels: The classes, if the samples are pictures. One picture under two classes is
            a mistake in the labels, whereas equal rows of a table may well have different labels.
    """
    copies = join(exact, near)
    conflicts = np.zeros(len(given), bool)
    if picture_labels is not None:
        conflicts = _has_several_labels(copies, picture_labels)
        if conflicts.mean() > MOST_CONFLICTS:
            conflicts = _has_several_labels(exact, picture_labels)
    # A conflicting picture, such as a blank frame, must not join all the groups that it is in.
    clusters = join(copies, np.where(conflicts, -1, groups))

    first_copy, first_in_cluster = _first(copies), _first(clusters)
    repeats = given > given[first_copy]
    earlier = np.where(repeats, first_copy, first_in_cluster)
    earlier[given == given[earlier]] = -1
    # A conflicting picture can only be trained on, which would leak if its group were tested on.
    usable_alone = ~repeats & ~(conflicts & ((given > TRAIN) | (groups >= 0)))
    usable = usable_alone & (earlier < 0)
    if (emptied := np.setdiff1d(given[usable_alone], given[usable])).size:
        raise EmptiedByGroups(
            f"Every group of the {SPLITS[emptied[0]]} samples is also in an earlier split, so the "
            "scores would be too good. Put each group in one split, and give different groups "
            "different names."
        )
    return Separation(copies, clusters, conflicts, earlier, repeats, usable)


def with_links(found: Separation, given: np.ndarray, a: np.ndarray, b: np.ndarray) -> Separation:
    """Also join the clusters of the samples `a` to those of the samples `b`, pair by pair."""
    clusters = linked(found.clusters, a, b)
    first = _first(clusters)
    earlier = np.where((found.earlier < 0) & (given > given[first]), first, found.earlier)
    return replace(found, clusters=clusters, earlier=earlier, usable=found.usable & (earlier < 0))


def linked(ids: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Merge the ids of the samples `a` with those of the samples `b`, pair by pair."""
    return ids if (ids[a] == ids[b]).all() else connect(ids.max() + 1, ids[a], ids[b])[ids]


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """A number from 0 up for each key. Equal keys get equal numbers, and None gets -1."""
    numbers: dict[Hashable, int] = {None: -1}
    return np.fromiter((numbers.setdefault(key, len(numbers) - 1) for key in keys), np.int64)


def join(ids: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Merge the ids of the samples that have the same link. A link of -1 merges nothing.

    The new ids are in the order of the lowest id that each one replaces.
    """
    rows = np.flatnonzero(links >= 0)
    return linked(ids, rows, rows[_first(links[rows])])


def _first(ids: np.ndarray) -> np.ndarray:
    """For each sample, the index of the first sample with the same id."""
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return first[inverse]


def _has_several_labels(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.isin(ids, ids[labels != labels[_first(ids)]])
