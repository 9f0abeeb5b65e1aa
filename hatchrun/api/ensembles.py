"""`Ensemble`, which the library returns, and `load`."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from hatchrun.inference.loading import load_predictor
from hatchrun.inference.predictor import Predictor
from hatchrun.utils.errors import HatchrunError

if TYPE_CHECKING:  # these are imported when they are used, so that `load` does without them
    from hatchrun.after_training.examine import NewInputs
    from hatchrun.after_training.explain import Explanation
    from hatchrun.after_training.pick import Pick

log = logging.getLogger(__name__)

type Folder = str | os.PathLike[str] | None


class Ensemble(Predictor):
    """Trained members and their calibration, as `fit`, `hatch` and `load` return them.

    Attributes:
        members: The networks.
        classes: Your own class or label for each column of `probs`.
        scores: On `test_data`, if there was any. They are not saved.
    """

    scores: dict[str, float]

    @classmethod
    def of(cls, predictor: Predictor, scores: dict[str, float] | None = None) -> Self:
        ensemble = cls(predictor.parts, predictor.target, predictor.seen)
        ensemble.scores = scores or {}
        for part in ensemble.parts:
            for network in part.members if part.method.overrides("member_outputs") else []:
                # `from_members` reads this, since it would take the network for one member.
                vars(network)["hatchrun_holds_members"] = part.manifest.method
        return ensemble

    def evaluate(
        self,
        x: Any,
        labels: Any = None,
        *,
        against: Ensemble | None = None,
        max_error: float | None = None,
        coverage: float | None = None,
        label_column: str | None = None,
        output_dir: Folder = None,
        show_images: bool = False,
        data_dir: Folder = None,
    ) -> dict[str, Any]:
        """Say whether new inputs have drifted and, with labels, how the ensemble does on them.

        It returns the contents of `evaluation.json`, such as `seen`, `drift`, `acc` and `nll`.

        Args:
            x: Any inputs that `predict` takes. Those that the ensemble has seen are left out.
            labels: A sheet's path, or a label for each input. Class folders, a Dataset's samples
                and an (x, y) pair need none.
            against: Another ensemble, to compare this one with.
            max_error: The promised error rate to check. By default, five usual ones are.
            coverage: At which sets or intervals are scored. By default 0.9.
            label_column: The sheet's column, if that is unclear.
            output_dir: A new folder for the report.
            show_images: Show the mistakes' pictures there.
            data_dir: Has the cache of the trunk's outputs. By default, that of training.
        """
        from hatchrun.after_training.evaluate import evaluate

        if not (against is None or isinstance(against, Predictor)):
            raise HatchrunError("against must be an ensemble, as hatchrun.load returns it.")
        found, _ = evaluate(
            self,
            *self._labelled(x, labels, data_dir),
            label_column=label_column,
            against=against,
            max_error=max_error,
            coverage=coverage,
            output_dir=output_dir,
            show_images=show_images,
        )
        for note in found["notes"]:
            log.warning(note)
        return found

    def calibrate(
        self,
        x: Any,
        labels: Any = None,
        *,
        label_column: str | None = None,
        output_dir: Folder = None,
        data_dir: Folder = None,
    ) -> Ensemble:
        """A new ensemble with the same members, calibrated on these inputs alone.

        This one is not changed. With `output_dir`, the new one is saved there. The other arguments
        are as for `evaluate`.
        """
        from hatchrun.after_training.calibrate import calibrate

        given = self._labelled(x, labels, data_dir)
        calibrated, sentences = calibrate(self, *given, label_column, output_dir)
        log.info(" ".join(sentences))
        return Ensemble.of(calibrated)

    def explain(
        self,
        x: Any,
        *,
        output_dir: Folder = None,
        training_images: Folder = None,
        data_dir: Folder = None,
    ) -> Explanation:
        """For each image: `heatmaps`, the members' `votes`, and its `neighbours` in training.

        Args:
            x: Any images that `predict` takes.
            output_dir: A new folder for the page and the maps.
            training_images: Their folder, if it has moved since training.
            data_dir: As for `evaluate`.
        """
        from hatchrun.after_training.explain import explain

        return explain(self, _new_inputs(x, data_dir), output_dir, training_images)

    def pick(self, x: Any, count: int = 100, *, data_dir: Folder = None) -> list[Pick]:
        """The inputs that are most worth labelling, the best first.

        Each has its `index`, its `file` and a `suggested_label`. Copies are skipped, and so is what
        the ensemble was trained, calibrated or tested on.
        """
        from hatchrun.after_training.pick import pick

        return pick(self, _new_inputs(x, data_dir), count)

    def _labelled(self, x: Any, labels: Any, data_dir: Folder) -> tuple[NewInputs, Any]:
        """A pair is inputs and their labels, as in `fit`, unless it is a model's two inputs."""
        inputs = len(self.manifest.adapter.inputs) if self.manifest.adapter else 1
        is_pair = isinstance(x, tuple) and len(x) == 2 and labels is None
        if is_pair and hasattr(x[1], "__len__") and not isinstance(x[1], str | bytes):
            x, labels = x if inputs != 2 or isinstance(x[0], tuple | dict) else (x, None)
        return _new_inputs(x, data_dir), labels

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


def _new_inputs(x: Any, data_dir: Folder) -> NewInputs:
    from hatchrun.after_training.examine import NewInputs

    return NewInputs.of(x, Path(data_dir).expanduser() if data_dir else None)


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
