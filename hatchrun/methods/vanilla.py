"""One network."""

from hatchrun.methods import Method, Plan, Planner


class Vanilla(Method):
    name = "vanilla"

    def plan(self, planner: Planner) -> Plan:
        return Plan([planner.given or planner.single()])
