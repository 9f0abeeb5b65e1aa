"""The global random generators, which hatchrun shares with the program that calls it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def restoring_random_state() -> Iterator[None]:
    """After the block, put back the generators of Python, NumPy and PyTorch on the CPU."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
