"""Everything that determines a trained network, and the key that follows from it."""

from dataclasses import asdict, dataclass, field
from functools import cached_property

from hatchrun.utils.files import digest, seed_from

# Raise this with any change to the code that alters what training produces.
TRAINING_VERSION = 1


@dataclass(frozen=True)
class Training:
    epochs: float
    batch_size: int
    optimizer: str
    schedule: str
    lr: float
    momentum: float
    weight_decay: float
    warmup: float  # the share of the steps over which the rate rises from zero
    clip: float | None  # the largest norm of SGD's gradient
    precision: str


@dataclass(frozen=True)
class NetworkSpec:
    problem: str  # the digest of the architecture, the training images and their augmentation
    role: str  # with the seed and index, names this network's random streams
    index: int
    seed: int
    training: Training | None  # None for the user's own weights, which are taken as they are
    parent: "NetworkSpec | None" = None  # whose weights it starts from
    widths: dict[str, int] = field(default_factory=dict)
    noise: float = 0.0
    keep: float = 1.0  # how much of the starting weights is kept; the rest is drawn afresh
    dropout: float = 0.0
    match: str | None = None  # the digest of the held-out images that stop it, under stop=match

    @cached_property
    def description(self) -> dict[str, object]:
        parent = self.parent.key if self.parent else None
        return asdict(self) | {"parent": parent, "version": TRAINING_VERSION}

    @cached_property
    def key(self) -> str:
        return digest(self.description)

    @property
    def lineage(self) -> list["NetworkSpec"]:
        """Its ancestors, oldest first, and itself."""
        return [*(self.parent.lineage if self.parent else []), self]

    def stream(self, *purpose: str | int) -> int:
        """The seed of one of this network's own random streams."""
        return seed_from([self.seed, self.role, self.index, *purpose])
