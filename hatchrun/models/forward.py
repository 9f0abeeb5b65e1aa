"""The one loop that runs networks over many batches without training them."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from hatchrun.models.inspection import ModelInfo, evaluating
from hatchrun.utils.errors import is_out_of_memory

type Step = Callable[..., Sequence[Tensor]]


@torch.no_grad()
def over_batches(step: Step, batches: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """Each tensor that `step(*batch)` returns, joined over the batches along its first axis.

    If memory runs out, that batch and all later ones are run in smaller pieces.
    """
    results, pieces = list[Sequence[Tensor]](), 1
    for batch in batches:
        while True:
            try:
                results += [step(*x) for x in zip(*(x.chunk(pieces) for x in batch), strict=True)]
                break
            except (MemoryError, RuntimeError) as error:
                if pieces >= len(batch[0]) or not is_out_of_memory(error):
                    raise
                pieces *= 2
    return [torch.cat(each) for each in zip(*results, strict=True)]


def outputs_on(
    model: nn.Module, memory_format: torch.memory_format, batches: Iterable[tuple[Tensor, Tensor]]
) -> list[Tensor]:
    """One model's outputs, [N, values], and the targets."""

    def step(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return model(x.contiguous(memory_format=memory_format)).reshape(len(x), -1), y

    with evaluating(model):
        return over_batches(step, batches)


def prediction_batch_size(model: ModelInfo, device: torch.device) -> int:
    """On a CPU, few enough inputs that a layer's values stay in the cache.

    But each batch transforms the convolutions' weights for Winograd's method, so a network with
    many such weights needs larger batches.
    """
    values = min(2**28, max(2**25, 16 * model.kernel_weights)) if device.type == "cpu" else 2**29
    return max(8, min(256, values // max(1, model.activations)))
