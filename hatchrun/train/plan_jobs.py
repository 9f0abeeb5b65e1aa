"""From a method's plan to the jobs that train it."""

from dataclasses import replace

import torch

from hatchrun.methods import Method, Plan
from hatchrun.models.reinit import seeded
from hatchrun.train.job import Job
from hatchrun.train.problem import Problem
from hatchrun.train.store import MemoryStore, Record
from hatchrun.train.targets import check_softening
from hatchrun.utils import checksummed, user_code
from hatchrun.utils.errors import HatchrunError


def check_plan(plan: Plan, problem: Problem) -> None:
    """Refuse now what would otherwise fail only after the SeedNet has been trained."""
    specs = [x for spec in plan.networks.values() for x in spec.peers or (spec,)]
    by_method = {repr(spec.method): spec for spec in specs}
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
    for spec in specs:
        for layer, width in (spec.parent.widths if spec.parent else {}).items():
            if spec.widths.get(layer, 0) < width:
                raise HatchrunError(
                    f"A network cannot be narrower than the one that it is hatched from, whose "
                    f"{layer} is {width} wide. Give widths that do not fall."
                )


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
