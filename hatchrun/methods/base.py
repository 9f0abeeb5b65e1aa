"""The parts of an ensemble method, each with a default."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from hatchrun.utils.checksummed import Tensors

if TYPE_CHECKING:
    from hatchrun.methods.planner import Planner
    from hatchrun.methods.spec import NetworkSpec, Plan

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Method:
    """An ensemble method. A subclass gives a `plan`, and overrides the other parts as it needs.

    The other parts apply to the networks that the plan marks with `method=self`, which puts the
    method into their keys in the store. Unmarked networks use the defaults, so that different
    methods can share them.

    `head` is always the model's last layer, or None if that is not a `Linear` one.
    """

    name: ClassVar[str] = ""
    # The `method.*` settings that change how it trains. Their values are in `options`.
    settings: ClassVar[tuple[str, ...]] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def plan(self, planner: "Planner") -> "Plan":
        """Which networks to train, and from which parents."""
        raise NotImplementedError

    def key_fields(self) -> dict[str, Any]:
        """What it adds to the key of a network that is marked with it."""
        return {"method": [self.name, self.options]} if self.name else {}

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        """The network, from a copy of the task's model that has been widened as planned.

        Raise HatchrunError if the method cannot serve this model.
        """
        return model

    def loss(self, network: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Tensor:
        """The training loss on one batch."""
        return loss(network(x), y)

    def collect(
        self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], progress: float
    ) -> None:
        """Called after each epoch, with the share of training that is done: 1 at the end.

        Keep what you collect in buffers that `build` added. They are checkpointed, stored and saved
        with the weights. `batches` reads the training data only if it is iterated over.
        """

    def body(self, network: nn.Module, head: str | None) -> nn.Module:
        """The part of a network that runs once for each input. The store keeps its outputs."""
        return network

    def draw(self, spec: "NetworkSpec", samples: int, head: nn.Module | None) -> Tensors:
        """The random draws behind a plan's `samples`, a row for each. They are saved too."""
        return {}

    def member_outputs(self, outputs: Tensor, head: nn.Module | None, draws: Tensors) -> Tensor:
        """From the bodies' outputs, [networks, N, ...], to the members', [members, N, ...].

        Given no `draws`, the first member must be the first network as it is.
        """
        return outputs

    def sampling_cost(self, samples: int, head: nn.Module | None) -> int:
        """The multiply-adds of a prediction, beyond one forward pass of each network."""
        return 0
