"""`predict` with five convolutional members, against their bare PyTorch forward passes."""

import timeit
from argparse import Namespace
from functools import partial

import torch

import hatchrun
from benchmark.measure import show
from hatchrun.models.zoo.builtin import BUILTIN
from hatchrun.utils import machine

# Channels, side, and how many images.
MODELS = {"lenet": (1, 28, 10_240), "cifar_vgg11": (3, 32, 768), "cifar_resnet18": (3, 32, 270)}
BATCH_SIZES = (32, 256)  # the bare passes get the better one


def main(options: Namespace) -> None:
    machine.retain_freed_memory()  # as the command does
    rows = []
    for name, (channels, side, count) in MODELS.items():
        x = torch.randn(round(count * options.scale), channels, side, side)
        members = [BUILTIN[name](10, channels, side) for _ in range(5)]
        held_out = x[:40], torch.arange(40) % 10
        ensemble = hatchrun.Ensemble.from_members(members, held_out, device=options.device)
        ours = min(timeit.repeat(partial(ensemble.predict, x), repeat=2, number=1))
        passes = (partial(_bare, ensemble, x, size) for size in BATCH_SIZES)
        bare = min(timeit.timeit(each, number=1) for each in passes)
        rates = {"predict": f"{len(x) / ours:,.0f}", "bare passes": f"{len(x) / bare:,.0f}"}
        rows.append({"members": name, **rates, "predict is": f"{bare / ours:.2f}×"})
    show("Images per second", rows)


@torch.no_grad()
def _bare(ensemble: hatchrun.Ensemble, x: torch.Tensor, size: int) -> None:
    for batch in x.to(ensemble.device, memory_format=torch.channels_last).split(size):
        for member in ensemble.members:
            member(batch).cpu()
