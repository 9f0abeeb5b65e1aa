"""A run whose networks are trained: calibrate it, score it, and write it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from hatchrun import runfolder
from hatchrun.data.batches import BatchSource
from hatchrun.experiment.evaluate import Evaluator
from hatchrun.experiment.runs import Run
from hatchrun.experiment.shift_scores import Row
from hatchrun.experiment.suspects import find_suspects
from hatchrun.inference import saving
from hatchrun.inference.calibration import (
    Calibration,
    HeldOut,
    HeldOutValues,
    RegressionCalibration,
)
from hatchrun.inference.ensembles import Ensemble
from hatchrun.inference.saving import Manifest
from hatchrun.methods import NetworkSpec
from hatchrun.runfolder import scores
from hatchrun.runfolder.result import NetworkSummary, Result
from hatchrun.utils.checksummed import detached

log = logging.getLogger(__name__)


def finish_run(
    run: Run, evaluator: Evaluator, shift: list[Row], folder: Path | None, keep: bool
) -> Ensemble | None:
    """Returns the ensemble if it is to be kept."""
    task, members = evaluator.task, run.plan.members
    held_out = [_held_out(run, evaluator, part) for part in (task.tuning, task.conformal)]
    distance, draws = evaluator.distance(run), evaluator.draws(run)
    manifest = _manifest(run, evaluator, held_out, distance is not None)
    result = None
    if task.test and task.problem.classifies:
        result = _result(run, evaluator, held_out, shift)
    if folder:
        parts = {"draws": draws, "distance": detached(distance.state_dict()) if distance else {}}
        if task.trunk:
            parts["trunk"] = detached(task.trunk.cut.split(task.trunk.model.state_dict())[0])
        weights = map(evaluator.weights, members)
        saving.write_ensemble(folder / run.name / "ensemble", manifest, weights, parts)
        if result:
            runfolder.write_run(folder / run.name, result)
    if not keep:
        return None
    trunk = (task.trunk.cut, task.trunk.model.to(evaluator.device)) if task.trunk else None
    ensemble = Ensemble(map(evaluator.model, members), manifest, draws, trunk, distance)
    if result:
        measured = scores.evaluate(result)
        ensemble.scores = measured["scores"]
        if not measured["guessing"]["beaten"]:
            log.warning(
                "On the test data, the ensemble is no better than guessing the class shares."
            )
    elif values := _held_out(run, evaluator, task.test):
        errors = values.mean.ravel() - values.targets.ravel()
        ensemble.scores = {
            "rmse": float(np.mean(errors**2) ** 0.5),
            "mae": float(np.abs(errors).mean()),
        }
    return ensemble.to(evaluator.device)


def _held_out(run: Run, evaluator: Evaluator, source: BatchSource) -> Any:
    """None if there is nothing to compare the ensemble's outputs with."""
    if not source:
        return None
    targets = source.targets.numpy()
    if evaluator.problem.classifies:
        outputs = evaluator.outputs(run, source)
        usual = _usual_temperature(run.plan.members[0])
        return HeldOut(outputs.log_probs, targets, outputs.distances, usual)
    distances = evaluator.distances(run, source)
    mean, disagreement = evaluator.estimates(run, source)
    return (
        HeldOutValues(mean, disagreement, targets, distances) if mean.size == targets.size else None
    )


def _manifest(run: Run, evaluator: Evaluator, held_out: list[Any], has_distance: bool) -> Manifest:
    task = evaluator.task
    problem = run.task.problem  # the whole model's, also where the networks are tops
    values = task.manifest | {
        "method": run.settings.method.name,
        "method_options": run.plan.method.options,
        "input_shape": problem.example.shape[1:],
        "input_dtype": str(problem.example.dtype).removeprefix("torch."),
        "output_shape": problem.model_info.output_shape,
        "widths": [member.widths for member in run.plan.members],
        "sampled_head": problem.model_info.head if run.plan.samples else None,
        "share": task.trunk and task.trunk.cut.name,
        "feature_layers": evaluator.feature_layers if has_distance else [],
    }
    if problem.classifies:
        values["calibration"] = Calibration.fit(*held_out).to_json()
    else:
        values |= {
            "calibration": None,
            "regression": RegressionCalibration.fit(*held_out).to_json(),
        }

    def whole(spec: NetworkSpec) -> nn.Module:
        model = evaluator.model(spec)
        if not task.trunk:
            return model
        return task.trunk.cut.join(task.trunk.model.to(evaluator.device), model)

    return Manifest.model_validate(values).with_mark(map(whole, run.plan.members))


def _result(run: Run, evaluator: Evaluator, held_out: list[Any], shift: list[Row]) -> Result:
    settings, plan, task = run.settings, run.plan, evaluator.task
    networks = _networks(run, evaluator)
    multiply_adds = sum(x.multiply_adds for x in networks if x.is_member or x.is_trunk)
    multiply_adds += plan.method.sampling_cost(plan.samples, evaluator.head(run))
    show_images = settings.report.images
    if show_images is None:  # the report gets sent around, and a folder's images are private
        show_images = not settings.task.path
    ood = None
    if run.ood is not None:
        ood = str(settings.ood), evaluator.outputs(run, evaluator.source(run.ood))
    result = Result(
        task=settings.task.name,
        method=settings.method.name,
        recipe=settings.recipe.name,
        ensemble_size=run.size,
        seed=settings.seed,
        settings=run.identity,
        changed=list(run.changed),
        shortened=run.shortened,
        classes=task.classes,
        labels=task.test.targets.numpy(),
        test=evaluator.outputs(run, task.test),
        single_log_probs=evaluator.single(run, task.test),
        networks=networks,
        unit_epochs=run.planner.unit,
        unit_multiply_adds=run.task.problem.model_info.multiply_adds,
        train_images=task.info.train_size,
        prediction_multiply_adds=multiply_adds,
        ece_bins=settings.report.ece_bins,
        coverage=settings.report.coverage,
        tuning=held_out[0],
        conformal=held_out[1],
        test_images=task.splits.test if show_images and task.splits else None,
        shift=shift,
        ood=ood,
        features=evaluator.features(run) if settings.report.tsne else None,
        own_images=not settings.task.dataset,
    )
    if not (task.splits and settings.task.path):
        return result
    suspects, images = find_suspects(run, evaluator.store, task.splits, result)
    return replace(
        result,
        test_paths=task.splits.test.paths,
        train_counts=np.bincount(task.splits.train.labels, minlength=len(task.classes)),
        notes=task.splits.notes,
        left_out=task.splits.left_out,
        suspects=suspects,
        suspect_images=images if show_images else None,
    )


def _networks(run: Run, evaluator: Evaluator) -> list[NetworkSummary]:
    summaries = []
    for name, spec in run.plan.networks.items():
        is_member, record = spec in run.plan.members, evaluator.record(spec)
        existed = spec.training is None or (run.plan.existed and not is_member)
        measured = {k: x for k, x in vars(record).items() if k not in ("execution", "trunk")}
        summaries.append(
            NetworkSummary(name, spec.key, is_member, existed, spec.widths, **measured)
        )
    if trunk := evaluator.record(run.plan.members[0]).trunk:
        whole, top = run.task.problem.model_info, evaluator.problem.model_info
        passes = summaries[-1].epochs if run.planner.info.per_batch else 1
        sizes = whole.parameters - top.parameters, whole.multiply_adds - top.multiply_adds
        # A forward pass is a third of an epoch's work.
        cost = passes / 3, trunk["seconds"]
        summaries.append(
            NetworkSummary("trunk", trunk["digest"], False, False, {}, *cost, *sizes, [], True)
        )
    return summaries


def _usual_temperature(member: NetworkSpec) -> float:
    """A pretrained model grows overconfident as it is tuned, which a few images cannot show."""
    if member.lineage[0].role != "probe" or member.training is None:
        return 1.0
    return min(2.4, max(1.0, round(0.72 * member.training.epochs**0.5, 1)))
