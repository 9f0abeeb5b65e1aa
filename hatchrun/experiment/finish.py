"""A run whose networks are trained: calibrate it, score it, and write it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from hatchrun import runfolder
from hatchrun.calibration.classes import (
    Calibration,
    HeldOut,
    HeldOutValues,
    RegressionCalibration,
)
from hatchrun.data.batches import BatchSource
from hatchrun.experiment.evaluate import Evaluator
from hatchrun.experiment.runs import Run
from hatchrun.experiment.shift_scores import Row
from hatchrun.experiment.suspects import find_suspects
from hatchrun.inference import saving
from hatchrun.inference.ensembles import Ensemble
from hatchrun.inference.saving import USER_METHOD, Manifest
from hatchrun.methods import NetworkSpec
from hatchrun.methods.spec import NO_OPTIMIZER
from hatchrun.runfolder import scores
from hatchrun.runfolder.result import NetworkSummary, Result
from hatchrun.settings import is_user_method

log = logging.getLogger(__name__)


HELD_OUT = ("tuning", "conformal")


def finish_run(
    run: Run, evaluator: Evaluator, shift: list[Row], folder: Path | None, keep: bool
) -> Ensemble | None:
    """Returns the ensemble if it is to be kept."""
    task, held_out = evaluator.task, held_out_of(run, evaluator)
    manifest, result = manifest_of(run, evaluator, held_out), None
    if task.test and task.problem.classifies:
        result = with_findings(run, evaluator, result_of(run, evaluator, held_out, shift))
    if folder and manifest.needs_code:
        ensemble_of(run, evaluator, manifest).save(folder / run.name / "ensemble")
    elif folder:  # without building the networks
        distance = evaluator.distance(run)
        parts = {
            "draws": evaluator.draws(run),
            "distance": distance.state_dict() if distance else {},
        }
        if task.trunk:
            parts["trunk"] = task.trunk.cut.split(task.trunk.model.state_dict())[0]
        weights = map(evaluator.weights, run.plan.members)
        saving.write_ensemble(folder / run.name / "ensemble", manifest, weights, parts)
    if folder and result:
        runfolder.write_run(folder / run.name, result)
    if not keep:
        return None
    ensemble = ensemble_of(run, evaluator, manifest)
    if result:
        ensemble.scores = scores_of(result)
    elif values := _held_out(run, evaluator, task.test):
        errors = values.mean.ravel() - values.targets.ravel()
        ensemble.scores = {
            "rmse": float(np.mean(errors**2) ** 0.5),
            "mae": float(np.abs(errors).mean()),
        }
    return ensemble


def ensemble_of(run: Run, evaluator: Evaluator, manifest: Manifest) -> Ensemble:
    shared, networks = evaluator.task.trunk, map(evaluator.model, run.plan.members)
    trunk = (shared.cut, shared.model.to(evaluator.device)) if shared else None
    parts = evaluator.draws(run), trunk, evaluator.distance(run)
    return Ensemble(networks, manifest, *parts, run.plan.method).to(evaluator.device)


def scores_of(result: Result) -> dict[str, float]:
    measured = scores.evaluate(result)
    if not measured["guessing"]["beaten"]:
        log.warning("On the test data, the ensemble is no better than guessing the class shares.")
    return measured["scores"]


def held_out_of(run: Run, evaluator: Evaluator) -> list[Any]:
    return [_held_out(run, evaluator, getattr(evaluator.task, name)) for name in HELD_OUT]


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


def manifest_of(run: Run, evaluator: Evaluator, held_out: list[Any]) -> Manifest:
    task, method, name = evaluator.task, run.plan.method, run.settings.method.name
    problem = run.task.problem  # the whole model's, also where the networks are tops
    head = problem.model_info.head
    values = task.manifest | {
        "method": f"{USER_METHOD}{run.method_name}" if is_user_method(name) else name,
        "needs_code": bool(method.source) and method.overrides("build", "body", "member_outputs"),
        "method_options": method.options,
        "input_shape": problem.example.shape[1:],
        "input_dtype": str(problem.example.dtype).removeprefix("torch."),
        "output_shape": problem.model_info.output_shape,
        "widths": [member.widths for member in run.plan.members],
        "sampled_head": head if run.plan.samples or method.overrides("build") else None,
        "share": task.trunk and task.trunk.cut.name,
        "feature_layers": evaluator.feature_layers,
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


def result_of(run: Run, evaluator: Evaluator, held_out: list[Any], shift: list[Row]) -> Result:
    settings, plan, task = run.settings, run.plan, evaluator.task
    networks = _networks(run, evaluator)
    multiply_adds = sum(x.multiply_adds for x in networks if x.is_member or x.is_trunk)
    multiply_adds += plan.method.sampling_cost(plan.samples, evaluator.head(run), multiply_adds)
    show_images = settings.report.images
    if show_images is None:  # the report gets sent around, and a folder's images are private
        show_images = not settings.task.path
    ood = None
    if run.ood is not None:
        ood = str(settings.ood), evaluator.outputs(run, evaluator.source(run.ood))
    return Result(
        task=settings.task.name,
        method=run.method_name,
        recipe=settings.recipe.name,
        ensemble_size=run.size,
        seed=settings.seed,
        settings=run.identity,
        changed=list(run.changed),
        defaults=run.defaults,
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


def with_findings(run: Run, evaluator: Evaluator, result: Result) -> Result:
    """With what the owner of a folder wants to know of its images."""
    task = evaluator.task
    if not (task.splits and run.settings.task.path):
        return result
    suspects, images = find_suspects(run, evaluator.store, task.splits, result)
    return replace(
        result,
        test_paths=task.splits.test.paths,
        train_counts=np.bincount(task.splits.train.labels, minlength=len(task.classes)),
        notes=task.splits.notes,
        left_out=task.splits.left_out,
        suspects=suspects,
        suspect_images=images if result.test_images is not None else None,
    )


def _networks(run: Run, evaluator: Evaluator) -> list[NetworkSummary]:
    summaries = []
    for name, spec in run.plan.networks.items():
        is_member, record = spec in run.plan.members, evaluator.record(spec)
        existed = spec.training is None or (run.plan.existed and not (is_member or spec.parent))
        measured = {k: x for k, x in vars(record).items() if k not in ("execution", "trunk")}
        measured["is_single"] = spec == run.plan.single
        summaries.append(
            NetworkSummary(name, spec.key, is_member, existed, spec.widths, **measured)
        )
    if trunk := evaluator.record(run.plan.members[0]).trunk:
        whole, top = run.task.problem.model_info, evaluator.problem.model_info
        epochs = [evaluator.record(x).epochs for x in run.plan.members[-1].lineage[1:]]
        passes = sum(epochs) if run.planner.info.per_batch else 1
        sizes = whole.parameters - top.parameters, whole.multiply_adds - top.multiply_adds
        # A forward pass is a third of an epoch's work.
        cost = passes / 3, trunk["seconds"]
        summaries.append(
            NetworkSummary("trunk", trunk["digest"], False, False, {}, *cost, *sizes, [], True)
        )
    return summaries


def _usual_temperature(member: NetworkSpec) -> float:
    """A pretrained model grows overconfident as it is tuned, which a few images cannot show."""
    trainings = [spec.training for spec in member.lineage[1:] if spec.training]
    trained = [each for each in trainings if each.optimizer != NO_OPTIMIZER]
    if member.lineage[0].role != "probe" or not trained:
        return 1.0
    return min(2.4, max(1.0, round(0.72 * trained[-1].epochs ** 0.5, 1)))
