"""The choices with which a network's training is run on one machine."""

from dataclasses import dataclass, replace

from hatchrun.utils.machine import cores


@dataclass(frozen=True)
class Execution:
    """How a job runs. These choices change rounding, so a checkpoint records them."""

    threads: int
    bf16: bool
    compiled: bool
    pad_to: int  # convolutions are padded with zero channels to a multiple of this
    pad_all: bool  # on a GPU all of them are; on a CPU only narrow ones that lack a few channels
    products: bool  # some convolutions are computed as matrix products: see `kernels`

    def resuming(self, begun: Execution) -> Execution:
        """The choices that training began with. On another kind of device, only their shapes."""
        if begun.pad_all == self.pad_all:
            threads = min(begun.threads, cores())
            return replace(begun, threads=threads, bf16=begun.bf16 and self.bf16)
        return replace(self, pad_to=begun.pad_to, pad_all=begun.pad_all, products=begun.products)
