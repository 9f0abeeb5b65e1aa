"""Choosing which units a widening copies, and resizing the parameters to match."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hatchrun.models.trace import state
from hatchrun.widening.coupling import Coupling, Segments, Slot


class Map(NamedTuple):
    """For each position of a widened axis, the old position it copies and whether it is new."""

    origin: Tensor
    added: Tensor


def generator(seed: int, *purpose: str) -> torch.Generator:
    """A separate random stream for each purpose.

    No draw then depends on what else is widened, or in what order.
    """
    digest = hashlib.sha256(repr((int(seed), *purpose)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7], "little"))


class Growth:
    """One widening: a `Map` of the copied units for each group that grows."""

    def __init__(self, coupling: Coupling, widths: Mapping[str, int], seed: int) -> None:
        self._coupling, self._seed = coupling, seed
        self._maps = {name: self._draw(name, width) for name, width in widths.items()}

    def along(self, segments: Segments) -> Map:
        origins, additions, offset = [], [], 0
        for group, width, repeat in segments:
            unchanged = Map(torch.arange(width), torch.zeros(width, dtype=torch.bool))
            origin, added = self._maps.get(self._coupling.root(group or ""), unchanged)
            origins.append((offset + origin[:, None] * repeat + torch.arange(repeat)).flatten())
            additions.append(added.repeat_interleave(repeat))
            offset += width * repeat
        return Map(torch.cat(origins), torch.cat(additions))

    def slots(self) -> Iterator[tuple[str, int, Slot, Map]]:
        """Every axis of a parameter or buffer that grows."""
        for (key, axis), slot in sorted(self._coupling.slots.items()):
            if self._coupling.roots(slot.segments) & self._maps.keys():
                yield key, axis, slot, self.along(slot.segments)

    def copy_units(self, model: nn.Module, uneven: float) -> None:
        """Widen a model in place, keeping its function."""
        tensors = state(model)
        for key, axis, slot, (origin, _) in self.slots():
            widened = []
            rng = generator(self._seed, "shares", key)
            # Each group of a convolution has its own rows, and reads its own block of channels.
            rows = tensors[key].data.chunk(slot.conv_groups)
            for group_rows, block in zip(rows, origin.chunk(slot.conv_groups), strict=True):
                index = block - block[0]
                wide = group_rows.index_select(axis, index.to(group_rows.device))
                if slot.role == "reads":
                    wide = (wide * _splits(wide, axis, index, uneven, rng)).to(group_rows.dtype)
                widened.append(wide)
            _replace(tensors[key], torch.cat(widened))
        self._update_attributes(model)

    def add_zeros(self, model: nn.Module) -> list[tuple[str, int, Tensor]]:
        """Widen a model in place with zeros. Returns the old positions on each axis that grew."""
        tensors, positions = state(model), []
        for key, axis, slot, (_, added) in self.slots():
            tensor = tensors[key].data
            added = added.chunk(slot.conv_groups)[0]  # the same in every group of a convolution
            old = (~added).nonzero()[:, 0]
            wide = tensor.new_zeros(*tensor.shape[:axis], len(added), *tensor.shape[axis + 1 :])
            _replace(tensors[key], wide.index_copy_(axis, old.to(wide.device), tensor))
            positions.append((key, axis, old))
        self._update_attributes(model)
        return positions

    def add_noise(self, wide: nn.Module, original: nn.Module, noise: float) -> None:
        """Perturb the incoming weights of the copies."""
        weights, originals = state(wide), state(original)
        for key, axis, slot, (_, added) in self.slots():
            if slot.role == "writes":
                rows = weights[key].data.movedim(axis, 0)
                rng = generator(self._seed, "noise", key)
                draws = torch.randn(int(added.sum()), *rows.shape[1:], generator=rng)
                std = noise * float(originals[key].detach().float().std(correction=0))
                rows[added.to(rows.device)] += (std * draws).to(rows)

    def _draw(self, name: str, width: int) -> Map:
        """Choose the units to copy.

        Each block has its original units first, then copies of them.
        """
        group = self._coupling.groups[name]
        old, new = group.width // group.blocks, width // group.blocks
        rng = generator(self._seed, "copies", name)
        copies = torch.randint(old, (group.blocks, new - old), generator=rng)
        origin = torch.cat([torch.arange(old).expand(group.blocks, old), copies], dim=1)
        origin += old * torch.arange(group.blocks)[:, None]
        return Map(origin.flatten(), (torch.arange(new) >= old).repeat(group.blocks))

    def _update_attributes(self, model: nn.Module) -> None:
        norms = self._coupling.norms
        for name, module in model.named_modules():
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if isinstance(module, nn.modules.batchnorm._NormBase) and name in norms:
                module.num_features = len(self.along(norms[name]).origin)
            elif weight is None:
                continue
            elif isinstance(module, nn.Linear):
                module.out_features, module.in_features = weight.shape
            elif isinstance(module, nn.PReLU):
                module.num_parameters = len(weight)
            elif isinstance(module, nn.modules.conv._ConvNd):
                if module.groups == module.in_channels > 1 and not module.transposed:  # depthwise
                    module.groups = module.groups * len(weight) // module.out_channels
                sizes = len(weight), weight.shape[1] * module.groups
                module.out_channels, module.in_channels = (
                    sizes[::-1] if module.transposed else sizes
                )


def _splits(wide: Tensor, axis: int, origin: Tensor, uneven: float, rng: torch.Generator) -> Tensor:
    """The fraction of a unit's outgoing weight that goes to the unit and to each of its copies.

    The fractions of one weight sum to 1.
    """
    dtype = torch.promote_types(wide.dtype, torch.float32)
    fractions = (1 / origin.bincount()[origin].to(dtype)).view(-1, *[1] * (wide.ndim - axis - 1))
    if uneven:
        # Normalised exponentials are uniform on the simplex. They are drawn separately for every
        # weight, so that the copies' gradients differ in direction and not just in size.
        draws = torch.empty(wide.shape).exponential_(generator=rng).to(dtype) + 1e-12
        totals = torch.zeros_like(draws).index_add_(axis, origin, draws)
        fractions = torch.lerp(fractions, draws / totals.index_select(axis, origin), uneven)
    return fractions.to(wide.device)


def _replace(tensor: Tensor, data: Tensor) -> None:
    """Replace a tensor's data in place, so that tied weights and `requires_grad` are preserved."""
    last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
    tensor.data = data.contiguous(memory_format=torch.channels_last) if last else data.contiguous()
