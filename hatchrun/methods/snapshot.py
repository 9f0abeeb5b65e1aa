"""One training run in cosine cycles, with a member at the end of each (Huang et al. 2017)."""

from dataclasses import replace

from hatchrun.methods import Method, Plan, Planner
from hatchrun.methods.planner import BUDGET_MEMBERS


class Snapshot(Method):
    name = "snapshot"

    def plan(self, planner: Planner) -> Plan:
        whole = planner.single(length=1)
        assert whole.training
        epochs = whole.training.epochs / BUDGET_MEMBERS
        cycle = replace(whole.training, epochs=epochs, schedule="cosine")
        members = [replace(whole, role="snapshot", training=cycle)]
        for index in range(1, planner.size):
            members.append(replace(members[0], index=index, parent=members[-1], keep=1.0))
        return Plan(members)
