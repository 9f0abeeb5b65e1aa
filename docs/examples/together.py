import torch

from hatchrun.methods import Method


class MutualLearning(Method):
    """Members that learn from the labels and from each other (Zhang et al. 2018)."""

    def plan(self, planner):
        return planner.together([planner.independent(i) for i in range(planner.size)], self)

    def loss(self, networks, loss, x, y):
        logits = torch.stack([network(x) for network in networks])  # [members, batch, classes]
        consensus = logits.softmax(2).mean(0).detach()
        return sum(loss(each, y) + loss(each, consensus) for each in logits) / 2
