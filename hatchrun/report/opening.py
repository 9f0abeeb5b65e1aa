"""What the page and the terminal say first: a failed run, and how good a user's ensemble is."""

from dataclasses import replace

from hatchrun.calibration import acceptance
from hatchrun.report.details import (
    accepted_wrongly,
    by_recall,
    featured_rule,
    percent,
    percent_interval,
)
from hatchrun.report.setups import Setup
from hatchrun.report.table import SHORTENED, listed
from hatchrun.runfolder import FinishedRun
from hatchrun.runfolder.findings import Findings
from hatchrun.utils.text import counted

_FEW_TEST_IMAGES = 50
_FEW_FOR_A_CLASS = 20
_WEAKEST = 3
_AFTER = "calibrated_"  # starts the name of a score after calibration
_OFTEN = 0.1  # a class is named if more of it than this is accepted wrongly


def guessing(setups: list[Setup]) -> list[str]:
    """A warning and its likely causes, if any of one task's runs is no better than guessing."""
    failed = [(s, run) for s in setups for run in s.runs if run.guessing.get("beaten") is False]
    if not failed:
        return []
    run = failed[0][1]
    names = list(dict.fromkeys(setup.label() for setup, _ in failed))
    total = sum(len(setup.runs) for setup in setups)
    which = f" in {len(failed)} of {total} runs. The first" if total > 1 else ". It"
    counts = [row["train_images"] for row in run.per_class if row["train_images"] is not None]
    causes = [
        run.test_images < _FEW_TEST_IMAGES and "There are too few test images to tell.",
        run.test_groups < _FEW_TEST_IMAGES <= run.test_images
        and run.in_groups
        and f"The test images are{run.in_groups}, which may be too few to tell.",
        min(counts, default=_FEW_FOR_A_CLASS) < _FEW_FOR_A_CLASS
        and f"There are too few training images: the smallest class has {min(counts)}.",
        "Training was too short, or failed: see history.csv, and try more train.epochs or a lower "
        "train.lr.",
        run.own_images and "The labels do not match the images: open some, and see suspects.csv.",
        run.own_images
        and "What tells the classes apart is lost at the input size: raise task.image_size, or "
        "crop the images to it.",
        not run.own_images and "The labels do not depend on the inputs, or are in another order.",
    ]
    if run.scatter:
        score, answer = f"RMSE {run.scores['rmse']:.4g}", f"mean gives {run.guessing['rmse']:.4g}"
    else:
        score = f"accuracy {percent(run.scores['acc'])}"
        answer = f"commonest {'class' if run.confusion else 'labels'} gives "
        answer += percent(run.guessing["acc"])
    return [
        f"No better than guessing: {listed(names, 3)} on {run.task}{which} has {score} on "
        f"{run.test_images:,} test images, and always answering the {answer}. Likely causes:",
        *(cause for cause in causes if cause),
    ]


def for_owner(run: FinishedRun) -> list[str]:
    """Sentences on an ensemble trained on the user's images, as `predict` will run it."""
    after = {k.removeprefix(_AFTER): x for k, x in run.scores.items() if k.startswith(_AFTER)}
    found = sentences(replace(run, scores=run.scores | after), "test image", run.shows_calibrated)
    return found + [SHORTENED] * run.shortened


def sentences(run: Findings, noun: str, calibrated: bool) -> list[str]:
    """The first gives the accuracy or the error on the images, and the others add detail."""
    scores, images = run.scores, counted(run.test_images, noun) + run.in_groups
    found = _on_values(run, images) if run.scatter else _on_labels(run, images, calibrated)
    if "unfamiliar" in scores:
        flagged = percent(scores["unfamiliar"])
        found.append(f"{flagged} of the {noun}s are flagged as unfamiliar; about 5% is normal.")
    return [sentence for sentence in found if sentence]


def _with_interval(run: Findings, name: str, spec: str) -> str:
    value, low, high = (run.scores.get(name + end) for end in ("", "_low", "_high"))
    # With too few groups there is no interval.
    return f"{value:{spec}}" + ("" if low is None else f" ({low:{spec}} to {high:{spec}})")


def _on_labels(run: Findings, images: str, calibrated: bool) -> list[str]:
    nll, ece = (_with_interval(run, name, ".3f") for name in ("nll", "ece"))
    nll += "" if run.confusion else " for each label"
    right = "are classified correctly" if run.confusion else "get all their labels right"
    interval = percent_interval((run.scores["acc_low"], run.scores["acc_high"]))
    return [
        f"{percent(run.scores['acc'])} of {images} {right} (95% interval {interval}).",
        _accepted(run),
        _often_accepted_wrongly(run),
        _weakest(run),
        f"The calibrated probabilities, which predict gives, have NLL {nll} and ECE {ece}."
        if calibrated
        else f"Nothing was held out, so the probabilities are uncalibrated: NLL {nll}, ECE {ece}.",
    ]


def _on_values(run: Findings, images: str) -> list[str]:
    rmse, mae = (_with_interval(run, name, ".3g") for name in ("rmse", "mae"))
    intervals = run.conformal_note
    if not intervals:
        held, width = percent(run.scores["conformal_coverage"]), run.scores["conformal_set_size"]
        intervals = (
            f"With --coverage {run.coverage:g}, the intervals hold {held} of the true values, and "
            f"are {width:.3g} wide on average."
        )
    return [
        f"On {images}, the root mean squared error is {rmse}. Always answering their mean would "
        f"give {run.guessing['rmse']:.3g}.",
        f"The mean absolute error is {mae}.",
        intervals,
    ]


def _accepted(run: Findings) -> str:
    if (rule := featured_rule(run)) is None:
        loosest = run.acceptance[-1]
        even = ", even" * (len(run.acceptance) > 1)
        start = f"Nothing can be accepted{even} at {100 * loosest['max_error']:g}% errors"
        if loosest["accept_from"] is not None:
            return f"{start}: all these images are unfamiliar, or less certain than the rule needs."
        if not loosest["too_few"]:
            return f"{start}: too many mistakes in calibration. {acceptance.AFTER_MANY_MISTAKES}"
        unit = "groups" if loosest["groups"] else "images"
        return (
            f"{start}: too few held-out {unit}. That rate needs {loosest['needed']} that are all "
            f"right. Label more {unit} and train again, or give them to hatchrun calibrate."
        )
    return (
        f"With --max-error {rule['max_error']:g}, {percent(rule['accepted'] / run.test_images)} of "
        f"them are accepted without review ({rule['wrong']:,} wrong among {rule['accepted']:,})."
    )


def _often_accepted_wrongly(run: Findings) -> str:
    if (rule := featured_rule(run)) is None:
        return ""
    named = [
        f"{name} ({wrong:,} of {images:,})"
        for name, wrong, images in accepted_wrongly(run, rule)
        if wrong > max(1, _OFTEN * images, rule["max_error"] * images)
    ]
    return f"Often accepted under a wrong label: {listed(named, _WEAKEST)}." if named else ""


def _weakest(run: Findings) -> str:
    rows = by_recall(run)
    weak = [row for row in rows if row["right"] < row["images"]][:_WEAKEST]
    named = ", ".join(
        f"{row['class']} ({row['right']:,} of {row['images']:,} right)" for row in weak
    )
    untested = [row["class"] for row in rows if not row["images"]]
    weakest = [f"Weakest: {named}."] * bool(weak)
    return " ".join(weakest + [f"Without test images: {listed(untested)}."] * bool(untested))
