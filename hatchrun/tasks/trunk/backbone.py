"""A pretrained model's features, by which repeated shots are found before the images are split.

They are pooled from the outputs of the trunk that the members will share. Those go into the
trunk's cache, where training and scoring find them, so no image runs through the trunk twice.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.data.batches import BatchSource, in_order, is_augmented
from hatchrun.models.cut import Cut, find_cuts
from hatchrun.models.forward import prediction_batch_size
from hatchrun.models.inspection import ModelInfo, inspect_model
from hatchrun.settings import Settings
from hatchrun.tasks.trunk import cache
from hatchrun.tasks.trunk.activations import CachedTrunk, CachingSource, TrunkSource
from hatchrun.tasks.trunk.choice import automatic_cuts
from hatchrun.tasks.trunk.runner import TrunkRunner
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError


@dataclass(frozen=True, eq=False)
class TrunkBackbone:
    """It computes in float32 on every machine, so that they all find the same shots."""

    model: nn.Module
    example: Tensor  # one input
    settings: Settings
    info: ModelInfo
    cut: Cut

    @classmethod
    def of(cls, model: nn.Module, example: Tensor, settings: Settings) -> TrunkBackbone | None:
        """None if the model cannot be cut."""
        try:
            info = inspect_model(model, example)
        except HatchrunError:  # the task will explain why the model does not suit this size
            return None
        cut = next(automatic_cuts(find_cuts(model, example), model, example, info), None)
        return cls(model, example, settings, info, cut) if cut else None

    @cached_property
    def digest(self) -> str:
        return cache.trunk_digest(self.cut, self.model, self.example)

    def features(self, source: BatchSource) -> np.ndarray:
        try:
            device = machine.devices(self.settings.device)[0]
        except HatchrunError:  # a cluster's login node lacks the GPUs that its jobs will have
            device = torch.device("cpu")
        machine.limit_threads()
        size = prediction_batch_size(self.info, device)
        batches = in_order(self._outputs(source, size).to(device), size)
        return torch.cat([shot_features(self.model, x) for x, _ in batches]).numpy()

    def _outputs(self, source: BatchSource, batch_size: int) -> BatchSource:
        settings = self.settings
        run = TrunkRunner(self.cut.trunk(self.model), self.example, self.info, bf16=False)
        output = run(self.example)[0].contiguous()
        folder = cache.outputs_folder(settings.data_dir, self.digest, output.dtype)
        trunk, reserved = CachedTrunk(run, output, [folder]), cache.room_for_networks(self.model)
        if is_augmented(source):
            return TrunkSource(source, run)
        share = settings.method.share
        is_shared = share == self.cut.name or (share == "auto" and settings.recipe.trained.share)
        cached = trunk.cache.count(source) * output.nbytes
        missing = len(source) * output.nbytes - cached
        if is_shared and cache.has_room([folder], missing, cached, reserved):
            return CachingSource(source, trunk, batch_size, reserved)
        return TrunkSource(source, trunk)


def shot_features(model: nn.Module, x: Tensor) -> Tensor:
    """From the outputs of the model's trunk."""
    pooled = getattr(model, "pooled", _pooled)  # if its trunk's output is not just tokens
    # They are copied, since a view would keep its whole batch in memory.
    return pooled(x).to("cpu", torch.float32, copy=True)


def _pooled(x: Tensor) -> Tensor:
    """The mean, deviation and maximum over a transformer's tokens or a convolution's map."""
    if x.ndim < 3:
        return x.reshape(len(x), -1)
    is_channels_first = x.ndim == 4 and not x.shape[1] == x.shape[2] != x.shape[3]
    tokens = x.flatten(2).mT if is_channels_first else x.flatten(1, -2)
    tokens = nn.functional.layer_norm(tokens, tokens.shape[-1:])
    return torch.cat([tokens.mean(1), tokens.std(1, correction=0), tokens.amax(1)], 1)
