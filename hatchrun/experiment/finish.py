"""A run whose networks are trained: calibrate it, score it and write it, once."""

import logging
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from hatchrun import runfolder
from hatchrun.calibration.outputs import Outputs
from hatchrun.experiment.evaluate import TrainedPart, out_of_fold, pooled_outputs
from hatchrun.experiment.output.output_dir import ENSEMBLE
from hatchrun.experiment.results import result_of
from hatchrun.experiment.runs import Run
from hatchrun.experiment.seen import seen_by
from hatchrun.inference.manifest import USER_METHOD, Manifest
from hatchrun.inference.parts import Part
from hatchrun.inference.predictor import Predictor
from hatchrun.runfolder import scores
from hatchrun.settings import is_user_method

log = logging.getLogger(__name__)


def finish_run(
    run: Run, parts: Sequence[TrainedPart], shift: list[dict[str, Any]], folder: Path | None
) -> tuple[Predictor, dict[str, float]]:
    """The ensemble and its test scores. With a `folder`, both are also written there."""
    task = parts[0].task

    def outputs(split: str) -> Outputs | None:
        """None if there are no samples, or no targets that the outputs can be compared with."""
        source, size = getattr(task, split), task.problem.model_info.output_size
        if not source or not (task.target.classifies or source.targets[0].numel() == size):
            return None
        return pooled_outputs(parts, attrgetter(split))._replace(clusters=task.clusters[split])

    tuning, conformal, test = map(outputs, ("tuning", "conformal", "test"))
    folds = out_of_fold(parts[0])
    target = task.target.calibrated(tuning, conformal, folds)
    held_out = {"tuning": tuning, "conformal": conformal}
    seen = seen_by(run, parts[0], target, held_out, folds)
    ensemble = Predictor([_built(run, part, part is parts[0]) for part in parts], target, seen)
    if folder:
        ensemble.save(folder / run.name / ENSEMBLE)
    if not test:
        return ensemble, {}
    result = result_of(run, parts, target, (tuning, conformal, folds, test), shift)
    measured = scores.evaluate(result)
    if folder:
        runfolder.write_run(folder / run.name, result, measured)
    elif not measured["guessing"]["beaten"]:  # which a report would say
        log.warning("On the test data, the ensemble is no better than one answer for all.")
    return ensemble, measured["scores"]


def _built(run: Run, part: TrainedPart, measures_distance: bool) -> Part:
    task, plan, name = part.task, part.plan, run.settings.method.name
    method, head = plan.method, task.whole.problem.model_info.head
    manifest = Manifest(
        **dict(task.manifest),
        method=f"{USER_METHOD}{run.method_name}" if is_user_method(name) else name,
        method_options=method.options,
        needs_code=bool(method.source) and method.overrides("build", "body", "member_outputs"),
        widths=[member.widths for member in plan.members],
        sampled_head=head if plan.samples or method.overrides("build") else None,
        feature_layers=part.feature_layers if measures_distance else [],
    )
    networks = [part.model(member) for member in plan.members]
    distance = part.distance() if measures_distance else None
    return Part(networks, manifest, method, part.draws, task.trunk, distance)
