"""Running an ensemble with the cache of trunk outputs that its training uses."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from hatchrun.inference.predictor import Predictor
from hatchrun.kernels.side_by_side import FastMemberRunner
from hatchrun.tasks.trunk import cache
from hatchrun.tasks.trunk.activations import CachedTrunk, FillingTrunk

WORTH_CACHING = 1e8  # multiply-adds; a smaller model runs faster than its outputs can be read
# Tops with less than this fraction of the work mostly wait for their weights. So they get batches
# that are this many times as large as the trunk's.
LIGHT_TOP, LARGER_BATCH = 1 / 32, 4


class CachingRunner(FastMemberRunner):
    """Reads the outputs that the cache has, and adds the others for later commands and training."""

    def __init__(self, ensemble: Predictor, data_dir: Path | None) -> None:
        super().__init__(ensemble.batch_size, ensemble.largest)
        self.last_outputs: dict[nn.Module, Tensor] = {}  # of each trunk
        self._trunk_batch, self._caches = ensemble.batch_size, dict[nn.Module, FillingTrunk]()
        are_light = all(part.cut and part.cut.top_fraction < LIGHT_TOP for part in ensemble.parts)
        self.batch_size = self._trunk_batch * (LARGER_BATCH if are_light else 1)
        for part in ensemble.parts if data_dir else []:
            if part.cut and part.trunk and part.model_info.multiply_adds >= WORTH_CACHING:
                example = torch.zeros(1, *part.manifest.input_shape, device=ensemble.device)
                name = cache.trunk_digest(part.cut, part.members[0], example)
                folder = cache.outputs_folder(str(data_dir), name, torch.float32)
                output = torch.empty(part.cut.stubs[part.cut.name].shape[1:])
                trunk = CachedTrunk(partial(self._computed, part.trunk), output, [folder])
                self._caches[part.trunk] = FillingTrunk(trunk, cache.half_of_the_room(folder))

    def __exit__(self, *details: object) -> None:
        for each in self._caches.values():
            with suppress(OSError):  # the cache only saves time
                each.flush()
        super().__exit__(*details)

    def trunk(self, model: nn.Module, x: Tensor) -> Tensor:
        self.last_outputs[model] = self._caches.get(model, partial(self._computed, model))(x)
        return self.last_outputs[model]

    def _computed(self, model: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([*map(partial(super().trunk, model), x.split(self._trunk_batch))])
