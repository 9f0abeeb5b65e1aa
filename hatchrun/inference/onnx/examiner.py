"""Choosing the inputs on which a file must agree with its ensemble, and holding it to them."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from hatchrun.inference.onnx import comparison, stand_ins
from hatchrun.inference.onnx.comparison import Inputs, Trial
from hatchrun.inference.predictor import Predictor
from hatchrun.utils.errors import HatchrunError

ENOUGH_REAL = 20  # with fewer real inputs than this, made-up ones are compared too
# Float is right or grossly wrong, which a few inputs show. The error of int8 has to be measured.
STAND_INS = {"float": 4, "int8": 12}
SCALE_INPUTS = 64  # at most, that set the convolutions' scales


class Examiner:
    """Compares files with one ensemble: on random patterns, and on real inputs or stand-ins."""

    def __init__(self, ensemble: Predictor, accept_from: Any, real: Inputs, int8: bool) -> None:
        """`accept_from` is what the ensemble's `check` returned. `real` may be empty."""
        self.ensemble, trial = ensemble, partial(Trial, ensemble, accept_from)
        limits = comparison.INT8 if int8 else comparison.FLOAT
        count = STAND_INS["int8" if int8 else "float"]
        self.noun = "images" if ensemble.manifest.geometry else "inputs"
        self.real = trial(real, self.noun, limits) if len(real) else None
        self.patterns = trial(
            stand_ins.patterns(ensemble, count),
            f"random {self.noun}",
            comparison.INT8_ON_PATTERNS if int8 else limits,
        )
        self.made_up: Trial | None = None
        # The graph also gives these while it is compared, but the file does not.
        self.extra_outputs: list[str] = []
        if len(real) >= ENOUGH_REAL:
            return
        flags_inputs = {"decision", "unfamiliar"} <= self.patterns.expected.keys()
        if len(x := stand_ins.familiar(ensemble, count)) >= count // 2:
            self.made_up = trial(x, f"made-up {self.noun}", limits)
            # Stand-ins lie well inside the limit for `unfamiliar`, where real inputs come close to
            # it. So their decisions would not show a shift in the distance.
            self.extra_outputs = ["distance"] if int8 and flags_inputs else []
        elif int8 or (flags_inputs and not self.real):
            raise HatchrunError(
                f"{'--int8' if int8 else '--max-error'} must be checked on inputs like the real "
                f"ones, and none could be made up for this ensemble. Add {self._check_option}."
            )

    @property
    def other_way_out(self) -> str:
        """The end of a sentence on what to do, after a file has failed."""
        return f", or have it judged on real inputs: {self._check_option}" if self.made_up else ""

    @property
    def _check_option(self) -> str:
        source = "images" if self.ensemble.manifest.geometry else "inputs in a .csv or .npy file"
        return f"--check with at least {ENOUGH_REAL} {source}"

    def set_aside(self) -> list[Tensor]:
        """Batches to set fixed scales on, which are then not compared on. There may be none.

        A value beyond its scale is cut off, which could make an odd image look familiar. So the
        scales also cover the most extreme images.
        """
        is_image, trial = bool(self.ensemble.manifest.geometry), self.made_up or self.real
        if not trial or (self.made_up and not is_image):  # then the inputs' range is unknown
            return []
        count = min(SCALE_INPUTS, len(trial.x) // 4)
        x = trial.take_out(np.linspace(0, len(trial.x) - 1, count).astype(int))
        trial.noun = f"{trial.noun} ({count} others set the scales)"
        sources = [x, stand_ins.extremes(self.ensemble)] if is_image else [x]
        return [batch for each in sources for batch in comparison.batches(each, self.ensemble)]

    def passed(self, graph: Any) -> tuple[bytes, list[str]]:
        """The file's bytes, and sentences on how they agree. Raises `Disagreement` if they do not.

        The graph loses its extra outputs.
        """
        if self.made_up and self.extra_outputs:
            self.made_up.run(comparison.session_of(graph.SerializeToString()))
            del graph.graph.output[-len(self.extra_outputs) :]
        content = graph.SerializeToString()
        session = comparison.session_of(content)
        sentences = [trial.run(session) for trial in (self.real, self.made_up) if trial]
        on_patterns = self.patterns.run(session)
        if not self.real:
            sentences = [*(sentences or [on_patterns]), f"--check compares on real {self.noun}."]
        return content, sentences
