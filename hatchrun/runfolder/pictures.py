"""The arrays behind a report's pictures: some of the images, and t-SNE maps."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hatchrun.runfolder.chunks import entropies, probabilities
from hatchrun.runfolder.result import Result

_UNCERTAIN_IMAGES = 12


def pictures_of(result: Result, record: dict[str, Any]) -> dict[str, Any]:
    """`record` holds the fields of the run's `FinishedRun`."""
    pictures = _embeddings(result)
    if result.test_images is not None and result.target.classifies:
        log_probs = result.test.pooled
        if result.own_images:  # a user is shown what `predict` gives
            log_probs = result.target.calibration.apply(log_probs)
        chosen = np.argsort(-entropies(log_probs), kind="stable")[:_UNCERTAIN_IMAGES]
        pictures |= {
            "images": _stack(result.test_images, chosen),
            "labels": result.labels[chosen],
            "probs": probabilities(log_probs[chosen]),
        }
    if result.test_images is not None and (mistakes := record["mistakes"]):
        pictures["mistakes"] = _stack(result.test_images, (row["index"] for row in mistakes))
    if result.suspect_images is not None and record["suspects"]:
        count = min(len(record["suspects"]), len(result.suspect_images))
        pictures["suspects"] = _stack(result.suspect_images, range(count))
    return pictures


def _stack(images: Any, indices: Iterable[int]) -> np.ndarray:
    return np.array([np.asarray(images[int(i)]) for i in indices])


def _embeddings(result: Result) -> dict[str, np.ndarray]:
    if not result.features or len(result.features[0]) < 2:
        return {}
    from sklearn.manifold import TSNE  # takes a second to import

    count = len(result.features[0])
    # The default init, PCA, fails on a layer that has fewer than two features that vary.
    tsne = TSNE(perplexity=min(30, (count - 1) / 3), init="random", random_state=0)
    maps = [tsne.fit_transform(member) for member in result.features]
    return {"tsne": np.stack(maps), "tsne_labels": result.labels[:count]}
