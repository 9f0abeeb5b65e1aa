"""Finding finished runs, and grouping those that differ only in their seed."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from hatchrun.metrics import METRICS, VALUE_METRICS
from hatchrun.runfolder import RUN_FILE, FinishedRun, read_run
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest

METHODS = {
    "vanilla": "Vanilla",
    "mc_dropout": "MC-Dropout",
    "laplace": "Laplace",
    "swag": "SWAG",
    "batch_ensemble": "BatchEnsemble",
    "mimo": "MIMO",
    "snapshot": "Snapshot",
    "deep_ens": "Deep Ens",
    "hatch_a": "Hatch Ens A",
    "hatch_b": "Hatch Ens B",
    "hatch_chain": "Hatch Chain",
}


@dataclass(frozen=True)
class Setup:
    """One row of Table 1: the same experiment at one or more seeds."""

    runs: list[FinishedRun]  # by seed
    differences: dict[str, Any]  # this setup's values of the settings that vary within its task
    name_recipe: bool  # false where every run of its task has the paper's recipe
    # The varying settings that it leaves at their defaults, which its label may omit.
    defaults: dict[str, Any]

    @property
    def run(self) -> FinishedRun:
        """The run with the lowest seed. All the runs have the same settings."""
        return self.runs[0]

    def variant(self, method: str) -> str:
        """`method`, followed by the settings that tell this setup from the others of its task."""
        run, values = self.run, self.run.defaults | self.run.settings
        notes = [f"recipe={run.recipe}"] if self.name_recipe else []
        notes += [
            f"{key.removeprefix('method.')}={v}"
            for key, v in self.differences.items()
            if key != "method.samples"
        ]
        notes += ["partly re-initialised"] if values.get("method.keep", 1) < 1 else []
        notes += ["shortened"] if run.shortened else []
        size = f" ×{run.ensemble_size}" if run.method != "vanilla" else ""
        # If a method draws samples, `ensemble_size` only decides how many of them Table 4 shows.
        if samples := values.get("method.samples"):
            size = f", {samples} samples"
            notes += [f"ensemble_size={run.ensemble_size}"] * (run.ensemble_size != 5)
        return method + size + (f" ({', '.join(notes)})" if notes else "")

    def label(self) -> str:
        return self.variant(METHODS.get(self.run.method, self.run.method))

    @property
    def metrics(self) -> list[str]:
        """The scores of its kind of target. The first is the one that people ask for."""
        return VALUE_METRICS if self.run.scatter else METRICS

    def values(self, name: str) -> list[float]:
        """A score or a cost, at each seed."""
        return [(run.scores | costs(run))[name] for run in self.runs]

    def mean(self, name: str) -> float:
        return fmean(self.values(name))

    def standard_error(self, name: str) -> float | None:
        return stdev(self.values(name)) / len(self.runs) ** 0.5 if len(self.runs) > 1 else None

    def curve(self, name: str) -> list[float]:
        """The mean score of the first 1, 2, ... members."""
        sizes = zip(*(run.by_size for run in self.runs), strict=True)
        return [fmean(seed[name] for seed in size) for size in sizes]

    @property
    def held_out_nll(self) -> float:
        """The mean NLL on held-out data, which ranks the setups.

        Infinite if nothing was held out.
        """
        return fmean(run.scores.get("val_nll", math.inf) for run in self.runs)

    @property
    def shown_nll_column(self) -> str:
        return "calibrated_nll" if self.run.shows_calibrated else "nll"

    @property
    def shown_nll(self) -> float:
        return self.mean(self.shown_nll_column)

    @property
    def single_name(self) -> str:
        """The label of the single network that the ensemble is compared with.

        With `method.models` it names the first architecture, which need not be the best.
        """
        models = self.run.settings.get("method.models")
        return f"single {shown(models[0])}" if models else "single network"

    @property
    def single_cost(self) -> float:
        """The relative cost of the single network, including its ancestors and its shared trunk."""
        networks = self.run.networks
        single = next((i for i, x in enumerate(networks) if x.get("is_single")), 0)
        trunks = [network for network in networks if network.get("is_trunk")]
        return self.run.relative_multiply_adds([*networks[: single + 1], *trunks[:1]])

    @property
    def cost_is_partial(self) -> bool:
        """Whether the setup starts from a checkpoint trained elsewhere, at an unknown cost."""
        return any(x["existed"] and x["epochs"] == 0 for x in self.run.networks)


def costs(run: FinishedRun) -> dict[str, float]:
    extra = run.relative_multiply_adds(x for x in run.networks if not x["existed"])
    return run.cost | {"extra_multiply_adds": extra}


def load(directory: Path, folders: Sequence[Path] | None) -> tuple[list[Setup], list[str]]:
    """The setups in `folders`, or else under `directory`, and a message for each run skipped."""
    runs, skipped = [], []
    for folder in _find(directory) if folders is None else folders:
        try:
            runs.append(read_run(folder))
        except HatchrunError as error:
            skipped.append(str(error))
    if not runs:
        missing = f"No finished run under {directory}: a finished run's folder has a {RUN_FILE}."
        raise HatchrunError("\n".join(skipped) or missing)
    setups = []
    for of_task in group(sorted(runs, key=_order), lambda run: run.task):
        varying = _varying(of_task)
        name_recipe = any(run.recipe != "paper" for run in of_task)
        changed = defaultdict[tuple[str, str], set[str]](set)  # by any run of a method and recipe
        for run in of_task:
            changed[run.method, run.recipe].update(run.changed)
        for same in group(of_task, lambda run: (run.ensemble_size, family(run))):
            seeds = [_merge(copies) for copies in group(same, lambda run: run.seed)]
            first = seeds[0]
            defaults = {key: shown(x) for key, x in first.defaults.items() if key in varying}
            swept = changed[first.method, first.recipe] & defaults.keys()
            values = {key: first.defaults[key] for key in swept} | _settings(first)
            differences = {key: shown(values[key]) for key in varying if key in values}
            setups.append(Setup(seeds, differences, name_recipe, defaults))
    return setups, skipped


def group[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items with equal keys, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def ranked(setups: Iterable[Setup]) -> list[Setup]:
    """Sorted by held-out NLL, the best first.

    Ranking by test scores would make the winner's test scores look better than they are.
    """
    return sorted(setups, key=lambda setup: setup.held_out_nll)


def family(run: FinishedRun) -> str:
    """A key that is equal for runs that differ only in their seed and ensemble size."""
    return digest([run.task, run.method, run.recipe, run.shortened, _settings(run)])


def comparable(setups: Iterable[Setup]) -> dict[str, list[Setup]]:
    """Setups by task. A task that was run on several sets of images has a title for each."""
    titled = {}
    for of_task in group(setups, lambda setup: setup.run.task):
        by_data = group(of_task, lambda setup: str(setup.run.settings.get("data")))
        for same_data in by_data:
            data = f" (data={same_data[0].differences.get('data')})" if len(by_data) > 1 else ""
            titled[same_data[0].run.task + data] = same_data
    return titled


def shown(value: Any) -> Any:
    """A setting as one cell of a table. Reports get passed on, so paths lose their folders."""
    if isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if re.fullmatch("[0-9a-f]{16,}", text):
        return text[:8]
    # Drop the folders, except from a timm name. The digest tells apart two files of one name.
    short = re.sub(r"""^(?!timm/[^/]*$)[^"]*[/\\](?=[^"/\\])""", "", text)
    return text if short == text else f"{short} #{digest(value)[:4]}"


def _find(directory: Path) -> list[Path]:
    found = []
    for folder, subfolders, files in os.walk(directory):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if RUN_FILE in files:
            found.append(Path(folder))
    return found


def _settings(run: FinishedRun) -> dict[str, Any]:
    return {"report.ece_bins": run.ece_bins, "report.coverage": run.coverage, **run.settings}


def _order(run: FinishedRun) -> tuple[Any, ...]:
    rank = list(METHODS).index(run.method) if run.method in METHODS else len(METHODS)
    settings = [
        (key, 0, value, "") if isinstance(value, int | float) else (key, 1, 0, str(value))
        for key, value in sorted(run.settings.items())
    ]
    recipe = run.recipe != "paper", run.recipe
    return run.task, recipe, rank, run.method, settings, run.ensemble_size, run.seed, run.finished


def _merge(copies: list[FinishedRun]) -> FinishedRun:
    """The latest of several copies of one run.

    It also gets the shift and OOD results of every copy that has the same networks.
    """
    latest = max(copies, key=lambda run: run.finished)
    keys = [network["key"] for network in latest.networks]
    same = [run for run in copies if [network["key"] for network in run.networks] == keys]
    shift = {(r["source"], r["corruption"], r["severity"]): r for run in same for r in run.shift}
    ood = {name: found for run in same for name, found in run.ood.items()}
    return replace(latest, shift=list(shift.values()), ood=ood)


def _varying(runs: list[FinishedRun]) -> list[str]:
    """The settings worth a column: not those that merely follow from the method or the recipe."""
    keys: set[str] = set()
    for alike in group(runs, lambda run: (run.method, run.recipe)):
        first = _settings(alike[0])
        for other in map(_settings, alike[1:]):
            keys |= {key for key in first | other if first.get(key, ...) != other.get(key, ...)}
    # These get a column even if they differ only between methods or recipes.
    for key in {"data", "report.ece_bins", "report.coverage"}.union(*(run.changed for run in runs)):
        if len({str(values.get(key)) for values in map(_settings, runs)}) > 1:
            keys.add(key)
    return sorted(keys)
