"""The plan as it is printed before training."""

from collections.abc import Sequence

from hatchrun.data.scan import abbreviate
from hatchrun.experiment.runs import Run
from hatchrun.methods.spec import NetworkSpec
from hatchrun.train.store import Store

ORIGINS = {"scratch": "from scratch", "pretrained": "pretrained", "checkpoint": "your checkpoint"}


def overview(runs: Sequence[Run], store: Store) -> str:
    """Each task, each run, and each network under the first run that needs it."""
    lines: list[str] = []
    seen: dict[str, NetworkSpec] = {}
    task = None
    for run in runs:
        if run.task is not task:
            task = run.task
            lines += _task(run)
        settings = run.settings
        typed = [f"{key}={value}" for key, value in run.changed.items() if "task." not in key]
        facts = [f"recipe={settings.recipe.name}", f"seed={settings.seed}", *typed]
        new = {name: net for name, net in run.plan.networks.items() if net.key not in seen}
        shared = len(run.plan.networks) - len(new)
        lines.append(
            f"  {settings.method.name} ×{run.size}: {' '.join(facts)}"
            + (" (shortened)" if run.shortened else "")
            + (f"; shares {shared} above" if shared else "")
        )
        lines += [_network(name, network, store) for name, network in new.items()]
        seen |= {network.key: network for network in new.values()}
    missing = sum(bool(net.training) and store.record(net) is None for net in seen.values())
    return "\n".join([*lines, f"Networks: {missing} to train, {len(seen) - missing} stored"])


def _task(run: Run) -> list[str]:
    task, chosen = run.task, run.settings.task
    splits, geometry, scaling = task.splits, task.geometry, task.scaling
    mean, std = (" ".join(f"{x:.3f}" for x in values) for values in (scaling.mean, scaling.std))
    held_out = len(splits.tuning) + len(splits.conformal)
    return [
        f"{chosen.name}: {chosen.model}, {ORIGINS[task.info.weights]}; "
        f"{len(splits.classes)} classes; {len(splits.train):,} training, "
        f"{held_out:,} held-out, {len(splits.test):,} test images",
        *([f"  classes {abbreviate(splits.classes, 6)}"] if chosen.path else []),
        f"  input {geometry.channels}×{geometry.size}×{geometry.size}, mean {mean}, std {std}",
    ]


def _network(name: str, network: NetworkSpec, store: Store) -> str:
    if network.training is None:
        return f"    {name:<11}as given"
    state = "to train"
    if store.record(network):
        state = "stored"
    elif store.checkpoint(network).exists():
        state = "to resume"
    epochs = f"{'up to ' if network.match else ''}{network.training.epochs:.4g} epochs"
    widths = ", ".join(f"{layer}={width}" for layer, width in network.widths.items())
    return f"    {name:<11}{state:<11}{epochs:<18}{widths}".rstrip()
