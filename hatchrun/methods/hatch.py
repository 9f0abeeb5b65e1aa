"""HatchEnsemble (Xia et al. 2021): widened copies of one SeedNet, each fine-tuned."""

from hatchrun.methods import Method, Plan, Planner


class HatchA(Method):
    """All members have the same widths."""

    name = "hatch_a"
    cross_fits = True

    def plan(self, planner: Planner) -> Plan:
        return planner.hatched([None] * planner.size)


class HatchB(Method):
    """Each member is wider than the one before."""

    name = "hatch_b"
    cross_fits = True

    def plan(self, planner: Planner) -> Plan:
        return planner.hatched(range(planner.size))
