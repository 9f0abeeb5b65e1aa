"""Networks that are trained independently (Lakshminarayanan et al. 2017)."""

from hatchrun.methods import Method, Plan, Planner


class DeepEnsemble(Method):
    name = "deep_ens"
    cross_fits = True

    def plan(self, planner: Planner) -> Plan:
        return Plan([planner.independent(index) for index in range(planner.size)])
