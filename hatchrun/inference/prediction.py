"""What `Ensemble.predict` returns."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Prediction:
    """Of a classifier, on the CPU. Entropy and mutual information are in nats."""

    probs: Tensor  # [N, K]
    entropy: Tensor  # [N]: all of the uncertainty
    mutual_information: Tensor  # [N]: the part of it that is the members' disagreement
    sets: Tensor | None = None  # [N, K] of bool, if a coverage was asked for
    # How far each input lies from the training set, and whether that is further than 95 % of the
    # held-out inputs. None in format 1, or if nothing was held out.
    distance: Tensor | None = None
    unfamiliar: Tensor | None = None
    decision: np.ndarray | None = None  # [N] of "accept", "review" or "unfamiliar", given max_error

    @property
    def label(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def confidence(self) -> Tensor:
        return self.probs.amax(-1)


@dataclass(frozen=True)
class Estimate:
    """Of a regression, on the CPU. All but the last two are shaped like the model's output."""

    mean: Tensor
    variance: Tensor  # all of the uncertainty, the data's own noise included
    disagreement: Tensor  # the part of it that is between the members
    lower: Tensor | None = None  # with `upper`, if a coverage was asked for
    upper: Tensor | None = None
    distance: Tensor | None = None  # as for a classifier
    unfamiliar: Tensor | None = None
