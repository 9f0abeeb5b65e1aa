"""Making a pretrained model's SeedNets, whose last layer is a linear probe."""

import time
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from hatchrun.data.batches import in_order
from hatchrun.data.splitting.folds import FOLDS, NO_FOLD, are_enough, deal
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.models.forward import over_batches
from hatchrun.models.inspection import evaluating, fastest_memory_format, head_of, without_head
from hatchrun.models.reinit import clone
from hatchrun.models.summaries import SummaryProbe
from hatchrun.train.job import Job
from hatchrun.train.linear_probe import calibrated_loss, fit_probes
from hatchrun.train.store import MemoryStore, Record
from hatchrun.utils import checksummed
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError

CROSS_VALIDATED = "cross-validated"  # the name under which the store holds a probe's outputs
# The head's probe may have this factor times the best loss, if its penalty is then stronger. A
# probe that does not yet fit every training sample leaves the members a gradient to learn from.
SLACK = 1.04
# The weights that a probe on the blocks' summaries may get, in the average of logits. They end well
# below 1, because the members go on to improve the other part.
SUMMARY_FRACTIONS = (0.0, 0.2, 0.4, 0.6)


@torch.no_grad()
def train_probes(jobs: Sequence[Job], store: MemoryStore, device: torch.device) -> None:
    """Fit probes that differ only in the fold that they leave out, in this process.

    They share one pass over the data and one solver, and so each is charged a part of the cost.
    """
    problem, info, start = jobs[0].problem, jobs[0].problem.model_info, time.perf_counter()
    model = clone(problem.template)
    head = head_of(model, info.head)
    summary = next((x for x in model.modules() if isinstance(x, SummaryProbe)), None)
    features, *summaries = _read(model, summary, jobs[0], device)
    model.cpu()
    labels, target = problem.train.targets.cpu(), problem.target
    strata = labels.numpy() if target.classifies else np.zeros(len(labels), int)
    dealt = deal(strata, problem.groups) if problem.folds is None else problem.folds
    # Folds that divide the groups flatter a probe, but less than its own training samples would.
    dealt = dealt if are_enough(dealt) else deal(strata, None)
    data = labels, target, head.out_features, torch.from_numpy(dealt)
    of_head = fit_probes(features, *data, bias=head.bias is not None, slack=SLACK)
    logits = of_head.cross_validated
    if summary:
        of_summary = fit_probes(summary.standardise(summaries.pop()), *data)
        mixed = {x: logits.lerp(of_summary.cross_validated, x) for x in SUMMARY_FRACTIONS}
        rows = torch.from_numpy(dealt != NO_FOLD)
        scored = labels[rows], target, len(rows)
        losses = {x: calibrated_loss(y[rows], *scored)[0] for x, y in mixed.items()}
        fraction = min(losses, key=losses.__getitem__)
        logits = mixed[fraction]
    record = Record(
        epochs=jobs[0].training.epochs / len(jobs),
        seconds=(time.perf_counter() - start) / len(jobs),
        parameters=info.parameters,
        multiply_adds=info.multiply_adds,
        inputs=problem.inputs,
    )
    for job in jobs:
        fit = FOLDS if job.network.fold is None else job.network.fold
        head.weight[:, : features.shape[1]] = of_head.weights[fit]
        if head.bias is not None:
            head.bias.copy_(of_head.biases[fit])
        if summary:
            summary.join(head, of_summary.weights[fit], of_summary.biases[fit], fraction)
        store.put(job.network, checksummed.detached(model.state_dict()), record, job.label)
        if not job.network.fold:  # they are the same for every fold
            store.cache(job.network, CROSS_VALIDATED, {"outputs": logits.contiguous()})


def _read(
    model: nn.Module, summary: SummaryProbe | None, job: Job, device: torch.device
) -> list[Tensor]:
    """The training samples' features on the CPU, and their summaries if the model has any."""
    problem, info = job.problem, job.problem.model_info
    memory_format = fastest_memory_format(model, problem.example)
    body = without_head(model.to(device), info.head)
    count, size = len(problem.train), job.training.batch_size
    found, given = list[Tensor](), list[Tensor]()

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        given[:] = inputs

    def step(x: Tensor, rows: Tensor) -> list[Tensor]:
        """It writes its results into place, since joining them would double their memory."""
        outputs = body(x.contiguous(memory_format=memory_format))
        batch = [each.reshape(len(x), -1) for each in given or [outputs]]
        found[:] = found or [torch.empty(count, each.shape[1]) for each in batch]
        for whole, each in zip(found, batch, strict=True):
            whole[rows] = each.to(whole)
        return []

    with (
        summary.register_forward_pre_hook(note) if summary else nullcontext(),
        torch.autocast(device.type, torch.bfloat16, job.execution(device, False).bf16),
        matmul_settings(info, device),
        evaluating(body),
    ):
        rows = torch.arange(count).split(size)
        inputs = (x for x, _ in in_order(problem.train.to(device), size))
        over_batches(step, Bar(zip(inputs, rows, strict=True), "Probe", len(rows)))
    if not all(torch.stack(each.aminmax()).isfinite().all() for each in found):
        raise HatchrunError("The pretrained model's features are NaN or infinite.")
    return found
