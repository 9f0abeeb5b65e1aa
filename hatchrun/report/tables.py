"""The report's tables, as data frames. A row's index is its setup's position in the list."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hatchrun.metrics import METRICS
from hatchrun.report.differences import SCORES, Difference, among_best
from hatchrun.report.paper import published
from hatchrun.report.setups import Setup, costs, family, shown
from hatchrun.runfolder import FinishedRun
from hatchrun.utils.files import escape_formula

_SCORES = [
    *METRICS,
    *["calibrated_acc", "calibrated_nll", "calibrated_ece", "temperature"],
    *["single_acc", "single_nll", "aurc"],
    *["conformal_coverage", "conformal_set_size", "val_acc", "val_nll"],
]
_INTERVALS = [
    f"{name}_{end}"
    for name in (*METRICS, "calibrated_nll", "calibrated_ece")
    for end in ("low", "high")
]
_COSTS = [
    *["epochs", "relative_cost", "seconds", "extra_cost", "train_multiply_adds"],
    *["relative_multiply_adds", "prediction_parameters", "prediction_multiply_adds"],
    "extra_multiply_adds",
]
_DIVERSITY = ["mean_jsd", "max_jsd"]
PARTIAL_COST = "Leaves out the checkpoint's own training, whose cost is unknown."


def tabulate(
    setups: list[Setup], differences: Sequence[Difference] = ()
) -> dict[str, pd.DataFrame]:
    """Every table, by file name. The last three are empty without such results."""
    scores, intervals = _SCORES, _INTERVALS
    if any(setup.run.scatter for setup in setups):
        scores = [*scores, "rmse", "mae", "single_rmse", "val_rmse"]
        intervals = [*intervals, "rmse_low", "rmse_high", "mae_low", "mae_high"]
    table1 = _over_seeds(
        setups, lambda run: [run.scores], scores + intervals, spread=scores
    ).assign(
        conformal_level=[setup.run.coverage for setup in setups],
        conformal_note=[setup.run.conformal_note for setup in setups],
        among_best=[among_best(setup, differences) for setup in setups],
    )
    table2 = _over_seeds(
        setups, lambda run: [costs(run)], _COSTS, spread=["relative_cost", "seconds"]
    )
    table2 = table2.astype({"prediction_parameters": int, "prediction_multiply_adds": int}).assign(
        cost_note=[PARTIAL_COST if setup.cost_is_partial else "" for setup in setups]
    )
    table3 = _over_seeds(setups, _diversity, _DIVERSITY)
    shift = _over_seeds(
        setups, lambda run: run.shift, METRICS, ["source", "corruption", "severity"]
    )
    return {
        # The paper's Table 4 extends its Table 1 to other sizes.
        "table1": _beside_paper(table1, setups, (1, 4), METRICS),
        "table2": _beside_paper(table2, setups, (2,), ["relative_cost"]),
        "table3": _beside_paper(table3, setups, (3,), _DIVERSITY),
        "table4": _beside_paper(_table4(setups), setups, (4,), METRICS),
        "frontier": _frontier(setups),
        "differences": _differences(setups, differences),
        "shift": shift,
        "ood": _over_seeds(setups, _detection, ["auroc", "aupr", "fpr95"], ["ood", "score"]),
    }


def to_csv(frame: pd.DataFrame) -> str:
    cells = [[escape_formula(cell) for cell in row] for row in frame.to_numpy(dtype=object)]
    safe = pd.DataFrame(cells, columns=frame.columns, dtype=object)
    return safe.to_csv(index=False, lineterminator="\n")


def _over_seeds(
    setups: list[Setup],
    rows_of: Callable[[FinishedRun], list[dict[str, Any]]],
    values: list[str],
    by: Sequence[str] = (),
    spread: list[str] | None = None,
) -> pd.DataFrame:
    """A row for each setup and each value of the columns `by`, with means over its seeds.

    The columns `spread`, by default all of `values`, also get their standard deviation.
    """
    records = [
        {"setup": i, **row} for i, s in enumerate(setups) for run in s.runs for row in rows_of(run)
    ]
    rows = pd.DataFrame(records, columns=["setup", *by, *values])
    grouped = rows.astype(dict.fromkeys(values, float)).groupby(["setup", *by], sort=False)
    means, deviations = grouped[values].mean(), grouped[spread or values].std().add_suffix("_std")
    scores = pd.concat([grouped.size().rename("seeds"), means, deviations], axis=1)
    scores = scores.reset_index(list(by))
    identity = pd.DataFrame(
        {
            key: [getattr(setup.run, key) for setup in setups]
            for key in ("task", "method", "ensemble_size", "recipe", "shortened")
        }
    ).join(pd.DataFrame([setup.defaults | setup.differences for setup in setups], dtype=object))
    identity = identity.loc[scores.index].set_axis(scores.index)
    return pd.concat([identity.iloc[:, :3], scores, identity.iloc[:, 3:]], axis=1)


def _beside_paper(
    table: pd.DataFrame, setups: list[Setup], numbers: tuple[int, ...], values: list[str]
) -> pd.DataFrame:
    sizes = zip(table.index, table["ensemble_size"], strict=True)
    found = [published(setups[i].run, numbers, size) for i, size in sizes]
    columns = [f"paper_{value}" for value in values]
    return table.assign(**{key: [row.get(key, np.nan) for row in found] for key in columns})


def _differences(setups: list[Setup], differences: Sequence[Difference]) -> pd.DataFrame:
    found = {id(run): each for each in differences for run in each.setup.runs}
    columns = [f"{score}_difference{end}" for score in SCORES for end in ("", "_low", "_high")]

    def rows_of(run: FinishedRun) -> list[dict[str, Any]]:
        if (each := found.get(id(run))) is None:
            return []
        row = {"against": each.against.variant(each.against.run.method), "verdict": each.verdict}
        return [row | dict(zip(columns, (*each.nll, *each.acc), strict=True))]

    table = _over_seeds(setups, rows_of, columns, ["against", "verdict"])
    return table.drop(columns=[f"{column}_std" for column in columns])


def _diversity(run: FinishedRun) -> list[dict[str, float]]:
    count = len(run.jsd)
    pairs = np.reshape(run.jsd, (count, count))[np.triu_indices(count, 1)]
    return [{"mean_jsd": pairs.mean(), "max_jsd": pairs.max()} if len(pairs) else {}]


def _detection(run: FinishedRun) -> list[dict[str, Any]]:
    return [{"ood": shown(name), **row} for name in run.ood for row in run.ood[name]["scores"]]


def _table4(setups: list[Setup]) -> pd.DataFrame:
    def rows_of(run: FinishedRun) -> list[dict[str, float]]:
        return [{"members": size, **row} for size, row in enumerate(run.by_size, 1)]

    scores = dict.fromkeys([*METRICS, *(name for setup in setups for name in setup.metrics)])
    table = _over_seeds(setups, rows_of, list(scores), ["members"])
    table["full_size"] = table["ensemble_size"]
    table["ensemble_size"] = table.pop("members")
    families = [family(setup.run) for setup in setups]
    repeated = [
        i
        for i, setup in enumerate(setups)
        if any(
            f == families[i] and _starts(s, setup) for s, f in zip(setups, families, strict=True)
        )
    ]
    return table.drop(index=repeated)


def _starts(larger: Setup, smaller: Setup) -> bool:
    """Whether, at each of its seeds, `smaller` consists of the first members of `larger`."""
    size = len(smaller.run.by_size)
    curves = {run.seed: [row["nll"] for row in run.by_size[:size]] for run in larger.runs}
    return len(larger.run.by_size) > size and all(
        run.seed in curves and np.allclose(curves[run.seed], [row["nll"] for row in run.by_size])
        for run in smaller.runs
    )


def _frontier(setups: list[Setup]) -> pd.DataFrame:
    spent = [
        "relative_cost",
        "extra_cost",
        "relative_multiply_adds",
        "seconds",
        "extra_multiply_adds",
    ]
    table = _over_seeds(
        setups, lambda run: [costs(run) | run.scores], [*spent, "acc", "nll"], spread=["acc", "nll"]
    ).drop(columns="budget", errors="ignore")
    table.insert(2, "recipe", table.pop("recipe"))
    table.insert(3, "budget", [setup.run.settings.get("budget", np.nan) for setup in setups])
    equivalents, bounds = zip(*(_equivalent(setup, setups) for setup in setups), strict=True)
    return table.assign(deep_ensemble_equivalent=equivalents, equivalent_bound=bounds)


def _equivalent(setup: Setup, setups: list[Setup]) -> tuple[float, str]:
    """The size of the paper-recipe deep ensemble that matches this setup's NLL.

    The second value is "at least" or "at most" if the size is only a bound, and otherwise empty.
    """

    def problem(run: FinishedRun) -> tuple[Any, ...]:
        return run.task, run.settings.get("data"), run.unit_epochs

    references = [
        other
        for other in setups
        if (other.run.method, other.run.recipe) == ("deep_ens", "paper")
        and problem(other.run) == problem(setup.run)
    ]
    if not references:
        return np.nan, ""
    largest = max(references, key=lambda s: (s.run.ensemble_size, -len(s.run.changed), len(s.runs)))
    curve, nll = np.array(largest.curve("nll")), setup.mean("nll")
    # The curve comes from float32 outputs, so the reference's own NLL is on it only up to rounding.
    equal = np.isclose(curve, nll)
    reached = equal | (curve < nll)
    if not reached.any():
        return float(len(curve)), "at least"
    after = int(reached.argmax())  # a noisy curve may cross again; the first crossing counts
    if equal[after]:
        return after + 1.0, ""
    if after == 0:
        return 1.0, "at most"
    return after + float((curve[after - 1] - nll) / (curve[after - 1] - curve[after])), ""
