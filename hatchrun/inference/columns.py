"""The CSV columns that `hatchrun predict` and a run's predictions.csv share."""

import json
from collections.abc import Sequence

import numpy as np

from hatchrun import metrics
from hatchrun.utils.files import escape_formula


def prediction_columns(
    paths: Sequence[object],
    classes: Sequence[str],
    probs: np.ndarray,
    mutual_information: np.ndarray,
    *,
    sets: np.ndarray | None = None,
    unfamiliar: np.ndarray | None = None,
    decision: Sequence[str] | np.ndarray | None = None,
    with_probs: bool = False,
) -> dict[str, list[str]]:
    """The cells of each column, by heading. An argument that is None has no column."""
    entropy = metrics.entropy(probs) + 0.0  # adding 0 turns -0 into 0
    table = {
        "path": [escape_formula(str(path)) for path in paths],
        "label": [escape_formula(classes[k]) for k in probs.argmax(1)],
        "confidence": _numbers(probs.max(1)),
        "entropy": _numbers(entropy),
        # Disagreement is a part of the entropy, which temperature scaling may have lowered.
        "mutual_information": _numbers(np.minimum(mutual_information, entropy)),
    }
    if unfamiliar is not None:
        table["unfamiliar"] = [str(bool(flag)) for flag in unfamiliar]
    if decision is not None:
        table["decision"] = list(map(str, decision))
    if sets is not None:
        chosen = map(np.flatnonzero, sets)
        ranked = (k[np.argsort(-p[k], kind="stable")] for k, p in zip(chosen, probs, strict=True))
        table["set"] = [json.dumps([classes[k] for k in s], ensure_ascii=False) for s in ranked]
    if with_probs:
        table |= {f"p_{name}": _numbers(p) for name, p in zip(classes, probs.T, strict=True)}
    return table


def _numbers(values: np.ndarray) -> list[str]:
    return [f"{value:.6g}" for value in values.tolist()]
