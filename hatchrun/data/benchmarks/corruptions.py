"""Nine of Hendrycks and Dietterich's (2019) corruptions, at CIFAR-10-C's strengths.

Each takes a float32 batch [N, H, W, C] on a scale of 0 to 1, a strength and a random stream.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image

from hatchrun.data.images.decode import to_pillow

VERSION = 1  # raise it when the same seed would give other pixels


def gaussian_noise(x: np.ndarray, sigma: float, rng: Generator) -> np.ndarray:
    return x + sigma * rng.standard_normal(x.shape, np.float32)


def shot_noise(x: np.ndarray, photons: float, rng: Generator) -> np.ndarray:
    return rng.poisson(x * photons) / photons


def impulse_noise(x: np.ndarray, fraction: float, rng: Generator) -> np.ndarray:
    chance = rng.random(x.shape, np.float32)
    return np.where(chance < fraction, chance < fraction / 2, x)


def speckle_noise(x: np.ndarray, sigma: float, rng: Generator) -> np.ndarray:
    return x + x * sigma * rng.standard_normal(x.shape, np.float32)


def gaussian_blur(x: np.ndarray, sigma: float, rng: Generator) -> np.ndarray:
    from scipy.ndimage import gaussian_filter  # slow to import, and most runs never get here

    return gaussian_filter(x, (0, sigma, sigma, 0), mode="nearest")


def contrast(x: np.ndarray, factor: float, rng: Generator) -> np.ndarray:
    mean = x.mean(axis=(1, 2), keepdims=True)
    return (x - mean) * factor + mean


def brightness(x: np.ndarray, added: float, rng: Generator) -> np.ndarray:
    """Add to the value in HSV, which is the largest channel.

    Hue and saturation are the channels' ratios to the value, and do not change.
    """
    value = x.max(axis=-1, keepdims=True)
    ratios = np.divide(x, value, out=np.ones_like(x), where=value > 0)
    return ratios * np.minimum(value + added, 1)


def pixelate(x: np.ndarray, scale: float, rng: Generator) -> np.ndarray:
    def down_and_up(size: int) -> np.ndarray:
        # Resizing is linear, so the resized identity matrix can resize a whole batch by a product.
        identity = Image.fromarray(np.eye(size, dtype=np.float32))
        small = identity.resize((max(int(size * scale), 1), size), Image.Resampling.BOX)
        return np.asarray(small.resize((size, size), Image.Resampling.BOX))

    rows, columns = down_and_up(x.shape[1]), down_and_up(x.shape[2])
    return np.einsum("nhwc,hi,wj->nijc", x, rows, columns, optimize=["einsum_path", (0, 1), (0, 1)])


def jpeg_compression(x: np.ndarray, quality: float, rng: Generator) -> np.ndarray:
    def round_trip(image: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        to_pillow(image).save(file, "JPEG", quality=int(quality))
        return np.asarray(Image.open(file)).reshape(image.shape)

    return np.stack([round_trip(image) for image in _to_bytes(x)]) / np.float32(255)


type Corruption = Callable[[np.ndarray, float, Generator], np.ndarray]

CORRUPTIONS: dict[str, tuple[Corruption, tuple[float, ...]]] = {
    "gaussian_noise": (gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.10)),
    "shot_noise": (shot_noise, (500, 250, 100, 75, 50)),
    "impulse_noise": (impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07)),
    "speckle_noise": (speckle_noise, (0.06, 0.10, 0.12, 0.16, 0.20)),
    "gaussian_blur": (gaussian_blur, (0.4, 0.6, 0.7, 0.8, 1)),
    "contrast": (contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "brightness": (brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "pixelate": (pixelate, (0.95, 0.9, 0.85, 0.75, 0.65)),
    "jpeg_compression": (jpeg_compression, (80, 65, 58, 50, 40)),
}


def corrupt(images: np.ndarray, corruption: str, severity: int, rng: Generator) -> np.ndarray:
    """A uint8 batch at a severity of 1 to 5."""
    function, strengths = CORRUPTIONS[corruption]
    return _to_bytes(function(images / np.float32(255), strengths[severity - 1], rng))


def _to_bytes(x: np.ndarray) -> np.ndarray:
    return (x.clip(0, 1) * 255).round().astype(np.uint8)
