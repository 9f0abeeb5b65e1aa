"""`Ensemble`, which the library returns, and `load`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from hatchrun.inference.loading import load_predictor
from hatchrun.inference.predictor import Predictor


class Ensemble(Predictor):
    """Trained members and their calibration, as `fit`, `hatch` and `load` return them.

    Attributes:
        members: The networks.
        classes: Of a classifier: your own label for each column of `probs`.
        scores: On `test_data`, if there was any. They are not saved.
    """

    scores: dict[str, float]

    @classmethod
    def of(cls, predictor: Predictor, scores: dict[str, float] | None = None) -> Self:
        ensemble = cls(predictor.parts, predictor.target)
        ensemble.scores = scores or {}
        for part in ensemble.parts:
            for network in part.members if part.method.overrides("member_outputs") else []:
                # `from_members` reads this, since it would take the network for one member.
                vars(network)["hatchrun_holds_members"] = part.manifest.method
        return ensemble

    @staticmethod
    def from_members(
        models: Iterable[nn.Module],
        validation_data: Any,
        train_data: Any = None,
        device: str | torch.device = "auto",
        groups: Any = None,
    ) -> Ensemble:
        """Calibrate networks that were trained elsewhere, as one ensemble. Nothing is trained.

        Args:
            models: They are copied, and may differ in anything but their inputs and outputs.
            validation_data: A Dataset or an (x, y) pair that none of them was trained on.
            train_data: What `unfamiliar` compares inputs with. By default, the validation data.
            device: "auto", "cpu", "cuda" or "cuda:N".
            groups: The patient, site or video of each validation sample, or a dict as for `fit`.

        Example:
            >>> x = torch.randn(200, 4)
            >>> len(Ensemble.from_members([nn.Linear(4, 2), nn.Linear(4, 2)], (x, x[:, 0] > 0)))
            2
        """
        from hatchrun.experiment.from_members import from_members  # `load` does without these
        from hatchrun.train.parallel.device_worker import restoring_process_state

        with restoring_process_state():
            return Ensemble.of(from_members(models, validation_data, train_data, device, groups))


def load(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module] | None = None,
    device: str | torch.device = "cpu",
    method: str | None = None,
) -> Ensemble:
    """Open a saved ensemble. Nothing is unpickled, and no code that it names is run.

    Args:
        path: The folder that `Ensemble.save` or the command line wrote.
        model: For a custom class, an instance as it was before widening. It is not changed.
            For an ensemble from `from_members`, one for each member if they differ. For one from
            `method.models`, one for each custom class.
        device: "cpu", "cuda", "cuda:N" or "auto".
        method: Your own method as "file.py:Class", if it changes the networks or their outputs.

    Example:
        >>> ensemble = hatchrun.load("my_ensemble")  # doctest: +SKIP
    """
    return Ensemble.of(load_predictor(Path(path).expanduser(), model, device, method))
