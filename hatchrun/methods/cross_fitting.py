"""Cross-fitting: each member, with all its ancestors, leaves out one fold of the training samples.

Every sample then trains most of the members and is held out for one, so no label is wasted.
"""

from dataclasses import replace
from functools import partial

from hatchrun.data.splitting.folds import FOLDS
from hatchrun.methods.base import Method
from hatchrun.methods.spec import NetworkSpec, Plan, rewritten
from hatchrun.settings import Settings
from hatchrun.utils.errors import HatchrunError

FEWEST_MEMBERS = 3  # by default. Fewer would leave out only a small part of the samples.


def check(settings: Settings, method: type[Method]) -> None:
    if settings.validation == "folds" and (obstacle := _obstacle(settings, method)):
        raise HatchrunError(f"validation=folds is not possible here, since {obstacle}.")


def _obstacle(settings: Settings, method: type[Method]) -> str | None:
    """Why these settings cannot be cross-fitted, if they cannot."""
    if not method.cross_fits:
        return (
            "it needs members that are trained apart from each other, as those of hatch_b, "
            "hatch_a and deep_ens are. A method of your own says so with `cross_fits = True`"
        )
    if settings.method.models:
        return "method.models would give each fold another architecture"
    if settings.method.stop == "match":
        return "method.stop=match needs samples that all the members hold out"
    return None


def suits(settings: Settings, method: type[Method]) -> bool:
    """Whether cross-fitting is the default, provided that the model is pretrained.

    With augmentation, members that leave out different samples could not share a trunk's batches.
    """
    augments = settings.task.flip or settings.task.crop not in ("auto", 0)
    is_large = settings.ensemble_size >= FEWEST_MEMBERS
    return is_large and not augments and _obstacle(settings, method) is None


def cross_fitted(plan: Plan, folds: str) -> Plan:
    """The members leave out the folds in turn. `folds` is a digest of each sample's fold."""
    if plan.samples:
        raise HatchrunError("A method that samples its members cannot have `cross_fits` set.")

    def leaving_out(spec: NetworkSpec, fold: int) -> NetworkSpec:
        return rewritten(spec, partial(replace, fold=fold, groups=folds, common_batches=False), {})

    return replace(plan, members=[leaving_out(x, i % FOLDS) for i, x in enumerate(plan.members)])
