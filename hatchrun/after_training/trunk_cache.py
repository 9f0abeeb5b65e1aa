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


class CachingRunner(FastMemberRunner):
    """Reads the outputs that the cache has, and adds the others for later commands and training."""

    def __init__(self, ensemble: Predictor, data_dir: Path | None) -> None:
        super().__init__(ensemble.batch_size, ensemble.largest)
        self.last_outputs: dict[nn.Module, Tensor] = {}  # of each trunk
        self._caches: dict[nn.Module, FillingTrunk] = {}
        for part in ensemble.parts if data_dir else []:
            if part.cut and part.trunk and part.model_info.multiply_adds >= WORTH_CACHING:
                example = torch.zeros(1, *part.manifest.input_shape, device=ensemble.device)
                name = cache.trunk_digest(part.cut, part.members[0], example)
                folder = cache.outputs_folder(str(data_dir), name, torch.float32)
                run = partial(FastMemberRunner.trunk, self, part.trunk)
                with torch.no_grad():
                    output = part.trunk(example)[0].cpu().contiguous()
                room = cache.half_of_the_room(folder)
                self._caches[part.trunk] = FillingTrunk(CachedTrunk(run, output, [folder]), room)

    def __exit__(self, *details: object) -> None:
        for each in self._caches.values():
            with suppress(OSError):  # the cache only saves time
                each.flush()
        super().__exit__(*details)

    def trunk(self, model: nn.Module, x: Tensor) -> Tensor:
        self.last_outputs[model] = self._caches.get(model, partial(super().trunk, model))(x)
        return self.last_outputs[model]
