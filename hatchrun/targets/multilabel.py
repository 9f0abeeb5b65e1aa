"""Each sample has any number of labels, or a mask: every output is a separate yes or no."""

import torch

from hatchrun.targets.regression import Regression


class MultiLabel(Regression):
    """The members give probabilities, which are pooled and calibrated as a regression's values."""

    loss = staticmethod(torch.nn.functional.binary_cross_entropy_with_logits)
