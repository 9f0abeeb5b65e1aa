"""Recognising a re-saved, resized or flipped copy of an image that is no longer at hand.

A sketch holds only the signs of a thumbnail's frequencies: 27 bytes, and none of its pixels.
"""

import numpy as np

from hatchrun.data.splitting.duplicates import in_all_orientations, spectra_of

_FREQUENCIES = 16  # along each axis
_RADII = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES)))
_USED = (_RADII > 0) & (_RADII < _FREQUENCIES)
LOOSEST = 0.015  # the largest mismatch of a copy. Unrelated images have about 0.5.
# Where different images are that alike, as under a fixed camera, the limit is this fraction of the
# mismatch between the closest of them.
_MARGIN, _CLOSEST = 0.5, 0.02
_SAMPLE = 500


def sketches(thumbnails: np.ndarray) -> np.ndarray:
    """uint8 [N, 27]."""
    return np.packbits(spectra_of(thumbnails, _FREQUENCIES)[:, _USED] > 0, axis=1)


def limit_for(thumbnails: np.ndarray) -> float:
    """The mismatch below which an image is a copy of one of these, which are all different."""
    rows = np.unique(np.linspace(0, len(thumbnails) - 1, _SAMPLE).astype(int))
    _, mismatches = nearest(thumbnails[rows], sketches(thumbnails), left_out=rows)
    return min(LOOSEST, _MARGIN * float(np.quantile(mismatches, _CLOSEST)))


def nearest(
    thumbnails: np.ndarray, known: np.ndarray, left_out: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each thumbnail: the index of the likeliest of the `known` sketches, and their mismatch.

    That is the fraction of the thumbnail's spectrum which has other signs, so that noise in weak
    frequencies counts for little. `left_out` has one sketch for each thumbnail to ignore.
    """
    signs = np.unpackbits(known, axis=1, count=_USED.sum()) * np.float32(2) - 1
    indices, mismatches = np.zeros(len(thumbnails), int), np.zeros(len(thumbnails))
    step = max(1, 2**20 // len(known))
    for rows in (slice(start, start + step) for start in range(0, len(thumbnails), step)):
        views = np.stack(in_all_orientations(spectra_of(thumbnails[rows], _FREQUENCIES)))[
            ..., _USED
        ]
        views /= np.abs(views).sum(2, keepdims=True) + 1e-9
        agreement = (views.reshape(-1, signs.shape[1]) @ signs.T).reshape(8, -1, len(known)).max(0)
        if left_out is not None:
            agreement[np.arange(len(agreement)), left_out[rows]] = -1
        indices[rows], mismatches[rows] = agreement.argmax(1), (1 - agreement.max(1)) / 2
    return indices, mismatches
