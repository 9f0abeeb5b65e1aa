"""Finding the segmentation masks that many sets keep beside their images.

A mask is a picture of a few flat areas that has the name and the shape of a detailed one. Masks
share a word in their paths, such as mask, gt or only png, which decides what files are opened.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hatchrun.data.folder.notes import Notes
from hatchrun.data.images.decode import opened

MOST_WORDS = 30  # how many of the commonest words are tried
FEWEST_MASKS = 3
SAMPLE = 24  # if this many files with a word are all masks, the rest are not opened
FLAT_TONES = 16  # a picture with no more tones than this is flat
SIDE = 128  # pictures are judged at about this size


class Entry(NamedTuple):
    file: str
    label: str
    folder: str
    name: tuple[str, ...]  # the words and numbers of the file's name, without its extension
    words: frozenset[str]  # of its whole path


def find_masks(by_class: dict[str, list[str]], notes: Notes) -> dict[str, str]:
    """Each mask among the files, with the image that it belongs to."""
    with_word: dict[str, list[Entry]] = defaultdict(list)
    with_key: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for label, files in by_class.items():
        for file in files:
            path = notes.relative(file).lower()
            folder, _, last = path.rpartition("/")
            name = _tokens(last.rpartition(".")[0] or last)
            entry = Entry(file, label, folder, name, frozenset(re.findall(r"[^\W\d_]+", path)))
            for word in entry.words:
                with_word[word].append(entry)
            for key in {name, _numbers(name)} - {()}:
                with_key[key].append(entry)
                with_key["/", label, *key].append(entry)

    total = sum(map(len, by_class.values()))
    words = [word for word, each in with_word.items() if FEWEST_MASKS <= len(each) < total]
    detail = cache(_detail)

    def is_mask(pair: tuple[Entry, Entry]) -> bool:
        mask, image = (detail(entry.file) for entry in pair)
        if mask is None or image is None:
            return False
        return mask[0] < min(0.1, image[0] / 4) and image[0] > 0.05 and _same_shape(mask, image)

    masks: dict[str, str] = {}
    for word in sorted(words, key=lambda word: (-len(with_word[word]), word))[:MOST_WORDS]:
        pairs = list(_pairs(word, [x for x in with_word[word] if x.file not in masks], with_key))
        sample = pairs[:: len(pairs) // SAMPLE + 1]
        if len(pairs) < FEWEST_MASKS or not any(map(is_mask, sample[:: len(sample) // 3])):
            continue
        if 2 * sum(map(is_mask, sample)) > len(sample):
            found = pairs if all(map(is_mask, sample)) else filter(is_mask, pairs)
            masks |= {mask.file: image.file for mask, image in found}
    return dict(sorted(masks.items()))


def _pairs(
    word: str, entries: list[Entry], with_key: dict[tuple[str, ...], list[Entry]]
) -> Iterator[tuple[Entry, Entry]]:
    """Each entry that has a namesake without the word, with that namesake."""

    @cache
    def others(key: tuple[str, ...]) -> dict[str, Entry]:
        """One from each folder."""
        return {x.folder: x for x in with_key.get(key, []) if word not in x.words}

    elsewhere = []
    for entry in entries:
        before = entry.name[: entry.name.index(word)] if word in entry.name else entry.name
        keys = tuple(x for x in entry.name if x != word), before, _numbers(entry.name)
        if found := next(filter(None, (others(("/", entry.label, *key)) for key in keys)), None):
            # Folders may reuse names, so prefer the namesake in the same folder.
            yield entry, found.get(entry.folder) or next(iter(found.values()))
        elif len(found := others(keys[0])) == 1:
            elsewhere += [(entry, image) for image in found.values()]
    # A folder of masks beside the class folders has namesakes in several classes. A class of
    # drawings that is numbered like another class does not.
    if len({image.label for _, image in elsewhere}) > 1:
        yield from elsewhere


def _tokens(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|\d+", text))


def _numbers(name: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(str.isdigit, name))


def _same_shape(a: tuple[float, float], b: tuple[float, float]) -> bool:
    return abs(a[1] / b[1] - 1) < 0.02


def _detail(file: str) -> tuple[float, float] | None:
    """The fraction of a picture that is neither darkest nor lightest, and its proportions."""
    try:
        with opened(Path(file)) as image:
            shape = image.width / image.height
            size = min(image.width, SIDE), min(image.height, SIDE)
            grey = np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("F"))
    except Exception:  # loading the folder reports any file that cannot be read
        return None
    if len(np.unique(grey)) <= FLAT_TONES:
        return 0, shape
    # The margins allow for the ripples that JPEG leaves around an edge.
    low, high = grey.min(), grey.max()
    margin = (high - low) / 8
    return float(((grey > low + margin) & (grey < high - margin)).mean()), shape
