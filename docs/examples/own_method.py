from torch import randn_like

from hatchrun.methods import Method, Plan


class NoisyInputs(Method):
    """Independent networks, each trained on inputs with Gaussian noise."""

    settings = {"sigma": 0.1}  # method.sigma, and its default

    def plan(self, planner):
        return Plan([planner.independent(index) for index in range(planner.size)])

    def loss(self, network, loss, x, y):
        return loss(network(x + self.options["sigma"] * randn_like(x)), y)
