"""The copy of a network that is trained: the same function, in the form that is fastest."""

import logging

from torch import Tensor, nn

from hatchrun.kernels.execution import Execution
from hatchrun.kernels.layers import pooled_convolutions, use_products
from hatchrun.models.inspection import CONVOLUTIONS
from hatchrun.models.reinit import clone
from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import pad

log = logging.getLogger(__name__)


def optimised(model: nn.Module, example: Tensor, execution: Execution) -> nn.Module:
    """A copy for training, with the same parameter names. `unpad` restores the true widths."""
    if not execution.products:
        return _padded(model, example, execution, set())
    # Skip the convolutions that are fused in either precision, so that a checkpoint's shapes also
    # suit a machine without bfloat16.
    unpadded = pooled_convolutions(model, True) | pooled_convolutions(model, False)
    model = _padded(model, example, execution, unpadded)
    use_products(model, pooled_convolutions(model, execution.bf16))
    return model


def _padded(
    model: nn.Module, example: Tensor, execution: Execution, skipped: set[nn.Module]
) -> nn.Module:
    """A copy whose convolutions fill the hardware's vectors, where that is worth the extra work."""
    multiple = execution.pad_to

    def gains(width: int) -> bool:
        missing = -width % multiple
        return missing > 0 if execution.pad_all else 0 < missing <= multiple / 2 and width < 32

    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, CONVOLUTIONS) and gains(module.out_channels) and module not in skipped
    ]
    try:
        return pad(model, example, multiple, layers) if layers else clone(model)
    except HatchrunError as error:
        log.debug(f"Training without padding: {error}")
        return clone(model)
