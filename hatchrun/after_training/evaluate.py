"""Is an ensemble still right? Drift, scores and promises on new inputs."""

from pathlib import Path
from typing import Any

import numpy as np

from hatchrun.after_training import destination
from hatchrun.after_training.compare import check_comparable, compare
from hatchrun.after_training.drift import Drift, find_drift, shares_of
from hatchrun.after_training.examine import Examined, NewInputs, examine, record_of
from hatchrun.after_training.label_sources import read_truth
from hatchrun.after_training.truth import Truth
from hatchrun.calibration.outputs import Outputs
from hatchrun.clusters import cluster_count
from hatchrun.data.folder.groups import masked_paths
from hatchrun.data.images.decode import read_image
from hatchrun.inference.predictor import Predictor
from hatchrun.inference.seen import SEEN, Sample
from hatchrun.report import evaluation as page
from hatchrun.runfolder.findings import MAX_ERRORS, Findings, findings_of
from hatchrun.runfolder.result import Scored
from hatchrun.runfolder.writers import write_csv
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import write_json
from hatchrun.utils.text import counted

COVERAGE = 0.9  # at which sets and intervals are scored by default


def evaluate(
    ensemble: Predictor,
    given: NewInputs,
    labels: Any = None,
    *,
    label_column: str | None = None,
    against: Predictor | None = None,
    max_error: float | None = None,
    coverage: float | None = None,
    output_dir: Any = None,
    show_images: bool = False,
) -> tuple[dict[str, Any], str]:
    """The contents of evaluation.json, and a summary for the terminal."""
    seen, folder, target = record_of(ensemble), destination.new_folder(output_dir), ensemble.target
    ensemble.check(coverage, max_error)
    truth, their_truth = read_truth(ensemble, given, labels, label_column), None
    if against:
        check_comparable(ensemble, against)
        their_truth = truth and read_truth(against, given, labels, label_column)

    everything = examine(ensemble, given)
    if truth:
        truth.check_count(everything, given)
    is_seen = seen.uses(everything.traits) == SEEN
    if is_seen.all():
        raise HatchrunError(
            f"The ensemble was trained or calibrated on all of these {counted(len(is_seen))}, so "
            "they cannot show how it does. Give it new ones."
        )
    new = everything.take(~is_seen)
    known = truth and truth.of(new)
    outputs = new.outputs._replace(
        clusters=new.clusters(new.copies(), known.groups if known else None)
    )
    labelled = known and _labelled(outputs, known)
    sample = new.sample(labelled if known and labelled and known.known.all() else outputs)
    drift = find_drift(seen.held_out, sample)

    found: dict[str, Any] = {"images": len(is_seen), "seen": int(is_seen.sum())}
    found |= {"kind": target.name, "calibrated": seen.held_out is not None}
    found |= {"groups": cluster_count(outputs.clusters, len(new.rows))}
    found |= _drift(ensemble, drift, seen.held_out, sample)
    prediction = target.predicted(outputs, max_error=max_error)
    if prediction.unfamiliar is not None:
        found["unfamiliar"] = float(prediction.unfamiliar.double().mean())
    if max_error is not None:
        found |= {
            "max_error": max_error,
            "accepted": float(np.mean(prediction.decision == "accept")),
        }
    findings, scored = None, new
    if known and labelled:
        scored = new.take(known.known)
        paths = scored.paths if show_images else _without_group_names(scored, known)
        judged = Scored(
            target=target,
            classes=ensemble.names,
            test=labelled,
            coverage=coverage or COVERAGE,
            test_paths=paths if ensemble.has_columns else None,
        )
        findings = findings_of(judged, [max_error] if max_error else MAX_ERRORS)
        found |= _scores(findings, max_error)
    if against:
        found["against"] = compare(new, outputs, against, given, truth, their_truth)
    found["notes"] = _notes(ensemble, truth, len(new.rows) - found.get("labelled", 0))

    if folder:
        pictures = _mistakes(scored, given, findings) if show_images and findings else {}
        with destination.filling(folder) as draft:
            write_json(draft / "evaluation.json", found)
            (draft / "report.html").write_bytes(page.render(found, findings, pictures))
            if ensemble.has_columns:
                _write_predictions(draft, everything, is_seen, truth, coverage, max_error)
    return found, page.summary(found, findings)


def _labelled(outputs: Outputs, truth: Truth) -> Outputs | None:
    return outputs._replace(targets=truth.values).take(truth.known) if truth.known.any() else None


def _without_group_names(examined: Examined, truth: Truth) -> list[str]:
    """The paths for a page that shows no images, and so may be passed on."""
    in_sheet = [truth.group_names[row] for row in examined.rows] if truth.group_names else []
    names = in_sheet if any(in_sheet) else examined.groups.tolist()
    masked = masked_paths(examined.paths, names)
    return [masked.get(path, path) for path in examined.paths]


def _drift(
    ensemble: Predictor, drift: Drift | None, held_out: Sample | None, new: Sample
) -> dict[str, Any]:
    if drift is None or held_out is None:
        return dict.fromkeys(("drift", "drift_p_value", "shares_changed", "shares_p_value"))
    before, now = (each.mean(0).tolist() for each in shares_of(held_out, new))
    names = ensemble.names or [f"value {k + 1}" if now[1:] else "value" for k in range(len(now))]
    return {
        "drift": drift.has_drifted,
        "drift_p_value": drift.p_value,
        "shares_changed": drift.has_other_shares,
        "shares_p_value": drift.shares_p_value,
        "changes": [change._asdict() for change in drift.changes],
        "shares": [
            {"label": name, "held_out": old, "new": share}
            for name, old, share in zip(names, before, now, strict=False)
        ],
    }


def _scores(findings: Findings, max_error: float | None) -> dict[str, Any]:
    scores = {key: x for key, x in findings.scores.items() if key != "unfamiliar"}
    promises = [
        {key: rule[key] for key in ("max_error", "accepted", "wrong")}
        | {"interval": rule.get("error_interval")}
        | {"held": rule["error_interval"][0] <= rule["max_error"] if rule["accepted"] else None}
        for rule in findings.acceptance
        if not rule["too_few"]
    ]
    found = {"labelled": findings.test_images, **scores, "promises": promises}
    return found | ({"promise_held": promises[0]["held"]} if max_error else {})


def _notes(ensemble: Predictor, truth: Truth | None, unlabelled: int) -> list[str]:
    notes = list(truth.notes) if truth else []
    if truth and unlabelled:
        notes.append(f"Without a usable label, {counted(unlabelled)} count only towards drift.")
    if not record_of(ensemble).origin.is_complete:
        notes.append(
            "The members learnt from data that hatchrun cannot recognise, such as a checkpoint's, "
            "or augmented or padded samples. Make sure that none of it is among these inputs."
        )
    return notes


def _mistakes(scored: Examined, given: NewInputs, findings: Findings) -> dict[str, Any]:
    geometry, files = scored.ensemble.manifest.geometry, given.files
    if not (geometry and files):
        return {}
    rows = scored.rows[[mistake["index"] for mistake in findings.mistakes]]
    return {"mistakes": [read_image(files[row], geometry) for row in rows]}


def _write_predictions(
    folder: Path,
    examined: Examined,
    is_seen: np.ndarray,
    truth: Truth | None,
    coverage: float | None,
    max_error: float | None,
) -> None:
    target, names = examined.ensemble.target, examined.ensemble.names
    table = {"path": examined.paths, "seen": [*map(str, is_seen.tolist())]}
    if truth := truth and truth.of(examined):
        pairs = zip(target.text(truth.values, names), truth.known.tolist(), strict=True)
        table["true_label"] = [text * is_known for text, is_known in pairs]
    table |= target.columns(target.predicted(examined.outputs, coverage, max_error), names)
    write_csv(folder / "predictions.csv", [list(table), *zip(*table.values(), strict=True)])
