"""A method is a plan: which networks, from which parent. Nothing here reads, writes or trains."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hatchrun.methods.planner import BUDGET_MEMBERS, Planner
from hatchrun.methods.spec import NetworkSpec
from hatchrun.utils.errors import HatchrunError, suggest


@dataclass(frozen=True)
class Plan:
    members: list[NetworkSpec]
    existed: bool = False  # the SeedNet is taken as given, so only the members are an extra cost
    samples: int = 0  # how often MC-Dropout samples its one network's last layer

    @property
    def networks(self) -> dict[str, NetworkSpec]:
        """Every network that the ensemble needs, by name, parents first."""
        members = {f"member {i + 1}": member for i, member in enumerate(self.members)}
        start = self.members[0].parent
        return ({"SeedNet": start} if start else {}) | members


def vanilla(planner: Planner) -> Plan:
    return Plan([planner.given or planner.single()])


def mc_dropout(planner: Planner) -> Plan:
    network = replace(planner.single(), role="dropout", dropout=planner.use("method.dropout"))
    return Plan([network], samples=planner.use("method.samples"))


def deep_ens(planner: Planner) -> Plan:
    return Plan([planner.independent(index) for index in range(planner.size)])


def hatch_a(planner: Planner) -> Plan:
    return _hatched(planner, [planner.widths(None)] * planner.size)


def hatch_b(planner: Planner) -> Plan:
    return _hatched(planner, [planner.widths(index) for index in range(planner.size)])


def _hatched(planner: Planner, widths: list[dict[str, int]]) -> Plan:
    seednet, existed = planner.seednet()
    members = [planner.hatchnet(seednet, index, each) for index, each in enumerate(widths)]
    return Plan(members, existed=existed)


def snapshot(planner: Planner) -> Plan:
    """Huang et al. 2017: one network's run in cosine cycles, with a member at the end of each."""
    whole = planner.single()
    assert whole.training
    cycle = replace(
        whole.training, epochs=whole.training.epochs / BUDGET_MEMBERS, schedule="cosine"
    )
    members = [replace(whole, role="snapshot", training=cycle)]
    for index in range(1, planner.size):
        members.append(replace(members[0], index=index, parent=members[-1], noise=0.0, keep=1.0))
    return Plan(members)


METHODS: dict[str, Callable[[Planner], Plan]] = {
    method.__name__: method
    for method in (vanilla, mc_dropout, deep_ens, hatch_a, hatch_b, snapshot)
}


def plan(planner: Planner) -> Plan:
    name = planner.settings.method.name
    if name not in METHODS:
        raise HatchrunError(f"There is no method {name}. {suggest(name, METHODS)}")
    return METHODS[name](planner)
