"""From a method's plan to the jobs that train it."""

from hatchrun.methods import Plan
from hatchrun.models.reinit import clone
from hatchrun.train.job import Job
from hatchrun.train.problem import Problem
from hatchrun.train.store import MemoryStore, Record
from hatchrun.utils import checksummed
from hatchrun.utils.errors import HatchrunError


def check_plan(plan: Plan, problem: Problem) -> None:
    """Refuse now what would otherwise fail only after the SeedNet has been trained."""
    if problem.classifies and problem.model_info.gives_probabilities:
        raise HatchrunError("The model gives probabilities, not logits. Remove its last softmax.")
    if plan.method.name:
        plan.method.build(clone(problem.template), problem.model_info.head)
    for member in plan.members:
        if member.widths:
            problem.check_widths(member.widths)


def jobs_of(plan: Plan, problem: Problem, store: MemoryStore, prefix: str = "") -> list[Job]:
    """The user's own network needs no training, and goes into the store as it is."""
    jobs = []
    for name, network in plan.networks.items():
        if network.training:
            jobs.append(Job(network, problem, prefix + name))
        elif store.record(network) is None:
            record = Record(
                0, 0, problem.model_info.parameters, problem.model_info.multiply_adds, [], {}
            )
            weights = checksummed.detached(problem.template.state_dict())
            store.put(network, weights, record, prefix + name)
    return jobs
