"""How far an ONNX file agrees with the ensemble that it was made from."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hatchrun.calibration.rule import DECISIONS
from hatchrun.inference import inputs
from hatchrun.inference.predictor import Predictor
from hatchrun.models.inspection import evaluating
from hatchrun.targets import Target
from hatchrun.utils.bars import Bar

type Inputs = list[Path] | Tensor
type Arrays = dict[str, np.ndarray]  # outputs by name, with a row for each input


class Disagreement(Exception):
    """A file does not do what its ensemble does. The message is a clause that says how."""


@dataclass(frozen=True)
class Limits:
    """How far a file may differ from its ensemble."""

    labels: float = 1  # the fraction of the inputs whose label may change
    decisions: float = 1  # likewise
    accepted: float = 1  # the fraction that only the file may accept
    mean_gap: float = math.inf  # of each output: see `_gaps`
    largest_gap: float = math.inf
    distance_gap: float = math.inf  # on average, in standard deviations


# Even in float, rounding can tip an input that lies on a threshold.
FLOAT = Limits(0.005, 0.005, 0.005, mean_gap=0.001, largest_gap=0.01)
INT8 = Limits(0.02, 0.04, 0.02, mean_gap=0.025, distance_gap=0.4)
# The label of an input that is of no class is arbitrary, but the file must not start to accept it.
INT8_ON_PATTERNS = Limits(accepted=0.02)


class Trial:
    """Some inputs, the ensemble's outputs on them, and how far a file may differ from those."""

    def __init__(
        self, ensemble: Predictor, accept_from: Any, x: Inputs, noun: str, limits: Limits
    ) -> None:
        """`accept_from` is what the ensemble's `check` returned. `noun` describes the inputs."""
        self.ensemble, self.x, self.noun, self.limits = ensemble, x, noun, limits
        with evaluating(ensemble):
            found = (ensemble.outputs(batch, accept_from=accept_from) for batch in self._batches())
            self.expected = _joined({k: v.numpy() for k, v in each.items()} for each in found)

    def take_out(self, rows: np.ndarray) -> Inputs:
        """Return these inputs, and no longer compare on them."""
        x, others = self.x, np.delete(np.arange(len(self.x)), rows)
        taken, self.x = (
            x[k.tolist()] if isinstance(x, Tensor) else [x[i] for i in k] for k in (rows, others)
        )
        self.expected = {name: values[others] for name, values in self.expected.items()}
        return taken

    def run(self, session: Any) -> str:
        """Compare every output of an onnxruntime session. Describe how it agrees, or raise."""
        names, batches = [output.name for output in session.get_outputs()], self._batches()
        # The first input goes in alone, which also tests that the batch size is free.
        first = filter(len, next(batches).tensor_split([1]))
        found = (dict(zip(names, _run(session, x), strict=True)) for x in chain(first, batches))
        agreement = _Agreement(_joined(found), self.expected, self.noun, self.ensemble.target)
        agreement.require(self.limits)
        return str(agreement)

    def _batches(self) -> Iterator[Tensor]:
        count = math.ceil(len(self.x) / self.ensemble.batch_size)
        yield from Bar(batches(self.x, self.ensemble), "Checking", count)


def batches(x: Inputs, ensemble: Predictor) -> Iterator[Tensor]:
    """Image files or a tensor, as the file takes them."""
    manifest, size = ensemble.manifest, ensemble.batch_size
    dtype = manifest.example().dtype
    for batch in inputs.batches(x, size, manifest.geometry, dtype=manifest.input_dtype):
        yield batch.to(dtype).contiguous()


class _Agreement:
    """A file's outputs beside the ensemble's, on the same inputs."""

    def __init__(self, found: Arrays, expected: Arrays, noun: str, target: Target) -> None:
        self.count, self.noun = len(next(iter(found.values()))), noun
        self.gaps = {k: _gaps(k, found[k], expected) for k in found if k != "decision"}
        self.changed: dict[str, int] = {}
        self.accepted = 0  # by the file alone
        if "probs" in found:
            differs = target.answers(found["probs"]) != target.answers(expected["probs"])
            fractions = differs.reshape(self.count, -1).mean(1)
            # Some pixel of a mask always lies on the threshold, so a few may change.
            self.changed["label"] = int((fractions > 0.01).sum())
        if "decision" in found:
            changed = found["decision"][found["decision"] != expected["decision"]]
            self.changed["decision"] = len(changed)
            self.accepted = int((changed == DECISIONS.index("accept")).sum())

    def require(self, limits: Limits) -> None:
        """Raise at the first difference that is beyond its limit."""
        inputs = f"{self.count:,} {self.noun}"
        for count, limit, what in (
            (self.changed.get("label", 0), limits.labels, "get another label"),
            (self.changed.get("decision", 0), limits.decisions, "get another decision"),
            (self.accepted, limits.accepted, "become accept"),
        ):
            # A few inputs say little about a fraction, so allow one standard deviation more.
            if count > math.ceil(limit * self.count + math.sqrt(limit * self.count)):
                raise Disagreement(f"{count:,} of {inputs} {what}")
        for name, gaps in self.gaps.items():
            limit = limits.distance_gap if name == "distance" else limits.mean_gap
            if gaps.mean() > limit or gaps.max() > limits.largest_gap:
                raise Disagreement(f"on {inputs}, {_described(name, gaps)}")

    def __str__(self) -> str:
        same = [
            f"{name} on {self.count - changed:,} ({1 - changed / self.count:.1%})"
            for name, changed in self.changed.items()
        ]
        gap = _described(*next(iter(self.gaps.items())))
        if not same:
            return f"On {self.count:,} {self.noun}, {gap}."
        accepted = f"; {self.accepted:,} became accept" if "decision" in self.changed else ""
        return (
            f"Of {self.count:,} {self.noun}, it agrees with the ensemble's {' and '.join(same)}"
            f"{accepted}. {gap.capitalize()}."
        )


def _gaps(name: str, found: np.ndarray, expected: Arrays) -> np.ndarray:
    """[N]: how far one output differs, in a unit in which 1 is a gross error."""
    ours, theirs = found.astype(float), expected[name].astype(float)
    if name == "variance":
        ours, theirs = np.sqrt(ours), np.sqrt(theirs)
    # NaN or infinity in only one of the two is the worst of gaps.
    agrees = np.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
    with np.errstate(invalid="ignore"):
        gaps = np.abs(ours - theirs)
        if name in ("mean", "variance"):
            # A regression has its own units. It is measured by the width of a 95 % interval, which
            # must not be so narrow that float32's rounding would count.
            mean, width = expected["mean"], 4 * np.sqrt(expected["variance"])
            gaps = (gaps - 1e-6 * np.abs(mean)).clip(0)
            gaps /= np.maximum(width, 0.1 * mean.std(0) + 1e-5 * np.abs(mean)).clip(1e-30)
    gaps = np.where(agrees, 0, np.where(np.isnan(gaps), np.inf, gaps)).reshape(len(gaps), -1)
    if name in ("entropy", "mutual_information"):  # at most ln K nats
        gaps /= max(1, math.log(expected["probs"].shape[1]))
    return gaps.max(1) if name == "probs" else gaps.mean(1)


def _described(name: str, gaps: np.ndarray) -> str:
    subject = "probabilities differ" if name == "probs" else f"`{name}` differs"
    unit = " of a 95 % interval's width" if name in ("mean", "variance") else ""
    return f"{subject} by {gaps.mean():.2g}{unit} on average, and by {gaps.max():.2g} at most"


def _joined(batches: Iterable[Arrays]) -> Arrays:
    found = list(batches)
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]}


def session_of(content: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come as exceptions too
    try:
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no other base class
        raise _cannot_run(error) from error


def _run(session: Any, batch: Tensor) -> list[np.ndarray]:
    try:
        return session.run(None, {"input": batch.numpy()})
    except Exception as error:
        raise _cannot_run(error) from error


def _cannot_run(error: Exception) -> Disagreement:
    return Disagreement(f"onnxruntime cannot run it ({str(error).strip().splitlines()[0]})")
