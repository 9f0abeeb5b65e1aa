"""An ensemble whose members have different architectures."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor, nn

from hatchrun.inference import saving
from hatchrun.inference.ensembles import Ensemble
from hatchrun.inference.saving import Manifest
from hatchrun.kernels.side_by_side import PLAIN, MemberRunner
from hatchrun.methods import Method
from hatchrun.models.inspection import ModelInfo


def in_turn[T](groups: Iterable[Iterable[T]]) -> list[T]:
    """The first of each group, then the second of each, and so on."""
    return [each for row in zip_longest(*groups) for each in row if each is not None]


class MixedEnsemble(Ensemble):
    """Pools an ensemble of each architecture, which has its own preprocessing and trunk."""

    def __init__(self, parts: Sequence[Ensemble], manifest: Manifest) -> None:
        nn.Module.__init__(self)
        self.parts, self._parts = nn.ModuleList(parts), list(parts)
        self.members = nn.ModuleList(in_turn(part.members for part in parts))
        self.manifest, self.distance = manifest, parts[0].distance
        self.method, self.scores, self._draws = Method(), {}, []
        self.eval()

    @property
    def batch_size(self) -> int:
        return min(part.batch_size for part in self._parts)

    @cached_property
    def _model_info(self) -> ModelInfo:
        return max((part._model_info for part in self._parts), key=lambda x: x.multiply_adds)

    def run(
        self, x: Tensor, layers: list[str], runner: MemberRunner = PLAIN
    ) -> tuple[Tensor, list[Tensor]]:
        found = [part.run(x, layers * (i == 0), runner) for i, part in enumerate(self._parts)]
        return torch.stack(in_turn(outputs.unbind() for outputs, _ in found)), found[0][1]

    def save(self, path: str | os.PathLike[str]) -> None:
        with saving.replacing(Path(path).expanduser(), self.manifest) as draft:
            for index, part in enumerate(self._parts):
                part.save(draft / saving.model_folder(index))
