"""Running a backbone over a folder's pictures, once, to find each one's nearest neighbours."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch

from hatchrun.data.batches import ArraySource
from hatchrun.data.images.cache import CACHE_FOLDER
from hatchrun.data.images.pool import Pool
from hatchrun.data.images.scaling import Scaling
from hatchrun.data.splitting import shots
from hatchrun.data.splitting.shots import Backbone, Neighbours
from hatchrun.utils import checksummed
from hatchrun.utils.files import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShotSearch:
    # By the digest of a set of pictures. The runs of a command have this in common, and so split
    # alike whichever backbone they have, if any.
    known: dict[str, Neighbours]
    backbone: Callable[[], Backbone | None] = lambda: None  # called only if it is needed
    scaling: Scaling | None = None  # of the backbone's inputs

    def neighbours(
        self, name: str, pools: list[Pool], first: np.ndarray, data_dir: Path
    ) -> Neighbours | None:
        """Of the pictures `first`, which index the `pools` in turn. `name` is their digest."""
        if name not in self.known and self.scaling and (backbone := self.backbone()):
            pixels = np.concatenate([pool.hashes for pool in pools])[first].tobytes().hex()
            key = digest([shots.VERSION, backbone.digest, astuple(self.scaling), pixels])
            file = data_dir / CACHE_FOLDER / "neighbours" / f"{key}.safetensors"
            if (found := _read(file)) is None:
                log.info(f"Looking for repeated shots among {len(first):,} pictures.")
                sources = (ArraySource.of(pool.images(), self.scaling) for pool in pools)
                features = np.concatenate([*map(backbone.features, sources)])
                found = shots.nearest(features[first])
                with suppress(OSError):  # a read-only data_dir only costs time
                    tensors = {k: torch.from_numpy(x) for k, x in found._asdict().items()}
                    checksummed.write(file, tensors, {})
            self.known[name] = found
        return self.known.get(name)


def _read(file: Path) -> Neighbours | None:
    with suppress(OSError):
        if found := checksummed.read_or_discard(file):
            return Neighbours(**{key: x.numpy().copy() for key, x in found[0].items()})
    return None
