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
    # Pad every convolution, as on a GPU; a CPU pads only narrow ones that are a few channels short.
    pad_all: bool
    products: bool  # compute some convolutions as matrix products: see `layers.py`

    def resuming(self, begun: Execution) -> Execution:
        """The choices for resuming a training that began with `begun`.

        On the same kind of device they are those of `begun`, as far as this machine allows. On
        another kind, only the choices that decide the weights' shapes carry over.
        """
        if begun.pad_all == self.pad_all:
            threads = min(begun.threads, cores())
            return replace(begun, threads=threads, bf16=begun.bf16 and self.bf16)
        return replace(self, pad_to=begun.pad_to, pad_all=begun.pad_all, products=begun.products)
