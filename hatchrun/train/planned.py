"""From a method's plan to the jobs that train it."""

from hatchrun import sealed
from hatchrun.errors import HatchrunError
from hatchrun.methods import Plan
from hatchrun.models.probe import head_of
from hatchrun.store import Record, Shelf
from hatchrun.train.job import Job
from hatchrun.train.problem import Problem


def check_plan(plan: Plan, problem: Problem) -> None:
    """Refuse now what would otherwise fail only after the SeedNet has been trained."""
    if problem.classifies and problem.probe.gives_probabilities:
        raise HatchrunError("The model gives probabilities, not logits. Remove its last softmax.")
    if plan.samples:
        head_of(problem.template, problem.probe.head)
    for member in plan.members:
        if member.widths:
            problem.check_widths(member.widths)


def jobs_of(plan: Plan, problem: Problem, shelf: Shelf, prefix: str = "") -> list[Job]:
    """The user's own network needs no training, and goes on the shelf as it is."""
    jobs = []
    for name, network in plan.networks.items():
        if network.training:
            jobs.append(Job(network, problem, prefix + name))
        elif shelf.record(network) is None:
            record = Record(0, 0, problem.probe.parameters, problem.probe.multiply_adds, [], {})
            weights = sealed.detached(problem.template.state_dict())
            shelf.put(network, weights, record, prefix + name)
    return jobs
