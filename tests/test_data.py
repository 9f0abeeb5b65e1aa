"""The built-in sets, against scikit-learn's and torchvision's readers."""

import subprocess
import sys

import numpy as np

from hatchrun.data import load_dataset


def test_digits_are_scikit_learns(tmp_path):
    from sklearn.datasets import load_digits

    reference = load_digits()
    splits = load_dataset("digits", tmp_path, 0, None, 0)
    for part in splits.train, splits.test:
        assert np.abs(part[:][..., 0] - reference.images[part.rows] * 255 / 16).max() <= 0.5
        assert (part.labels == reference.target[part.rows]).all()
    assert np.abs(np.bincount(splits.test.labels) - np.bincount(reference.target) / 5).max() < 1
    assert not list(tmp_path.iterdir())


def test_loading_imports_nothing_slow():
    script = """
import pathlib, sys
from hatchrun.data import load_dataset
load_dataset("digits", pathlib.Path(), None, None, 0)
print(*{"torch", "torchvision", "sklearn", "scipy", "hydra"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == []
