from dataclasses import replace

import torch

from hatchrun.methods import Method, Plan


class Distilled(Method):
    """One network that learns a Deep Ensemble's probabilities (Hinton et al. 2015)."""

    def plan(self, planner):
        teachers = [planner.independent(i) for i in range(planner.size)]
        return Plan([replace(planner.independent(0), role="student", teachers=teachers)])

    def loss(self, network, loss, x, y):
        probs = torch.stack([teacher(x).softmax(1) for teacher in self.teachers]).mean(0)
        return loss(network(x), probs)
