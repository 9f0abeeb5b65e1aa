"""Tables as people read them: rounded, with the single network and the paper under each row."""

import math
from typing import Any

import pandas as pd

from hatchrun.metrics import FEWEST_CLUSTERS, METRICS
from hatchrun.report.setups import Setup
from hatchrun.report.table import INTERVAL, SHORTENED, Row, Table, pooled_note
from hatchrun.report.tables import PARTIAL_COST
from hatchrun.runfolder import FinishedRun

GENERATED = "Corruptions marked as generated were made by hatchrun: not the published benchmark."
OTHER_IMAGES = "TinyImageNet-C corrupts other images than the clean test set has."
ONE_SEED = "With one seed, an interval allows for the test images but not for seeds."
HEADINGS = {
    "acc": "Accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
    "rmse": "RMSE",
    "mae": "MAE",
    "seeds": "Seeds",
    "ensemble_size": "Members",
    "calibrated_nll": "Calibrated NLL",
    "calibrated_ece": "Calibrated ECE",
    "temperature": "Temperature",
    "aurc": "AURC",
    "conformal_level": "Target coverage",
    "conformal_coverage": "Set coverage",
    "conformal_set_size": "Set size",
    "val_nll": "Held-out NLL",
    "epochs": "Epochs",
    "relative_cost": "In epochs",
    "extra_multiply_adds": "Extra",
    "nll_difference": "NLL difference",
    "acc_difference": "Accuracy difference",
    "verdict": "By NLL",
    "relative_multiply_adds": "In mult-adds",
    "seconds": "Seconds",
    "prediction_parameters": "Parameters",
    "prediction_multiply_adds": "Mult-adds to predict",
    "mean_jsd": "Mean JSD",
    "max_jsd": "Max JSD",
    "deep_ensemble_equivalent": "Deep Ens equivalent",
    "source": "Images",
    "ood": "Set",
    "score": "Score",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "fpr95": "FPR95",
}
_FORMATS = {
    **dict.fromkeys(["seeds", "ensemble_size", "conformal_level"], "g"),
    **dict.fromkeys(["epochs", "seconds"], ".1f"),
    **dict.fromkeys(
        ["relative_cost", "extra_cost", "relative_multiply_adds", "extra_multiply_adds"], ".2f"
    ),
    **dict.fromkeys(["nll_difference", "acc_difference"], "+.4f"),
    **dict.fromkeys(["temperature", "conformal_set_size", "deep_ensemble_equivalent"], ".2f"),
    **dict.fromkeys(["prediction_parameters", "prediction_multiply_adds"], ","),
    **dict.fromkeys(["mean_jsd", "max_jsd"], ".5f"),
    **dict.fromkeys(["rmse", "mae"], ".4g"),  # they have the targets' unit
}
TRAINING_COSTS = ["relative_multiply_adds", "extra_multiply_adds", "seconds"]
EPOCH_COSTS = ["epochs", "relative_cost"]  # the paper's measure
DIFFERENCES = ["nll_difference", "acc_difference", "verdict"]


def few_groups_note(run: FinishedRun) -> str:
    if {"nll_low", "rmse_low"} & run.scores.keys() or not run.in_groups:
        return ""
    return (
        f"The {run.test_images:,} test images are{run.in_groups}. Only accuracy has an interval, "
        f"since other scores and differences need {FEWEST_CLUSTERS} groups."
    )


def display_table(
    title: str, frame: pd.DataFrame, columns: list[str], setups: list[Setup], typed: bool = False
) -> Table:
    """Format these columns for reading. With `typed`, methods have their command-line names."""
    table = Table(title, [HEADINGS[column] for column in columns])
    notes = []
    for index, record in zip(frame.index, frame.to_dict("records"), strict=True):
        setup = setups[index]
        run = setup.run
        label = setup.variant(run.method) if typed else setup.label()
        rows = table.tasks.setdefault(run.task, [])
        compared = setup.shown_nll_column
        bold = columns.index(compared) if record.get("among_best") and compared in columns else None
        rows.append(Row(label, [_cell(record, x) or "–" for x in columns], bold_cell=bold))
        if any(intervals := [_interval(record, column) for column in columns]):
            rows.append(Row(INTERVAL, intervals, is_reference=True))
        references = {"paper": "paper_"}
        if run.method != "vanilla":
            references = {setup.single_name: "single_"} | references
        for name, prefix in references.items():
            cells = [_cell(record, column, prefix) for column in columns]
            if any(cells):
                rows.append(Row(name, cells, is_reference=True))
        notes += [
            run.shortened and SHORTENED,
            "acc" in columns and few_groups_note(run),
            "conformal_coverage" in columns
            and run.kind != "multilabel"
            and (run.conformal_note or pooled_note(run)),
            "seconds" in columns and setup.cost_is_partial and f"{label}: {PARTIAL_COST}",
            record.get("source") == "generated" and GENERATED,
            record.get("source") == "TinyImageNet-C" and OTHER_IMAGES,
            "against" in record
            and f"{run.task}: against {record['against']}, which has the lowest held-out NLL.",
            "against" in record and record["seeds"] == 1 and ONE_SEED,
        ]
    table.notes.extend(dict.fromkeys(note for note in notes if isinstance(note, str) and note))
    return table


def for_documents(frames: dict[str, pd.DataFrame], setups: list[Setup]) -> dict[str, Table]:
    """The page's tables, by name. The numbered ones are also written as LaTeX."""
    calibrated = ["calibrated_nll", "calibrated_ece"]
    conformal = ["conformal_level", "conformal_coverage", "conformal_set_size"]
    prediction = ["prediction_parameters", "prediction_multiply_adds"]
    frontier = [*TRAINING_COSTS, "acc", "nll", "deep_ensemble_equivalent"]
    shift = frames["shift"].groupby(["setup", "source"])[METRICS].mean().reset_index("source")
    scores = list(dict.fromkeys(name for setup in setups for name in setup.metrics))
    calibrated *= "acc" in scores
    contents = {
        "table1": ("Table 1. Test scores", frames["table1"], ["seeds", *scores, *calibrated]),
        "differences": (
            "Differences from the best",
            frames["differences"],
            ["seeds", *DIFFERENCES],
        ),
        "table2": ("Table 2. Cost", frames["table2"], [*TRAINING_COSTS, *EPOCH_COSTS, *prediction]),
        "table3": ("Table 3. Diversity of members", frames["table3"], ["mean_jsd", "max_jsd"]),
        "table4": ("Table 4. The first members", frames["table4"], ["ensemble_size", *scores]),
        "abstention": (
            "Calibration and abstention",
            frames["table1"],
            ["val_nll", "temperature", "aurc", *conformal],
        ),
        "frontier": ("Quality against cost", frames["frontier"], frontier),
        "shift": ("Corrupted test images", shift, ["source", *METRICS]),
        "ood": (
            "Out-of-distribution images",
            frames["ood"],
            ["ood", "score", "auroc", "aupr", "fpr95"],
        ),
    }
    return {name: display_table(*args, setups) for name, args in contents.items() if len(args[1])}


def _interval(record: dict[Any, Any], column: str) -> str:
    low, high = (record.get(f"{column}_{end}", math.nan) for end in ("low", "high"))
    spec = _FORMATS.get(column, ".3f")
    return f"{low:{spec}} to {high:{spec}}" if math.isfinite(low) else ""


def _cell(record: dict[Any, Any], column: str, prefix: str = "") -> str:
    value = record.get(prefix + column)
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    spec = _FORMATS.get(column, ".4f")
    text = format(value, spec)
    if column == "deep_ensemble_equivalent" and record["equivalent_bound"]:
        return f"{record['equivalent_bound']} {value:g}"
    deviation = record.get(f"{prefix}{column}_std")
    return text if pd.isna(deviation) else f"{text}±{deviation:{spec}}"
