"""The base class of ensemble methods, with a default for every hook except `plan`."""

import pickle
from collections.abc import Callable, Collection, Iterable, Sequence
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
    """An ensemble method. A subclass defines `plan`, and overrides the other hooks as it needs.

    The other hooks apply to the networks whose spec has `method=self`, which also puts the method
    into their keys in the store. All other networks use the default hooks, so that different
    methods can reuse them.

    `head` is always the model's last layer, or None if that is not a `Linear` one.
    """

    name: ClassVar[str] = ""
    # The `method.*` settings that the method reads. Their values are in `options`. A user's own
    # method gives a dict, with each setting's default.
    settings: ClassVar[Collection[str]] = ()
    collections: ClassVar[int] = 0  # if set, `collect` is called this often, at even intervals
    min_steps: ClassVar[int] = 1  # however few its epochs are
    # True if `build` leaves the first and last layers as plain layers. Scaling of the inputs and
    # outputs can then be folded into their weights.
    keeps_layers: ClassVar[bool] = False
    # True if each member is one network that no other member needs. It can then leave out a fold.
    cross_fits: ClassVar[bool] = False
    options: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # the digest of a user's own code
    # In `loss`, `collect` and `tune`: the trained networks that the spec names as its `teachers`.
    # They are frozen, in eval mode, and on the device.
    teachers: Sequence[nn.Module] = field(default=(), compare=False, repr=False)

    @classmethod
    def overrides(cls, *hooks: str) -> bool:
        return any(getattr(cls, hook) is not getattr(Method, hook) for hook in hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle can carry a class from a user's file to a worker, which could not import it.
        return _unpickle, (pickling.dumps(type(self)), self.options, self.source)

    def plan(self, planner: Planner) -> Plan:
        """Which networks to train, and from which parents."""
        raise NotImplementedError

    def key_fields(self) -> dict[str, Any]:
        """What the method adds to the store key of each network that uses it."""
        return {} if type(self) is Method else {"method": [self.name, self.options]}

    def build(self, model: nn.Module, head: str | None) -> nn.Module:
        """The network, from a copy of the task's model that has been widened as planned.

        Raise HatchrunError if the method cannot serve this model.
        """
        return model

    def check(self, network: nn.Module, example: Tensor) -> None:
        """Try the built network on `example`. Raise HatchrunError if the method cannot use it."""

    def loss(self, network: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Tensor:
        """The training loss on one batch."""
        return loss(network(x), y)

    def collect(
        self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], progress: float
    ) -> None:
        """Called after each epoch, with the fraction of training that is done: 1 at the end.

        Keep what you collect in buffers that `build` added. They are checkpointed, stored and saved
        with the weights. `batches` reads the training data, shuffled, only if it is iterated over.
        """

    def tune(self, network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Called last, with the held-out data that also sets the temperature, if there is any."""

    def body(self, network: nn.Module, head: str | None) -> nn.Module:
        """The module that runs once for each input, before `member_outputs`.

        Its outputs are stored.
        """
        return network

    def draw(self, spec: NetworkSpec, samples: int, head: nn.Module | None) -> Tensors:
        """The random draws for a plan's `samples`, one row each.

        They are saved with the ensemble.
        """
        return {}

    def member_outputs(self, outputs: Tensor, head: nn.Module | None, draws: Tensors) -> Tensor:
        """Turn each `body`'s outputs, [networks, N, ...], into the members', [members, N, ...].

        If `draws` is empty, the first member must give the first network's unchanged outputs.
        """
        return outputs

    def member_features(self, features: Tensor, draws: Tensors) -> Tensor:
        """Turn the inputs of a network's last layer, [N, values], into each member's, for t-SNE."""
        return features[None]

    def sampling_cost(self, samples: int, head: nn.Module | None, forward: int) -> int:
        """The multiply-adds of a prediction beyond `forward`, one pass of each network."""
        return 0


def _unpickle(kind: bytes, options: dict[str, Any], source: str) -> Method:
    return pickle.loads(kind)(options, source)
