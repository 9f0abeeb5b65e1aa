"""Each member is hatched from the one before, so no member repeats the early learning.

From scratch the first member is also the SeedNet. It is the narrowest, and so the cheapest. After
the third member the chain splits into two branches, which train at the same time. On held-out
images that ties with a single chain, while splitting after the first member is worse.
"""

from dataclasses import replace

from hatchrun.methods import Method, Plan, Planner

UNBRANCHED = 3  # members


class HatchChain(Method):
    name = "hatch_chain"

    def plan(self, planner: Planner) -> Plan:
        planner.chained = True
        if planner.origin or planner.use("method.seednet") == "paper":
            seednet, existed = planner.seednet()
            first = planner.hatchnet(seednet, 0, planner.widths(0))
        else:
            first, existed = planner.independent(0), False
        members = [replace(first, role="chain")]
        for index in range(1, planner.size):
            parent = members[-1 if index <= UNBRANCHED else -2]
            member = planner.hatchnet(parent, index, planner.widths(index))
            members.append(replace(member, role="chain" if index < UNBRANCHED else "branch"))
        return Plan(members, existed=existed)
