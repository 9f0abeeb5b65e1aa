"""Each member is hatched from the one before, so no member repeats the early learning.

From scratch the first member is also the SeedNet. It is the narrowest, and so the cheapest. After
the third member the chain splits into two branches, which train at the same time. On held-out
images that ties with a single chain, while splitting after the first member is worse.
"""

import math
from dataclasses import replace

from hatchrun.methods import Method, NetworkSpec, Plan, Planner
from hatchrun.methods.planner import BUDGET_MEMBERS

UNBRANCHED = 3  # members
# The first member learns from nothing. It gets these epochs, within this fraction of the budget.
FIRST_EPOCHS, FIRST_FRACTION = 4, 0.55
FULL_RATE_EPOCHS = 3  # a shorter member could not recover from the full learning rate
AUGMENTED_EPOCH = 0.25  # in these rules, an augmented epoch counts as this much of a plain one


class HatchChain(Method):
    name = "hatch_chain"

    def plan(self, planner: Planner) -> Plan:
        has_seednet = bool(planner.origin) or planner.use("method.seednet") == "paper"
        first_epochs, epochs, rate = _rule(planner, has_seednet)

        def hatched(parent: NetworkSpec, index: int) -> NetworkSpec:
            member = planner.hatchnet(parent, index, planner.widths(index, gradual=True))
            return _link(member, epochs, rate)

        if has_seednet:
            seednet, existed = planner.seednet()
            members = [hatched(seednet, 0)]
        else:
            first, existed = planner.independent(0), False
            widths = first.widths and planner.widths(0, gradual=True)
            members = [_link(replace(first, widths=widths), first_epochs, 1.0)]
        for index in range(1, planner.size):
            members.append(hatched(members[-1 if index <= UNBRANCHED else -2], index))
        return Plan(members, existed=existed)


def _rule(planner: Planner, has_seednet: bool) -> tuple[float | None, float | None, float]:
    """The first member's epochs, the later ones' epochs, and the factor on their rate.

    It also sets the planner's default `keep`: the longer the members train, the more they overfit,
    and so the less of each should go into the next. Without a budget, the recipe's lengths stay.
    """
    total, keep = planner.budget_epochs, planner.start.chain_keep
    if total is None or keep is None:
        each = total and total / BUDGET_MEMBERS
        return each, each, 1.0
    weight = AUGMENTED_EPOCH if planner.info.augmented else 1
    first, given = total / BUDGET_MEMBERS, planner.settings.train.member_epochs
    if not (has_seednet or given):
        first = max(first, min(FIRST_EPOCHS / weight, FIRST_FRACTION * total))
    later = (total - first) / (BUDGET_MEMBERS - 1)
    length = weight * (given or later)
    planner.method_keep = round(keep ** max(0, length - 1), 2)
    return first, later, round(min(1.0, math.sqrt(length / FULL_RATE_EPOCHS)), 2)


def _link(member: NetworkSpec, epochs: float | None, rate: float) -> NetworkSpec:
    assert member.training
    epochs, rate = round(epochs or member.training.epochs, 9), round(member.training.lr * rate, 12)
    role = "chain" if member.index < UNBRANCHED else "branch"
    return replace(member, role=role, training=replace(member.training, epochs=epochs, lr=rate))
