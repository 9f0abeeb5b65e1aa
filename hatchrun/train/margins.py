"""Margins: a label's probability minus the best other class's.

A wrong label's is often negative.
"""

import torch
from torch import Tensor

from hatchrun.utils.checksummed import Tensors

MARGINS = "margins"  # the name under which the store holds them


class TrainingMargins:
    """Each sample's mean margin over training (after Pleiss et al. 2020).

    A network learns a wrong label late. So the mean margin reveals such a label even if the trained
    network has memorised it.
    """

    def __init__(self, samples: int, device: torch.device) -> None:
        self.state = {
            "margins.total": torch.zeros(samples, device=device),
            "margins.count": torch.zeros(samples, device=device),
            "margins.other": torch.zeros(samples, dtype=torch.int64, device=device),
        }

    def add(self, rows: Tensor, logits: Tensor, labels: Tensor) -> None:
        total, count, other = self.state.values()
        probs = logits.float().softmax(1)
        best, other[rows] = probs.scatter(1, labels[:, None], -1.0).max(1)
        total[rows] += probs.gather(1, labels[:, None])[:, 0] - best
        count[rows] += 1

    def result(self) -> Tensors:
        """A sample that training never reached has the margin NaN."""
        total, count, other = (values.cpu() for values in self.state.values())
        return {"margin": total / count, "other": other}
