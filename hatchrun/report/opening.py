"""What the page and the terminal say first: a failed run, and how good a user's ensemble is."""

from hatchrun.report.details import (
    accepted_wrongly,
    by_recall,
    featured_rule,
    percent,
    percent_interval,
)
from hatchrun.report.display import SHORTENED, listed
from hatchrun.report.setups import Setup
from hatchrun.runfolder import FinishedRun

_FEW_TEST_IMAGES = 50
_FEW_FOR_A_CLASS = 20
_WEAKEST = 3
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
    smallest = min(row["train_images"] or 0 for row in run.per_class)
    counted = run.per_class[0]["train_images"] is not None
    causes = [
        run.test_images < _FEW_TEST_IMAGES and "There are too few test images to tell.",
        run.test_groups < _FEW_TEST_IMAGES <= run.test_images
        and run.in_groups
        and f"The test images are{run.in_groups}, which may be too few to tell.",
        counted
        and smallest < _FEW_FOR_A_CLASS
        and f"There are too few training images: the smallest class has {smallest}.",
        "Training was too short, or failed: see history.csv, and try more train.epochs or a lower "
        "train.lr.",
        run.own_images and "The labels do not match the images: open some, and see suspects.csv.",
        run.own_images
        and "What tells the classes apart is lost at the input size: raise task.image_size, or "
        "crop the images to it.",
        not run.own_images and "The labels do not depend on the inputs, or are in another order.",
    ]
    return [
        f"No better than guessing: {listed(names, 3)} on {run.task}{which} has accuracy "
        f"{percent(run.scores['acc'])} on {run.test_images:,} test images, and always answering "
        f"the commonest class gives {percent(run.guessing['acc'])}. Likely causes:",
        *(cause for cause in causes if cause),
    ]


def for_owner(setup: Setup) -> list[str]:
    """Sentences on an ensemble trained on the user's images, as `predict` will run it.

    The first gives its accuracy, and the others add detail.
    """
    run, scores = setup.run, setup.run.scores
    prefix = "calibrated_" if "temperature" in scores else ""

    def with_interval(name: str) -> str:
        if f"{name}_low" not in scores:  # there are too few groups
            return f"{scores[name]:.3f}"
        return f"{scores[name]:.3f} ({scores[f'{name}_low']:.3f} to {scores[f'{name}_high']:.3f})"

    nll, ece = with_interval(f"{prefix}nll"), with_interval(f"{prefix}ece")
    interval = percent_interval((scores["acc_low"], scores["acc_high"]))
    sentences = [
        f"{percent(scores['acc'])} of {run.test_images:,} test images{run.in_groups} are "
        f"classified correctly (95% interval {interval}).",
        _accepted(run),
        _often_accepted_wrongly(run),
        _weakest(run),
        f"The calibrated probabilities, which predict gives, have NLL {nll} and ECE {ece}."
        if prefix
        else f"Nothing was held out, so the probabilities are uncalibrated: NLL {nll}, ECE {ece}.",
        "unfamiliar" in scores
        and f"{percent(scores['unfamiliar'])} of the test images are flagged as unfamiliar; about "
        "5% is normal.",
        run.shortened and SHORTENED,
    ]
    return [sentence for sentence in sentences if sentence]


def _accepted(run: FinishedRun) -> str:
    if (rule := featured_rule(run)) is None:
        loosest = run.acceptance[-1]
        too_few = f"too few held-out {'groups' if loosest['groups'] else 'images'}"
        reason = too_few if loosest["too_few"] else "too many mistakes"
        return f"Nothing can be accepted, even at {loosest['max_error']:.0%} errors: {reason}."
    return (
        f"With --max-error {rule['max_error']:g}, {percent(rule['accepted'] / run.test_images)} of "
        f"them are accepted without review ({rule['wrong']:,} wrong among {rule['accepted']:,})."
    )


def _often_accepted_wrongly(run: FinishedRun) -> str:
    if (rule := featured_rule(run)) is None:
        return ""
    named = [
        f"{name} ({wrong:,} of {images:,})"
        for name, wrong, images in accepted_wrongly(run, rule)
        if wrong > max(1, _OFTEN * images, rule["max_error"] * images)
    ]
    return f"Often accepted under a wrong label: {listed(named, _WEAKEST)}." if named else ""


def _weakest(run: FinishedRun) -> str:
    rows = by_recall(run)
    weak = [row for row in rows if row["right"] < row["images"]][:_WEAKEST]
    named = ", ".join(
        f"{row['class']} ({row['right']:,} of {row['images']:,} right)" for row in weak
    )
    untested = [row["class"] for row in rows if not row["images"]]
    sentences = [f"Weakest: {named}."] * bool(weak)
    return " ".join(sentences + [f"Without test images: {listed(untested)}."] * bool(untested))
