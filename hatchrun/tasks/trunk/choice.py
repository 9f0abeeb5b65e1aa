"""Whether a run's members share a trunk, and where the model is then cut."""

from collections.abc import Iterator

from torch import Tensor, nn

from hatchrun import methods
from hatchrun.methods.planner import Planner, Weights
from hatchrun.models.cut import Cut, find_cuts
from hatchrun.models.inspection import ModelInfo
from hatchrun.settings import Settings, is_user_method
from hatchrun.tasks.task import Task
from hatchrun.tasks.trunk.top_task import Sharing
from hatchrun.utils.errors import HatchrunError, setting
from hatchrun.utils.text import abbreviate

TOP_FRACTION = 1 / 16  # under `auto`, the top has at least this fraction of the multiply-adds
MIN_TRUNK = 100_000  # multiply-adds; a smaller trunk saves no time, and only makes members alike


def plan_on(
    task: Task, settings: Settings, known: dict[object, Task | None]
) -> tuple[Task, Planner, methods.Plan]:
    """The task that the members train on, which is `task` or its top's, and their plan.

    `known` remembers the tops' tasks, so that the runs of a sweep have them in common.
    """
    share, recipe, name = settings.method.share, settings.recipe, settings.method.name
    shares = share, recipe.scratch.share, recipe.trained.share
    key = (
        task,
        shares,
        repr(settings.widening.widths),
        settings.train.precision,
        settings.method.stop,
    )
    top = known[key] = known[key] if key in known else top_task(task, settings)
    if share == "auto" and is_user_method(name) and methods.find(name).overrides("loss"):
        top = None  # that loss expects the inputs, and would get the trunk's outputs
    from_scratch = task.info.weights == Weights.SCRATCH
    for chosen in filter(None, (top, task)):
        planner = Planner(settings, chosen.info)
        if top or not from_scratch:
            planner.use("method.share")
        plan = methods.plan(planner)
        seednets = {
            x.key for x in (m.lineage[0] for m in plan.members) if x.problem == task.problem.key
        }
        if all(member.problem == chosen.problem.key for member in plan.members):
            if chosen is task or len(seednets) <= 1:
                break
            if share != "auto":
                raise HatchrunError(
                    "Members can share a trunk only if they come from one SeedNet, and with "
                    f"validation=folds each has its own. Use {setting('method.share')}=none."
                )
        if share != "auto" and from_scratch:
            raise HatchrunError(
                f"The members of {name} start from scratch, so they have no trunk to share. Use "
                f"hatch_b, or {setting('method.share')}=none."
            )
    return chosen, planner, plan


def automatic_cuts(
    cuts: dict[str, Cut], model: nn.Module, example: Tensor, info: ModelInfo
) -> Iterator[Cut]:
    """The cuts that `method.share=auto` considers, starting with the largest trunk.

    A model that was built to be cut names its own, which comes first.
    """
    if (cut := cuts.get(getattr(model, "trunk_end", ""))) is not None:
        yield cut
    for cut in reversed(cuts.values()):
        trunk = (1 - cut.top_fraction) * info.multiply_adds
        is_large = cut.top_fraction >= TOP_FRACTION and trunk >= MIN_TRUNK
        if is_large and cut.preserves_function(model, example):
            yield cut


def top_task(task: Task, settings: Settings) -> Task | None:
    """What `method.share` stands for on this task."""
    share, recipe, problem = settings.method.share, settings.recipe, task.problem
    start = recipe.scratch if task.info.weights == Weights.SCRATCH else recipe.trained
    if share == "none" or (share == "auto" and not start.share):
        return None
    cuts = find_cuts(problem.template, problem.example) if task.one_shape else {}
    named = [*(settings.task.layers or ()), *(settings.widening.widths or ())]

    def works(cut: Cut) -> bool:
        return cut.preserves_function(problem.template, problem.example)

    def in_trunk(cut: Cut) -> list[str]:
        return [name for name in named if f"{name}.weight" in cut.frozen]

    if share == "auto":
        for cut in automatic_cuts(cuts, problem.template, problem.example, problem.model_info):
            if in_trunk(cut):
                return None
            top = Sharing(task, cut, settings).top_task()
            if top.info.layers():  # or hatching would have nothing to widen
                return top
        return None
    key = setting("method.share")
    if share not in cuts or not works(cuts[share]):
        # Of several cuts with the same weights below them, only the last is listed.
        distinct = {cut.frozen: cut for cut in cuts.values()}
        possible = [cut.name for cut in distinct.values() if works(cut)]
        raise HatchrunError(
            f"{key}={share} cannot be shared: it must name a module whose output is all that the "
            "rest of the model reads, with weights on both sides. Possible: "
            f"{abbreviate(['none', *possible], 60)}."
        )
    if below := in_trunk(cuts[share]):
        raise HatchrunError(
            f"{key}={share} freezes {abbreviate(below)}, so that cannot be widened. Share less, "
            f"or name later layers in {setting('task.layers')}."
        )
    return Sharing(task, cuts[share], settings).top_task()
