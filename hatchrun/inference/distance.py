"""How far an input lies from the training set, in a network's features."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from hatchrun.models.adapter import adapter_of
from hatchrun.models.inspection import ModelInfo
from hatchrun.models.reinit import seeded
from hatchrun.utils.checksummed import Tensors

MAX_REFERENCES = 4096  # training samples whose features are kept
LAYERS = 3
MAX_FEATURES = 2048  # of one layer; more are averaged down to this
_FAR = 1e9
COMPONENTS = 64  # principal components that are kept of each layer's features
CLUSTER = 5  # rows of a table, at least, of which only the mean is kept


def is_table(example: Tensor) -> bool:
    return example.ndim == 2 and example.is_floating_point()


def feature_layers(model: ModelInfo, example: Tensor) -> list[str]:
    """The layers whose inputs are the features: the last few, and for a table the first."""
    # A saturating activation would hide how far out of range a table's row is.
    first = model.layers[:1] if is_table(example) else []
    return list(dict.fromkeys(first + model.layers[-LAYERS:]))


@contextmanager
def tapped(network: nn.Module, layers: list[str], count: int) -> Iterator[list[Tensor]]:
    """Yields a list that a forward pass fills with each layer's input, as [count, features]."""
    found, thread = [torch.empty(0)] * len(layers), threading.get_ident()
    adapter, unpadded = adapter_of(network), list[Tensor | None]([None])

    def note_padding(_: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        if adapter and threading.get_ident() == thread:
            unpadded[0] = adapter.unpadded(inputs, named)

    def note(index: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # another may be predicting with the same network
            found[index] = _pooled(inputs[0].float(), layer, count, unpadded[0])

    with ExitStack() as hooks:
        if adapter and adapter.inputs:
            hooks.enter_context(network.register_forward_pre_hook(note_padding, with_kwargs=True))
        for index, name in enumerate(layers):
            layer = network.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, index), prepend=True))
        yield found


def _pooled(x: Tensor, layer: nn.Module, count: int, unpadded: Tensor | None) -> Tensor:
    """The mean over positions, without those that only pad a sequence to its batch's length."""
    if x.is_nested:  # as a TransformerEncoder makes from a padding mask
        x = torch.stack([sequence.mean(0) for sequence in x.unbind()])
    elif isinstance(layer, nn.modules.conv._ConvNd):
        x = x.flatten(2).mT
    if unpadded is not None and x.ndim == 3 and x.shape[:2] == unpadded.shape:
        x = x.where(unpadded[..., None], 0).sum(1) / unpadded.sum(1, keepdim=True).clamp(min=1)
    x = x.reshape(count, -1, x.shape[-1]).mean(1)
    group = -(-x.shape[1] // MAX_FEATURES)
    return x if group == 1 else nn.functional.avg_pool1d(x[:, None], group)[:, 0]


class FeatureDistance(nn.Module):
    """The distance to the nearest training sample (Sun et al. 2022), in standard deviations.

    It is the mean, over the layers, of the Euclidean and the cosine distance, each standardised by
    how far the training samples lie from one another.
    """

    def __init__(self, state: Tensors) -> None:
        super().__init__()
        for name, values in state.items():
            self.register_buffer(name, values)

    @classmethod
    def fit(cls, features: Sequence[Tensor], table: bool = False) -> tuple[Self, Tensor]:
        """Fit it to each layer's features on some training samples, and give their distances too.

        A table's rows could be read back from their features, so only the means of small clusters
        are kept. A sample's own distance is to the nearest cluster other than its own.
        """
        clusters = _clusters(features[0]) if table else torch.arange(len(features[0]))
        sizes = clusters.bincount()[:, None]
        state: Tensors = {}
        for index, x in enumerate(features):
            scale = x.square().mean().sqrt().clamp(min=1e-12)
            x = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, clusters, x) / sizes / scale
            with seeded(0):
                axes = torch.svd_lowrank(x, min(COMPONENTS, *x.shape))[2]
            layer = {"scale": scale, "axes": axes.half(), "norms": x.norm(dim=1)}
            layer["references"] = (x @ layer["axes"].float()).half()
            state |= {f"{name}_{index}": values for name, values in layer.items()}
        nearest = cls(state)._nearest(features, clusters if len(sizes) > 1 else None)
        std, mean = torch.std_mean(nearest, 0)
        fitted = cls(state | {"mean": mean, "std": std.maximum(0.05 * mean).clamp(min=1e-3)})
        return fitted, fitted._standardised(nearest)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self._standardised(self._nearest(features))

    @property
    def reference_count(self) -> int:
        return len(self.get_buffer("norms_0"))

    def to_references(self, features: Sequence[Tensor], chosen: Tensor) -> Tensor:
        """Each input's distance to the reference that is `chosen` for it, not to the nearest."""
        squared = [x.gather(1, chosen[:, None]) for x in self._squared_distances(features)]
        return self._standardised(torch.cat(squared, 1).clamp(min=1e-4).sqrt())

    def first_features(self) -> Tensor:
        """The references in the first layer, as far as their principal components hold them."""
        scale, axes, references, _ = (x.double() for x in self._layer(0))
        return scale * references @ axes.pinverse()  # rounding has left the axes a little skewed

    def _standardised(self, nearest: Tensor) -> Tensor:
        mean, std = self.get_buffer("mean"), self.get_buffer("std")
        return ((nearest - mean) / std).mean(1).nan_to_num(_FAR, _FAR)

    def _nearest(self, features: Sequence[Tensor], left_out: Tensor | None = None) -> Tensor:
        """[N, 2 × layers]."""
        distances = []
        for each in self._squared_distances(features):
            each = each if left_out is None else each.scatter_(1, left_out[:, None], _FAR)
            distances.append(each.amin(1).clamp(min=1e-4).sqrt())
        return torch.stack(distances, 1)

    def _squared_distances(self, features: Sequence[Tensor]) -> Iterator[Tensor]:
        """[N, references], for each layer: the Euclidean and then the cosine one."""
        for index, x in enumerate(features):
            scale, axes, references, norms = self._layer(index)
            x = x / scale
            products, sizes = (x @ axes) @ references.T, x.square().sum(1, keepdim=True)
            yield (sizes + norms.square() - 2 * products) / x.shape[1]
            yield 1 - products / (sizes.sqrt() * norms).clamp(min=1e-12)

    def _layer(self, index: int) -> list[Tensor]:
        names = ("scale", "axes", "references", "norms")
        return [self.get_buffer(f"{name}_{index}").float() for name in names]


def _clusters(x: Tensor) -> Tensor:
    """Each row's cluster, from halving them along the column that varies most, as in a k-d tree."""
    clusters, pending, count = torch.zeros(len(x), dtype=torch.long), [torch.arange(len(x))], 0
    while pending:
        rows = pending.pop()
        if len(rows) < 2 * CLUSTER:
            clusters[rows], count = count, count + 1
        else:
            pending += rows[x[rows, x[rows].var(0).argmax()].argsort(stable=True)].chunk(2)
    return clusters
