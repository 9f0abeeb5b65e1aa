"""All that differs between classes, multi-label targets and regression."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import Tensor

from hatchrun.calibration.outputs import OutOfFold, Outputs


class Target(ABC):
    """A kind of target, with its calibration. A new instance is not calibrated yet."""

    classifies: ClassVar[bool] = False  # each sample is in exactly one class
    loss: ClassVar[Callable[..., Tensor]]  # unless the user gives another
    manifest_field: ClassVar[str]  # where a saved ensemble holds the calibration
    # The entries of `summarise` that an ONNX file gives, and that calling an ensemble returns.
    onnx_outputs: ClassVar[tuple[str, ...]]
    call_outputs: ClassVar[tuple[str, ...]]
    calibration: Any

    def member(self, outputs: Tensor) -> Tensor:
        """One member's outputs, in the form that `pool` gives for all of them."""
        return outputs

    @abstractmethod
    def pool(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the members' outputs, which are [M, N, ...], and their disagreement."""

    @abstractmethod
    def calibrated(
        self, tuning: Outputs | None, conformal: Outputs | None, folds: OutOfFold | None = None
    ) -> Self:
        """A copy that is calibrated on the two halves of the held-out samples, and on any folds."""

    @abstractmethod
    def summarise(self, members: Tensor, calibrated: bool) -> dict[str, Tensor]:
        """The prediction and its uncertainty, by name. This can be differentiated and exported."""

    @abstractmethod
    def check(self, coverage: float | None, max_error: float | None) -> float | None:
        """Raise unless these can be promised. Return the threshold that `max_error` needs."""

    def decisions(self, found: dict[str, Tensor], accept_from: float) -> Tensor:
        """[N] of indices into `DECISIONS`. Only a kind whose `check` gives a threshold has any."""
        raise NotImplementedError

    @abstractmethod
    def prediction(self, found: dict[str, Tensor], coverage: float | None) -> Any:
        """What `predict` returns, from the tensors that the ensemble computed."""

    @abstractmethod
    def scores(self, outputs: Outputs) -> dict[str, float]:
        """The main scores, before calibration."""
