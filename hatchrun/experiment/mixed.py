"""A run with `method.models`: the results of a run for each architecture, pooled."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from hatchrun import runfolder
from hatchrun.calibration.classes import Calibration, HeldOut
from hatchrun.experiment import finish
from hatchrun.experiment.evaluate import Evaluator, pooled
from hatchrun.experiment.runs import Run
from hatchrun.experiment.shift_scores import Row
from hatchrun.inference.ensembles import Ensemble
from hatchrun.inference.mixed import MixedEnsemble, in_turn
from hatchrun.runfolder.result import NetworkSummary, Result


def finish_mixed(
    run: Run, evaluators: Sequence[Evaluator], shift: list[Row], folder: Path | None, keep: bool
) -> Ensemble | None:
    """As `finish_run`, with an evaluator for each of the run's parts."""
    parts = list(zip(run.parts, evaluators, strict=True))
    own = [finish.held_out_of(*part) for part in parts]
    ensembles = [
        finish.ensemble_of(*part, finish.manifest_of(*part, held_out))
        for part, held_out in zip(parts, own, strict=True)
    ]
    held_out = [
        _held_out(parts, name, each) for name, *each in zip(finish.HELD_OUT, *own, strict=True)
    ]
    first = ensembles[0].manifest
    assert first.geometry
    changes = {
        "mixed": len(parts),
        "widths": [member.widths for member in run.plan.members],
        "input_shape": [first.geometry.channels, first.geometry.size, first.geometry.size],
        "calibration": Calibration.fit(*held_out).to_json(),
        "mark": None,
    }
    ensemble = MixedEnsemble(ensembles, first.model_copy(update=changes))
    results = [finish.result_of(*part, each, []) for part, each in zip(parts, own, strict=True)]
    result = finish.with_findings(run, evaluators[0], _result(run, results, held_out, shift))
    if folder:
        ensemble.save(folder / run.name / "ensemble")
        runfolder.write_run(folder / run.name, result)
    if keep:
        ensemble.scores = finish.scores_of(result)
    return ensemble if keep else None


def _held_out(parts: list[tuple[Run, Evaluator]], name: str, own: list[HeldOut]) -> HeldOut | None:
    if own[0] is None:
        return None
    outputs = pooled([each.outputs(run, getattr(each.task, name)) for run, each in parts])
    usual = fmean(each.usual_temperature for each in own)
    return own[0]._replace(log_probs=outputs.log_probs, usual_temperature=usual)


def _result(
    run: Run, results: list[Result], held_out: list[HeldOut | None], shift: list[Row]
) -> Result:
    """The first architecture gives the single network and the unit of cost."""
    first, names = results[0], {spec.key: name for name, spec in run.plan.networks.items()}

    def renamed(network: NetworkSummary, part: int) -> NetworkSummary:
        return replace(network, name=names.get(network.key, f"{network.name} {part}"))

    return replace(
        first,
        ensemble_size=run.size,
        settings=run.identity,
        changed=list(run.changed),
        defaults=run.defaults,
        test=pooled([result.test for result in results]),
        networks=[renamed(x, i) for i, result in enumerate(results, 1) for x in result.networks],
        prediction_multiply_adds=sum(result.prediction_multiply_adds for result in results),
        tuning=held_out[0],
        conformal=held_out[1],
        shift=shift,
        ood=first.ood and (first.ood[0], pooled([x.ood[1] for x in results if x.ood])),
        features=first.features and in_turn(result.features or [] for result in results),
    )
