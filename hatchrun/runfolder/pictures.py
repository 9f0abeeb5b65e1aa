"""The arrays behind a report's pictures: the most uncertain test images, and t-SNE maps."""

import numpy as np

from hatchrun import metrics
from hatchrun.runfolder.result import Result

_UNCERTAIN_IMAGES = 12


def pictures_of(result: Result, probs: np.ndarray) -> dict[str, np.ndarray]:
    return _uncertain(result, probs) | _embeddings(result)


def _uncertain(result: Result, probs: np.ndarray) -> dict[str, np.ndarray]:
    if result.test_images is None:
        return {}
    chosen = np.argsort(-metrics.entropy(probs), kind="stable")[:_UNCERTAIN_IMAGES]
    return {
        "images": np.stack([np.asarray(result.test_images[int(i)]) for i in chosen]),
        "labels": result.labels[chosen],
        "probs": probs[chosen],
    }


def _embeddings(result: Result) -> dict[str, np.ndarray]:
    if not result.features or len(result.features[0]) < 2:
        return {}
    from sklearn.manifold import TSNE  # takes a second to import

    count = len(result.features[0])
    # PCA, the usual start, needs two features that vary; a narrow or dead layer lacks them.
    tsne = TSNE(perplexity=min(30, (count - 1) / 3), init="random", random_state=0)
    maps = [tsne.fit_transform(member) for member in result.features]
    return {"tsne": np.stack(maps), "tsne_labels": result.labels[:count]}
