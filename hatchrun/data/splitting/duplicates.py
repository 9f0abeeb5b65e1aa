"""Finding duplicate images: exact copies, and re-saved, resized, flipped or brightened ones.

Images are compared by the low frequencies of a grey thumbnail, in all eight orientations. No fixed
threshold suits both photos and look-alikes such as digits. So two images are duplicates when they
are much closer to each other than to their other nearest neighbours.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash
from PIL import Image

from hatchrun.utils.bars import Bar

VERSION = 1  # raise it when the same fingerprints would give other clusters
SIDE = 32  # the width and height of a thumbnail
FINGERPRINT = np.dtype([("hash", "S16"), ("side", "<i4"), ("thumbnail", "u1", (SIDE, SIDE))])
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SEARCH_FREQUENCIES = 9  # how many DCT frequencies the search uses along each axis
NEIGHBOURS = 32  # how many nearest images the search finds for each image
CANDIDATES = 4  # how many of those neighbours are always compared closely
# Duplicates are closer than this fraction of the distance to a typical neighbour. It depends on
# the shorter side in pixels, because JPEG and resizing disturb a small image more.
TOLERANCE = {8: 0.21, 28: 0.17, 64: 0.16, 128: 0.13}
# A typical neighbour counts as at least this fraction of the distance to a random image.
FAR_FRACTION = 0.33
TONE_KNOTS = np.array([0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9], np.float32) * 255
_DCT = np.cos(np.pi / SIDE * np.outer(range(SIDE), np.arange(SIDE) + 0.5)).astype(np.float32)
_DCT[0] /= 2**0.5


def find_duplicates(images: Iterable[np.ndarray]) -> np.ndarray:
    """A number for each image, which is equal for duplicates.

    Each image is [H, W] or [H, W, C], of any size, number type and scale. The numbers do not
    depend on the images' order.
    """
    return cluster(np.fromiter(map(fingerprint, images), FINGERPRINT))


def fingerprint(pixels: np.ndarray) -> tuple[bytes, int, np.ndarray]:
    """One record of `FINGERPRINT`, for an image [H, W] or [H, W, C] at its original size."""
    pixels = np.ascontiguousarray(np.atleast_3d(pixels))
    content = xxhash.xxh3_128(pixels.data, seed=pixels.shape[0]).digest()
    grey = pixels @ LUMA if pixels.shape[2] == 3 else pixels.mean(axis=2)
    image = Image.fromarray(grey.astype(np.float32, copy=False))
    small = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=8))
    low, high = small.min(), small.max()
    flat = not high - low > 1e-5 * abs(high)  # rounding errors must not be stretched into a pattern
    thumbnail = np.zeros_like(small) if flat else (small - low) / (high - low) * 255
    return content, min(image.size), thumbnail.round().astype(np.uint8)


def cluster(fingerprints: np.ndarray) -> np.ndarray:
    """A number for each fingerprint, which is equal for duplicates."""
    _, first, inverse = np.unique(fingerprints["hash"], return_index=True, return_inverse=True)
    count = len(first)
    if count < 2:
        return inverse
    thumbnails, sides = fingerprints["thumbnail"][first], fingerprints["side"][first]
    spectra = np.concatenate([spectra_of(thumbnails[rows]) for rows in _batches(count)])
    spectra = _unit(spectra.reshape(count, -1)).reshape(spectra.shape)

    neighbours = _neighbours(spectra)
    distances, orientations = _distances(spectra, neighbours)
    # A handful of images says nothing about what is typical. Unrelated photos are about 1 apart.
    rank = min(NEIGHBOURS // 2, max(count // 8, 4))
    local = np.sort(np.pad(distances, [(0, 0), (0, rank)], constant_values=1))[:, rank]
    # An image with dozens of copies has no other neighbours, so random images give a second scale.
    others = np.random.default_rng(0).integers(count, size=neighbours.shape)
    wide = np.maximum(local, np.median(_distances(spectra, others)[0], axis=1) * FAR_FRACTION)

    a = np.repeat(np.arange(count), distances.shape[1])
    ranks = distances.argsort().argsort().ravel()
    b, distance, orientation = neighbours.ravel(), distances.ravel(), orientations.ravel()
    # Brightening can move a copy far away, so the nearest few are always compared closely.
    plausible = distance < np.where(ranks < CANDIDATES, 1, 0.1) * wide[a]
    a, b, orientation = a[plausible], b[plausible], orientation[plausible]
    side = np.minimum(sides[a], sides[b])
    residual = _residuals(thumbnails, a, b, orientation, side)
    scaled = residual / np.interp(side, list(TOLERANCE), list(TOLERANCE.values()))

    linked = scaled < np.minimum(wide[a], wide[b])
    clusters = connect(count, a[linked], b[linked])
    # A tenth of the set is too many to be copies of one image. They are look-alikes, such as one
    # product under a fixed camera, and only the local scale applies to them.
    crowded = np.bincount(clusters)[clusters[a]] > max(count / 10, NEIGHBOURS / 2)
    linked &= ~crowded | (scaled < np.minimum(local[a], local[b]))
    return connect(count, a[linked], b[linked])[inverse]


def connect(count: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The connected component of each of `count` nodes, given edges from `a` to `b`."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and built-in sets never need it

    edges = coo_array((np.ones(len(a), bool), (a, b)), shape=(count, count))
    return csgraph.connected_components(edges, directed=False)[1].astype(np.int64)


def _batches(count: int, size: int = 256) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)


def spectra_of(thumbnails: np.ndarray, count: int = SEARCH_FREQUENCIES) -> np.ndarray:
    """The lowest DCT coefficients [..., count, count], weighted so that shading does not dominate.

    The mean gets a weight of 0. A flip only changes signs, and a quarter turn also transposes.
    """
    frequency = np.hypot(*np.indices((count, count), np.float32))
    weights = np.where(frequency < count, frequency**0.75, 0)
    return _DCT[:count] @ thumbnails.astype(np.float32, copy=False) @ _DCT[:count].T * weights


def _neighbours(spectra: np.ndarray) -> np.ndarray:
    """Each image's nearest others, approximately, by features that no orientation changes."""
    count, size = len(spectra), np.abs(spectra)
    upper = np.triu(size.any(axis=0) | size.any(axis=0).T)
    features = _unit(np.hstack([(size + size.mT)[:, upper], np.abs(size - size.mT)[:, upper]]))
    # Sorting all the similarities would be slow. Take the best buckets, then the best of each.
    depth = -(-count // 1024)
    buckets = -(-count // depth)
    wanted = min(NEIGHBOURS, count - 1)
    similarities = np.full((128, depth * buckets), -1, np.float32)
    found = []
    batches = list(_batches(count, len(similarities)))
    for rows in Bar(batches, "Finding duplicates", delay=1):
        batch = np.arange(len(features[rows]))
        np.matmul(features[rows], features.T, out=similarities[: len(batch), :count])
        similarities[batch, batch + rows.start] = -1
        table = similarities[: len(batch)].reshape(-1, depth, buckets)
        best = table.max(axis=1).argpartition(-wanted)[:, -wanted:]
        found.append(table[batch[:, None], :, best].argmax(axis=2) * buckets + best)
    return np.concatenate(found)


def _distances(spectra: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least distance from each image to its `others`, and the orientation that gives it."""
    distances, orientations = np.empty(others.shape), np.empty(others.shape, np.int8)
    for rows in _batches(len(spectra)):
        views = in_all_orientations(spectra[rows])
        turned = np.stack(views, axis=-1).reshape(len(views[0]), -1, 8)
        similarity = spectra[others[rows]].reshape(*others[rows].shape, -1) @ turned
        distances[rows] = np.sqrt(np.maximum(2 - 2 * similarity.max(axis=2), 0))
        orientations[rows] = similarity.argmax(axis=2)
    return distances, orientations


def in_all_orientations(spectra: np.ndarray) -> list[np.ndarray]:
    """The spectra that the images would have in each of the eight orientations of `_orient`."""
    sign = np.resize(np.array([1, -1], np.float32), spectra.shape[-1])
    views = [spectra, spectra.mT]
    views += [view * sign for view in views]
    return views + [view * sign[:, None] for view in views]


def _orient(images: np.ndarray, orientation: int) -> np.ndarray:
    """The three bits of `orientation` say whether to transpose, to mirror and to flip."""
    images = images.mT if orientation & 1 else images
    return images[:, :: -1 if orientation & 4 else 1, :: -1 if orientation & 2 else 1]


def _residuals(
    thumbnails: np.ndarray, a: np.ndarray, b: np.ndarray, orientation: np.ndarray, side: np.ndarray
) -> np.ndarray:
    """How far apart each pair is in the detail that both have, after matching their tones."""
    residuals = np.empty(len(a))
    detail = np.clip(side // 5 * 2, 6, 16)
    for turn, count in set(zip(orientation.tolist(), detail.tolist(), strict=True)):
        pairs = np.flatnonzero((orientation == turn) & (detail == count))
        for rows in (pairs[batch] for batch in _batches(len(pairs))):
            x, y = _orient(thumbnails[a[rows]], turn), thumbnails[b[rows]]
            residuals[rows] = np.minimum(_tone_error(x, y, count), _tone_error(y, x, count))
    return residuals


def _tone_error(source: np.ndarray, target: np.ndarray, count: int) -> np.ndarray:
    """The difference that remains after the best piecewise linear change to `source`'s tones.

    Such a change can also clip the highlights, as brightening does.
    """
    ramps = np.maximum(source[:, None] - TONE_KNOTS[:, None, None], 0)
    x = _unit(spectra_of(ramps, count).reshape(len(source), len(TONE_KNOTS), -1).astype(np.float64))
    y = _unit(spectra_of(target, count).reshape(len(target), 1, -1))
    weights = np.linalg.solve(x @ x.mT + 1e-6 * np.eye(len(TONE_KNOTS)), x @ y.mT)
    return np.linalg.norm(weights.mT @ x - y, axis=(1, 2))
