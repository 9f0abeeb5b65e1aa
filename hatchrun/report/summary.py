"""Which method is best on one task, at what cost, and how sure that is."""

import math

from hatchrun.report.differences import Difference
from hatchrun.report.display import ONE_SEED
from hatchrun.report.setups import Setup, ranked
from hatchrun.report.table import SHORTENED, listed

_NAMED = 3  # how many setups a sentence lists before it counts the rest
_COST = "relative_multiply_adds"


def answer(setups: list[Setup], differences: list[Difference]) -> list[str]:
    """The verdict, then each sentence that qualifies it. `differences` are against the best."""
    best, *others = ranked(setups)
    rivals = [other for other in others if math.isfinite(other.held_out_nll)]
    calibrated = best.run.shows_calibrated
    result = (
        f"a {'calibrated ' * calibrated}test NLL of {best.shown_nll:.4f}, with "
        f"{_main_score(best)}, at {_cost(best)}"
    )
    if rivals:
        verdict = f"{best.label()} has the lowest held-out NLL, {best.held_out_nll:.4f}. It reaches"
        sentences = [f"{verdict} {result}.", *_rivals(best, rivals, differences)]
    else:
        sentences = [f"{best.label()} reaches {result}."]
    if unranked := others[len(rivals) :]:
        sentences.append(f"Not ranked, for lack of held-out images: {_names(unranked)}.")
    ensembles = [s for s in (best, *others) if s.run.ensemble_size > 1]
    no_gain = [s for s in ensembles if s.mean("nll") >= s.mean("single_nll")]
    if best.run.method != "vanilla":
        raw = f" Before calibration, the ensemble has {best.mean('nll'):.4f}."
        raw *= calibrated and not best.run.scatter
        sentences.append(
            f"The {best.single_name} it came from has {_main_score(best, 'single_')} and "
            f"test NLL {best.mean('single_nll'):.4f}.{raw}"
        )
    if no_gain and not calibrated:
        sentences.append(f"No better in NLL than its own single network: {_names(no_gain)}.")
    if any(setup.run.shortened for setup in setups):
        sentences.append(f"{SHORTENED} They may rank differently at full length.")
    return sentences


def _rivals(best: Setup, others: list[Setup], differences: list[Difference]) -> list[str]:
    found = {id(each.setup): each for each in differences}

    def described(setup: Setup) -> str:
        text = f"{setup.label()}, at {_cost(setup)}."
        if (difference := found.get(id(setup))) is None:
            return text if setup is best else f"{text} Its predictions are gone, so it is untested."
        mean, low, high = difference.nll
        if math.isinf(high):
            return f"{text} There are too few test images or groups to compare it."
        verdict = "a tie" if difference.nll.is_tie else f"it is {difference.verdict}"
        return (
            f"{text} Its test NLL differs by {mean:+.4f} (95% interval {low:+.4f} to {high:+.4f}): "
            f"{verdict}."
        )

    named, sentences = [others[0]], [f"Next is {described(others[0])}"]
    tied = [other for other in others if id(other) in found and found[id(other)].nll.is_tie]
    if any(each is not others[0] for each in tied):
        sentences.append(f"Tied with {best.label()} on the test images: {_names(tied)}.")
        # A setup may tie only because its seeds vary a lot. Leave it out if its mean NLL is no
        # better than that of a setup that is clearly worse.
        lost = min((x.nll.mean for x in differences if x.verdict == "worse"), default=math.inf)
        close = [each for each in tied if found[id(each)].nll.mean < lost]
        if (cheapest := min([best, *close], key=lambda s: s.mean(_COST))) not in (best, *named):
            named.append(cheapest)
            sentences.append(f"The cheapest of the tie is {described(cheapest)}")
    cheaper = [s for s in others if s.mean(_COST) <= best.mean(_COST) / 2]
    if cheaper and cheaper[0] not in named:
        named.append(cheaper[0])
        sentences.append(f"For half the cost or less, the best is {described(cheaper[0])}")
    baseline = next((s for s in (best, *others) if s.run.method == "deep_ens"), best)
    if baseline is not best and baseline not in named:
        sentences.append(f"The baseline is {described(baseline)}")
    if not all(each.has_seeds for each in differences):
        sentences.append(ONE_SEED)
    return sentences


def _main_score(setup: Setup, prefix: str = "") -> str:
    value = setup.mean(prefix + setup.metrics[0])
    return f"RMSE {value:.4g}" if setup.run.scatter else f"accuracy {value:.2%}"


def _cost(setup: Setup) -> str:
    total, extra = setup.mean(_COST), setup.mean("extra_multiply_adds")
    seconds = f"{setup.mean('seconds'):,.0f}" if setup.mean("seconds") >= 1 else "under 1"
    text = f"{total:.2f} times one network's multiply-adds and {seconds} s"
    if setup.cost_is_partial:
        return f"{text}, plus the checkpoint's unknown cost"
    return f"{text} ({extra:.2f} beyond what existed)" if extra < 0.999 * total else text


def _names(setups: list[Setup]) -> str:
    return listed([setup.label() for setup in setups], _NAMED)
