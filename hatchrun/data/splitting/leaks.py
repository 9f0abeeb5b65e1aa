"""Keeping duplicates and groups from leaking between the training, held-out and test images."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from hatchrun.data.folder.notes import Notes
from hatchrun.data.images.cache import remembered
from hatchrun.data.images.pool import Pool
from hatchrun.data.splitting import duplicates
from hatchrun.utils.files import digest
from hatchrun.utils.text import counted

MOST_CONFLICTS = 0.25  # of the images; beyond it, small edits are what tells the classes apart


def separate(
    pools: dict[str, Pool], names: dict[str, str], notes: Notes, data_dir: Path, near: bool
) -> dict[str, Pool]:
    """Give each image its group, and leave out those that would leak. An emptied part is absent.

    `pools` holds all of each part, the earliest part first. `names` has the named groups by path.
    The results are in an order that depends on the images' contents alone.
    """
    sizes = [len(pool) for pool in pools.values()]
    part = np.repeat(np.arange(len(pools)), sizes)
    labels = np.concatenate([pool.labels for pool in pools.values()])
    paths = np.concatenate([np.asarray(pool.paths) for pool in pools.values()])
    prints = [pool.summaries["fingerprint"] for pool in pools.values()]
    hashes, exact = np.unique(np.concatenate([p["hash"] for p in prints]), return_inverse=True)
    clusters = exact
    if near:
        key = digest([duplicates.VERSION, hashes.tobytes().hex()])
        first = np.unique(exact, return_index=True)[1]
        found = remembered(
            data_dir, "duplicates", key, lambda: _search(np.concatenate(prints)[first])
        )
        clusters = np.array(found)[exact]

    conflict = _varies(clusters, labels)
    if conflict.mean() > MOST_CONFLICTS:
        conflict = _varies(exact, labels)
    if conflict.any():
        examples = _examples(clusters[conflict], paths[conflict])
        notes.add(
            f"{counted(conflict.sum())} have a duplicate in another class, so they are neither "
            "tested on nor held out",
            examples,
        )

    original = np.unique(clusters, return_index=True)[1][clusters]  # in the earliest part
    repeat = part > part[original]
    for index, name in enumerate(pools):
        rows = np.flatnonzero(repeat & (part == index))
        details = [f"same as {path}" for path in paths[original[rows]]]
        notes.leave_out(list(paths[rows]), f"in {name} but also in an earlier part", details)
    # A conflicting image can only be trained on, which would be a leak if its group is tested on.
    named = np.array([names.get(path, "") for path in paths])
    unusable = conflict & ~repeat & ((part > 0) | (named != ""))
    notes.leave_out(list(paths[unusable]), "with a duplicate in another class")
    kept = ~repeat & ~unusable

    copied = kept & (np.bincount(clusters, kept)[clusters] > 1)
    if examples := _examples(clusters[copied], paths[copied]):
        notes.add(
            f"Kept duplicates on one side of every split. {counted(copied.sum())} are copies or "
            f"near-copies of {counted(len(examples), 'picture')}",
            examples,
        )

    groups = _join(clusters, np.where(kept, named, ""))
    separated = {}
    for index, (name, pool) in enumerate(pools.items()):
        own = part == index
        pool = replace(pool, groups=groups[own], train_only=conflict[own])
        order = np.lexsort((groups[own], labels[own], exact[own]))
        if len(pool := pool.take(order[kept[own][order]])) or not index:
            separated[name] = pool
    return separated


def _search(fingerprints: np.ndarray) -> list[int]:
    return duplicates.cluster(fingerprints).tolist()


def _varies(clusters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether each image's cluster has more than one label."""
    first = np.unique(clusters, return_index=True)[1][clusters]
    return np.isin(clusters, clusters[labels != labels[first]])


def _examples(clusters: np.ndarray, paths: np.ndarray) -> list[str]:
    """The first and the last path of each cluster."""
    members: dict[int, list[str]] = {}
    for number, path in zip(clusters.tolist(), paths, strict=True):
        members.setdefault(number, []).append(path)
    return [f"{each[0]} = {each[-1]}" for each in members.values()]


def _join(clusters: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Merge the clusters that share a named group. The numbers follow contents, and not names."""
    if not (rows := np.flatnonzero(names != "")).size:
        return clusters
    _, first, group = np.unique(names[rows], return_index=True, return_inverse=True)
    merged = duplicates.connect(clusters.max() + 1, clusters[rows], clusters[rows[first[group]]])
    return merged[clusters]
