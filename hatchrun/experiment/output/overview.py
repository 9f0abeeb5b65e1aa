"""The plan as it is printed before training."""

from collections.abc import Sequence

from hatchrun.data.splitting.folds import FOLDS
from hatchrun.experiment.runs import PlannedPart, Run
from hatchrun.methods.planner import Weights
from hatchrun.methods.spec import NO_OPTIMIZER, NetworkSpec
from hatchrun.train.store import MemoryStore
from hatchrun.utils.text import abbreviate

ORIGINS = {Weights.SCRATCH: "from scratch", Weights.CHECKPOINT: "your checkpoint"}


def overview(runs: Sequence[Run], store: MemoryStore) -> str:
    """Each task, each run, and each network under the first run that needs it."""
    lines: list[str] = []
    seen: dict[str, NetworkSpec] = {}
    task = None
    for run in runs:
        settings = run.settings
        typed = [f"{key}={value}" for key, value in run.changed.items() if "task." not in key]
        details = [f"recipe={settings.recipe.name}", f"seed={settings.seed}", *typed]
        names = {spec.key: name for name, spec in run.plan.networks.items()}
        for part in run.parts:
            if part.task.whole is not task:
                task = part.task.whole
                lines += _task(part)
            new = {x.key: x for x in part.plan.networks.values() if x.key not in seen}
            shared = len(part.plan.networks) - len(new)
            count = f"×{part.size}{f' of {run.size}' * (len(run.parts) > 1)}"
            if part.plan.samples > part.size:
                count = f"with {part.plan.samples} samples"
            lines.append(
                f"  {run.method_name} {count}: {' '.join(details)}"
                + (" (shortened)" if run.shortened else "")
                + (f"; shares {shared} above" if shared else "")
            )
            lines += [f"    {remark}" for remark in part.task.remarks]
            lines += [_network(names, network, store) for network in new.values()]
            seen |= new
    missing = sum(bool(net.training) and store.record(net) is None for net in seen.values())
    return "\n".join([*lines, f"Networks: {missing} to train, {len(seen) - missing} stored"])


def _task(part: PlannedPart) -> list[str]:
    task, chosen = part.task.whole, part.settings.task
    weights = task.info.weights
    line = f"  input {'×'.join(map(str, task.problem.example.shape[1:]))}"
    for name in ("mean", "std") if task.splits else []:
        values = getattr(task.manifest.scaling, name)
        line += f", {name} {' '.join(f'{x:.3f}' for x in values)}"
    training, held_out = (
        f"{task.info.train_size:,} training",
        len(task.tuning) + len(task.conformal),
    )
    training += f" in {FOLDS} folds" if task.info.folds else ""
    training += f", {held_out:,} held-out" if held_out or not task.info.folds else ""
    noun = "classes" if task.target.classifies else "labels"
    learnt = f"{len(task.classes)} {noun}" if task.classes else "regression"
    learnt += ", each a yes or no" * bool(task.classes and not task.target.classifies)
    return [
        f"{chosen.name}: {task.model_name or chosen.model}, {ORIGINS.get(weights, weights)}; "
        f"{learnt}; {training}, {len(task.test):,} test images",
        *([f"  {noun} {abbreviate(task.classes, 6)}"] if chosen.path and task.classes else []),
        *(f"  {note}" for note in (task.splits.notes if task.splits else ())),
        line,
    ]


def _network(names: dict[str, str], network: NetworkSpec, store: MemoryStore) -> str:
    name, parent = names[network.key], names[network.parent.key] if network.parent else ""
    if network.training is None:
        return f"    {name:<11}as given"
    state = "to train"
    if store.record(network):
        state = "stored"
    elif (checkpoint := store.checkpoint(network)) and checkpoint.exists():
        state = "to resume"
    epochs = f"{'up to ' if network.match else ''}{network.training.epochs:.4g} epochs"
    if network.role == "probe":
        epochs = "linear probe"
    elif network.training.optimizer == NO_OPTIMIZER:
        epochs = "in the joint one" if network.role == "peer" else "no training"
    details = [] if network.fold is None else [f"without fold {network.fold + 1}"]
    details += [f"from {parent}"] if parent.startswith("member") else []
    details += [f"{layer}={width}" for layer, width in network.widths.items()]
    return f"    {name:<11}{state:<11}{epochs:<18}{', '.join(details)}".rstrip()
