"""An ensemble's members of one architecture. Only `method.models` gives it several such parts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hatchrun import __version__
from hatchrun.inference import saving
from hatchrun.inference.distance import FeatureDistance, tapped
from hatchrun.inference.manifest import Manifest
from hatchrun.inference.seen import Seen
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.kernels.side_by_side import PLAIN, MemberRunner
from hatchrun.methods import Method
from hatchrun.models import inspection
from hatchrun.models.cut import Cut
from hatchrun.targets import Target
from hatchrun.utils import checksummed
from hatchrun.utils.checksummed import Tensors

MARK_SIZE = 64  # outputs


def in_turn[T](groups: Iterable[Iterable[T]]) -> list[T]:
    """The first of each group, then the second of each, and so on."""
    return [each for row in zip_longest(*groups) for each in row if each is not None]


def libraries() -> dict[str, str]:
    """The installed releases of the code that builds and runs the members."""
    return {"hatchrun": __version__} | {x: version(x) for x in ("torch", "torchvision", "timm")}


class Part(nn.Module):
    """Networks with one preprocessing, and with one trunk if they share any."""

    def __init__(
        self,
        networks: list[nn.Module],
        manifest: Manifest,
        method: Method,
        draws: Tensors | None = None,
        trunk: tuple[Cut, nn.Module] | None = None,
        distance: FeatureDistance | None = None,
    ) -> None:
        """With a `trunk`, which is a cut and a model that has its weights, `networks` are tops."""
        super().__init__()
        self.members = nn.ModuleList(trunk[0].join(trunk[1], x) if trunk else x for x in networks)
        self.manifest, self.method, self.distance = manifest, method, distance
        self._draws = list(draws or {})
        for name, values in (draws or {}).items():
            self.register_buffer(name, values)
        self.to(next(networks[0].parameters()).device)
        formats = {inspection.fastest_memory_format(x, self._example) for x in self._distinct}
        self._memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
        inspection.to_memory_format(self.members, self._memory_format)
        # These are views that use the members' weights, or the members themselves.
        self.cut = trunk and trunk[0]
        self.trunk = self.cut and self.cut.trunk(self.members[0])
        self._bodies = nn.ModuleList(method.body(x, manifest.sampled_head) for x in networks)
        self.eval()

    @property
    def draws(self) -> Tensors:
        return {name: self.get_buffer(name) for name in self._draws}

    @cached_property
    def model_info(self) -> inspection.ModelInfo:
        return inspection.inspect_model(self.members[0], self._example)

    def forward(self, x: Tensor, runner: MemberRunner = PLAIN) -> tuple[Tensor, list[Tensor]]:
        """The members' outputs, and the first member's features for the distance."""
        count, name = x.shape[0], self.manifest.sampled_head
        x, bodies = self._shared_steps(x, runner)
        first, *others = (runner.form(body, x) for body in bodies)
        features: list[Tensor] = []

        def with_features() -> Tensor:
            with tapped(first, self.manifest.feature_layers, count) as found:
                outputs = first(x)
            features.extend(found)
            return outputs

        outputs = torch.stack(runner.each([with_features, *(partial(f, x) for f in others)], x))
        head = None if name is None else self.members[0].get_submodule(name)
        outputs = self.method.member_outputs(outputs, head, self.draws)
        # A model that ends in `squeeze()` drops the batch axis of a lone input.
        return outputs.reshape(outputs.shape[0], count, *self.manifest.output_shape), features

    def features(self, x: Tensor) -> list[Tensor]:
        """The features that `forward` gives, without running the other members."""
        count = len(x)
        x, (first, *_) = self._shared_steps(x, PLAIN)
        with tapped(first, self.manifest.feature_layers, count) as found:
            first(x)
        return found

    def _shared_steps(self, x: Tensor, runner: MemberRunner) -> tuple[Tensor, list[nn.Module]]:
        """The batch after its scaling and any trunk, and the networks that take it from there."""
        if self.manifest.scaling:
            x = self.manifest.scaling(x)
        if not torch.compiler.is_exporting():
            x = x.contiguous(memory_format=self._memory_format)
        if not self.trunk:
            return x, list(self._bodies)
        if list(x.shape[1:]) == self.manifest.input_shape:
            return runner.trunk(self.trunk, x), list(self._bodies)
        # The tops were made for one input size.
        return x, [self.method.body(member, self.manifest.sampled_head) for member in self.members]

    def save(self, folder: Path, target: Target, seen: Seen | None = None) -> None:
        manifest = self.manifest.with_target(target).model_copy(update=self._marks())
        split = self.cut.split if self.cut else lambda weights: ({}, weights)
        trunks, tops = zip(*(split(member.state_dict()) for member in self.members), strict=True)
        files = {saving.member_file(index): top for index, top in enumerate(tops)}
        files |= {saving.TRUNK_FILE: trunks[0], saving.DRAWS_FILE: self.draws}
        files[saving.FEATURES_FILE] = self.distance.state_dict() if self.distance else {}
        with saving.replacing(folder, manifest) as draft:
            for name in filter(files.get, files):
                checksummed.write(draft / name, checksummed.detached(files[name]), {})
            if seen:
                seen.write(draft / saving.SEEN_FILE)

    def _marks(self) -> dict[str, Any]:
        """The manifest's fields by which `load` notices that the members compute something else."""
        marks: dict[str, Any] = {"mark": None, "members_mark": None, "libraries": libraries()}
        dtypes = {x.dtype for x in (*self.parameters(), self._example) if x.is_floating_point()}
        if len(dtypes) > 1 or dtypes & {torch.float16, torch.bfloat16}:
            return marks  # the user has cast the weights, and `load` will cast them back
        if any("custom" in model.architecture for model in (self.manifest, *self.manifest.models)):
            marks["mark"] = self.mark().tolist()
        return marks | {"members_mark": self.members_mark().tolist()}

    def mark(self) -> Tensor:
        """The present value of `Manifest.mark`."""
        with self._in_full_precision():
            found = [x(self._example).flatten()[:MARK_SIZE].float() for x in self._distinct]
        return torch.cat(found).cpu()

    def members_mark(self) -> Tensor:
        """The present value of `Manifest.members_mark`."""
        with self._in_full_precision():
            outputs = self(self._example)[0].flatten()
        return outputs[torch.linspace(0, len(outputs) - 1, MARK_SIZE).long()].float().cpu()

    @contextmanager
    def _in_full_precision(self) -> Iterator[None]:
        """Eval mode, without the rounding that would make one device's marks unlike another's."""
        device = self._example.device
        with (
            inspection.evaluating(self),
            matmul_settings(None, device),
            torch.autocast(device.type, enabled=False),
        ):
            yield

    @property
    def _distinct(self) -> list[nn.Module]:
        """One member of each model. The others differ from it only in their widths."""
        return list(self.members)[: max(1, len(self.manifest.models))]

    @property
    def _example(self) -> Tensor:
        return self.manifest.example().to(next(self.parameters()).device)
