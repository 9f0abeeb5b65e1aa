"""The parts of an ensemble method, each with a default."""

import pickle
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from hatchrun.utils import pickling
from hatchrun.utils.checksummed import Tensors

if TYPE_CHECKING:
    from hatchrun.methods.planner import Planner
    from hatchrun.methods.spec import NetworkSpec, Plan

type Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Method:
    """An ensemble method. A subclass gives a `plan`, and overrides the other parts as it needs.

    The other parts apply to the networks that the plan marks with `method=self`, which puts the
    method into their keys in the store. Unmarked networks use the defaults, so that different
    methods can share them.

    `head` is always the model's last layer, or None if that is not a `Linear` one.
    """

    name: ClassVar[str] = ""
    # The `method.*` settings that it reads, whose values are in `options`. A user's own method
    # gives a dict, with each one's default.
    settings: ClassVar[Collection[str]] = ()
    collections: ClassVar[int] = 0  # if set, `collect` is called this often, at even intervals
    # Whether after `build` the first and last layers still compute just what their weights say.
    keeps_layers: ClassVar[bool] = False
    options: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # the digest of a user's own code

    @classmethod
    def overrides(cls, *parts: str) -> bool:
        return any(getattr(cls, part) is not getattr(Method, part) for part in parts)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle can carry a class from a user's file to a worker, which could not import it.
        return _unpickle, (pickling.dumps(type(self)), self.options, self.source)

    def plan(self, planner: Planner) -> Plan:
        """Which networks to train, and from which parents."""
        raise NotImplementedError

    def key_fields(self) -> dict[str, Any]:
        """What it adds to the key of a network that is marked with it."""
        return {} if type(self) is Method else {"method": [self.name, self.options]}

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        """The network, from a copy of the task's model that has been widened as planned.

        Raise HatchrunError if the method cannot serve this model.
        """
        return model

    def check(self, network: nn.Module, example: Tensor) -> None:
        """Raise HatchrunError if a run of the built network shows that it cannot be served."""

    def loss(self, network: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Tensor:
        """The training loss on one batch."""
        return loss(network(x), y)

    def collect(
        self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], progress: float
    ) -> None:
        """Called after each epoch, with the share of training that is done: 1 at the end.

        Keep what you collect in buffers that `build` added. They are checkpointed, stored and saved
        with the weights. `batches` reads the training data, shuffled, only if it is iterated over.
        """

    def tune(self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Called last, with the held-out data that also sets the temperature, if there is any."""

    def body(self, network: nn.Module, head: str | None) -> nn.Module:
        """The part of a network that runs once for each input. The store keeps its outputs."""
        return network

    def draw(self, spec: NetworkSpec, samples: int, head: nn.Module | None) -> Tensors:
        """The random draws behind a plan's `samples`, a row for each. They are saved too."""
        return {}

    def member_outputs(self, outputs: Tensor, head: nn.Module | None, draws: Tensors) -> Tensor:
        """From the bodies' outputs, [networks, N, ...], to the members', [members, N, ...].

        Given no `draws`, the first member must be the first network as it is.
        """
        return outputs

    def member_features(self, features: Tensor, draws: Tensors) -> Tensor:
        """From what a network's last layer reads, [N, values], to its members', for t-SNE."""
        return features[None]

    def sampling_cost(self, samples: int, head: nn.Module | None, forward: int) -> int:
        """The multiply-adds of a prediction beyond `forward`, one pass of each network."""
        return 0


def _unpickle(kind: bytes, options: dict[str, Any], source: str) -> Method:
    return pickle.loads(kind)(options, source)
