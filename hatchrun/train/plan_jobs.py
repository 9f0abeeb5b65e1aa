"""From a method's plan to the jobs that train it."""

import time
from dataclasses import replace

import torch

from hatchrun.data.batches import in_order
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.methods import Method, Plan
from hatchrun.models.forward import outputs_on
from hatchrun.models.inspection import fastest_memory_format, head_of, without_head
from hatchrun.models.reinit import clone, seeded
from hatchrun.train.job import Job
from hatchrun.train.linear_probe import fit_probe
from hatchrun.train.margins import MARGINS, margins
from hatchrun.train.problem import Problem
from hatchrun.train.store import MemoryStore, Record
from hatchrun.train.targets import check_softening
from hatchrun.utils import checksummed, user_code
from hatchrun.utils.bars import Bar
from hatchrun.utils.errors import HatchrunError


def check_plan(plan: Plan, problem: Problem) -> None:
    """Refuse now what would otherwise fail only after the SeedNet has been trained."""
    by_method = {repr(spec.method): spec for spec in plan.networks.values()}
    for spec in (spec for spec in by_method.values() if spec.method != Method()):
        with (
            user_code.explained(f"{type(spec.method).__name__} cannot build its network"),
            seeded(0),
        ):
            network = problem.network(replace(spec, widths={}))
            names = dict(network.named_modules()) if isinstance(network, torch.nn.Module) else {}
            if not names or not names.keys() >= set(problem.model_info.layers):
                raise HatchrunError(
                    f"{type(spec.method).__name__}.build must return the model, with its layers "
                    "under their own names. Add hooks or replace layers, but do not wrap it."
                )
            spec.method.check(network, problem.example)
    if training := plan.members[0].training:
        check_softening(training, problem)
    for member in plan.members:
        if member.widths:
            problem.check_widths(member.widths)


def jobs_of(plan: Plan, problem: Problem, store: MemoryStore, prefix: str = "") -> list[Job]:
    """The jobs for those of the plan's networks that are trained on `problem`.

    The user's own network needs no training, and goes into the store as it is.
    """
    jobs = []
    for name, network in plan.networks.items():
        if network.problem != problem.key:
            continue
        if network.training:
            jobs.append(Job(network, problem, prefix + name))
        elif store.record(network) is None:
            info = problem.model_info
            record = Record(parameters=info.parameters, multiply_adds=info.multiply_adds)
            weights = checksummed.detached(problem.template.state_dict())
            store.put(network, weights, record, prefix + name)
    return jobs


def train_probe(job: Job, store: MemoryStore, device: torch.device) -> None:
    """Fit the model's last layer, in this process and on all cores."""
    problem, info, start = job.problem, job.problem.model_info, time.perf_counter()
    model = clone(problem.template)
    head, memory_format = head_of(model, info.head), fastest_memory_format(model, problem.example)
    batches = in_order(problem.train.to(device), job.batch_size)
    shown = Bar(batches, "Probe", job.epoch_steps)
    lower = torch.autocast(device.type, torch.bfloat16, job.execution(device, False).bf16)
    with lower, matmul_settings(info, device):
        features, labels = outputs_on(
            without_head(model.to(device), info.head), memory_format, shown
        )
    if not features.isfinite().all():
        raise HatchrunError("The pretrained model's features are NaN or infinite.")
    groups = problem.groups
    with torch.no_grad():
        probe = fit_probe(
            features.float().cpu(), labels.cpu(), head.out_features, groups, head.bias is not None
        )
        head.weight.copy_(probe.weight)
        if head.bias is not None:
            head.bias.copy_(probe.bias)
    record = Record(
        epochs=job.training.epochs,
        seconds=time.perf_counter() - start,
        parameters=info.parameters,
        multiply_adds=info.multiply_adds,
        inputs=problem.inputs,
    )
    store.put(job.network, checksummed.detached(model.state_dict()), record, job.label)
    store.cache(job.network, MARGINS, margins(probe.cross_validated.softmax(1), labels.cpu()))
