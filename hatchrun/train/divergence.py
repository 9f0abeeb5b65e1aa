"""How to tell that training has gone wrong, and what to tell the user."""

from functools import partial

import torch
from torch import Tensor

from hatchrun.data.batches import Batch, BatchSource
from hatchrun.models.forward import outputs_on
from hatchrun.train.job import Job
from hatchrun.train.step import TrainStep
from hatchrun.utils.errors import setting

MIN_STEPS = 100  # before that, BatchNorm's lagging statistics can make a network constant
SAMPLES = 4096  # on which a network must be constant to count as collapsed


def has_collapsed(train_step: TrainStep, source: BatchSource, last: Batch, steps: int) -> bool:
    """A layer of dead units leaves the loss finite, and the network useless."""
    if steps < MIN_STEPS:
        return False
    outputs_of = partial(outputs_on, train_step.model, train_step.memory_format)
    if not _is_constant(outputs_of([(last[0][:8], last[1])])[0]):
        return False
    # On those few inputs, one output may well be the right answer.
    spread = torch.linspace(0, len(source) - 1, min(len(source), SAMPLES)).long()
    outputs, targets = outputs_of(source.batches(spread, 32))
    return _is_constant(outputs) and not _is_constant(targets)


def advice(job: Job, source: BatchSource) -> str:
    network = job.network
    noise = f", or {setting('method.noise')} (now {network.noise:g})" if network.noise else ""
    is_scaled = job.problem.inputs or getattr(source, "scaling", None)
    return (
        f"The learning rate ({job.training.lr:g}) is probably too high: lower "
        f"{setting('train.lr')}{noise}.{'' if is_scaled else ' Or standardise the inputs.'}"
    )


def _is_constant(values: Tensor) -> bool:
    """Up to rounding, which can depend on an input's place in its batch."""
    return torch.allclose(values, values[:1], rtol=1e-6, atol=0)
