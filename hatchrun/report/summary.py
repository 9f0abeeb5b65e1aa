"""Which method is best on one task, at what cost, and how sure that is."""

import math

from hatchrun.report.display import SHORTENED, listed
from hatchrun.report.setups import Setup, ranked

_NAMED = 3  # how many setups a sentence lists before it counts the rest


def answer(setups: list[Setup]) -> list[str]:
    """The verdict, then each sentence that qualifies it."""
    best, *others = ranked(setups)
    rivals = [other for other in others if math.isfinite(other.held_out_nll)]
    result = (
        f"a test NLL of {best.mean('nll'):.4f}, with accuracy {best.mean('acc'):.2%}, "
        f"at {_cost(best)}"
    )
    if rivals:
        verdict = f"{best.label()} has the lowest held-out NLL, {best.held_out_nll:.4f}. It reaches"
        sentences = [f"{verdict} {result}.", *_rivals(best, rivals)]
    else:
        sentences = [f"{best.label()} reaches {result}."]
    if unranked := others[len(rivals) :]:
        sentences.append(f"Not ranked, for lack of held-out images: {_names(unranked)}.")
    ensembles = [s for s in (best, *others) if s.run.ensemble_size > 1]
    no_gain = [s for s in ensembles if s.mean("nll") >= s.mean("single_nll")]
    if best.run.method != "vanilla":
        sentences.append(
            f"The single network it came from has test NLL {best.mean('single_nll'):.4f} and "
            f"accuracy {best.mean('single_acc'):.2%}."
        )
    if no_gain:
        sentences.append(f"No better in NLL than its own single network: {_names(no_gain)}.")
    if any(setup.run.shortened for setup in setups):
        sentences.append(f"{SHORTENED} They may rank differently at full length.")
    return sentences


def _rivals(best: Setup, others: list[Setup]) -> list[str]:
    def margin(other: Setup) -> float | None:
        """The gap in held-out NLL less two standard errors. None if either has only one seed."""
        ours, theirs = best.standard_error("val_nll"), other.standard_error("val_nll")
        if ours is None or theirs is None:
            return None
        return other.held_out_nll - best.held_out_nll - 2 * math.hypot(ours, theirs)

    def described(setup: Setup) -> str:
        return f"{setup.label()}, with held-out NLL {setup.held_out_nll:.4f} at {_cost(setup)}"

    named = [others[0]]
    tied = [other for other in others if (gap := margin(other)) is not None and gap <= 0]
    sentences = [f"Next is {described(others[0])}."]
    if margin(others[0]) is None:
        sentences.append("With one seed, that gap cannot be told from seed noise.")
    elif not tied:
        sentences.append("That gap is more than two standard errors over seeds.")
    if tied:
        sentences.append(f"Tied with the best, within two standard errors: {_names(tied)}.")
        named.append(min([best, *tied], key=lambda setup: setup.mean("relative_cost")))
        sentences.append(f"The cheapest of the tie is {described(named[-1])}.")
    cheaper = [s for s in others if s.mean("relative_cost") <= best.mean("relative_cost") / 2]
    if cheaper and cheaper[0] not in named:
        named.append(cheaper[0])
        sentences.append(f"For half the cost or less, the best is {described(cheaper[0])}.")
    baseline = next((s for s in (best, *others) if s.run.method == "deep_ens"), best)
    if baseline is not best and baseline not in named:
        sentences.append(f"The baseline is {described(baseline)}.")
    return sentences


def _cost(setup: Setup) -> str:
    total, extra = setup.mean("relative_cost"), setup.mean("extra_cost")
    text = f"{total:.2f} times one network's training cost"
    if setup.cost_is_partial:
        return f"{text}, plus the checkpoint's unknown cost"
    return f"{text} ({extra:.2f} beyond what existed)" if extra < total else text


def _names(setups: list[Setup]) -> str:
    return listed([setup.label() for setup in setups], _NAMED)
