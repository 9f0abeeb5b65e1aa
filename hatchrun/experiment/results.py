"""What a run's folder is written from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hatchrun.experiment.evaluate import TrainedPart, pooled_outputs
from hatchrun.experiment.runs import Run
from hatchrun.experiment.suspects import find_suspects
from hatchrun.inference.parts import in_turn
from hatchrun.runfolder.result import NetworkSummary, Result
from hatchrun.targets import Target


def result_of(
    run: Run,
    parts: Sequence[TrainedPart],
    target: Target,
    outputs: tuple[Any, Any, Any, Any],
    shift: list[dict[str, Any]],
) -> Result:
    """`outputs` are those on the tuning, the conformal, the out-of-fold and the test samples."""
    settings, first, splits = run.settings, parts[0], run.task.splits
    networks = [x for i, part in enumerate(parts, 1) for x in _networks(run, part, i)]
    multiply_adds = sum(x.multiply_adds for x in networks if x.is_member or x.is_trunk)
    multiply_adds += first.plan.method.sampling_cost(first.plan.samples, first.head, multiply_adds)
    show_images = settings.report.images
    if show_images is None:  # the report gets sent around, and a folder's images are private
        show_images = not settings.task.path
    ood = None
    if (images := run.ood) is not None:
        ood = str(settings.ood), pooled_outputs(parts, lambda task: task.source(images))
    result = Result(
        task=settings.task.name,
        method=run.method_name,
        recipe=settings.recipe.name,
        ensemble_size=run.size,
        seed=settings.seed,
        settings=run.identity,
        changed=list(run.changed),
        defaults=run.defaults,
        shortened=run.shortened,
        classes=run.task.classes,
        tuning=outputs[0],
        conformal=outputs[1],
        out_of_fold=outputs[2],
        test=outputs[3],
        target=target,
        single=first.single(first.task.test),
        networks=networks,
        unit_epochs=run.planner.unit,
        unit_multiply_adds=run.task.problem.model_info.multiply_adds,
        train_images=run.task.info.train_size,
        prediction_multiply_adds=multiply_adds,
        ece_bins=settings.report.ece_bins,
        coverage=settings.report.coverage,
        test_images=splits.test if show_images and splits else None,
        shift=shift,
        ood=ood,
        features=in_turn(part.features() for part in parts) if settings.report.tsne else None,
        own_images=not settings.task.dataset,
    )
    if not (splits and settings.task.path):
        return result
    suspects, pictures = find_suspects(run, parts, splits, result)
    has = (target.has(splits.train.targets, k) for k in range(len(result.classes)))
    return replace(
        result,
        test_paths=splits.test.paths,
        train_counts=[int(each.sum()) for each in has],
        notes=splits.notes + (splits.private_notes if show_images else []),
        left_out=splits.left_out,
        masked_paths={} if show_images else splits.masked_paths,
        split=splits.record,
        checked=splits.checked,
        suspects=suspects,
        suspect_images=pictures if show_images else None,
    )


def _networks(run: Run, part: TrainedPart, number: int) -> list[NetworkSummary]:
    """Of the part with this number, under the names that they have in the whole run."""
    plan, names = part.plan, {spec.key: name for name, spec in run.plan.networks.items()}
    summaries = []
    for spec in plan.networks.values():
        is_member, record = spec in plan.members, part.store.record(spec)
        assert record
        existed = spec.training is None or (plan.existed and not (is_member or spec.parent))
        measured = record.model_dump(exclude={"execution", "inputs"})
        about = names[spec.key], part.store.key_of(spec), is_member, existed, spec.widths
        summaries.append(NetworkSummary(*about, **measured, is_single=spec == plan.single))
    suffix = f" {number}" if len(run.parts) > 1 else ""
    overhead = part.task.overhead(plan, part.store)
    return summaries + [replace(each, name=each.name + suffix) for each in overhead]
