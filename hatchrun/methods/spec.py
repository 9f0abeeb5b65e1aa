"""Everything that determines a trained network, and the key in the store that follows from it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from hatchrun.methods.base import Method
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest, seed_from

# Raise this with any change to the code that alters what training produces under an existing key.
TRAINING_VERSION = 2


@dataclass(frozen=True)
class Training:
    epochs: float
    batch_size: int
    optimizer: str
    schedule: str
    lr: float
    momentum: float
    weight_decay: float
    warmup: float  # the fraction of the steps over which the rate rises from zero
    clip: float | None  # the largest norm of SGD's gradient
    precision: str
    _: KW_ONLY
    frozen_statistics: bool = False  # BatchNorm keeps the statistics that it was trained with
    normalised: bool = False  # Muon rescales each matrix before a step, in place of weight decay
    label_smoothing: float = 0.0
    mixup: float = 0.0
    revision: int = 0  # raised when one optimizer's results change, so that only its keys do

    @property
    def takes_steps(self) -> bool:
        return self.optimizer not in (NO_OPTIMIZER, PROBE.optimizer)


# A linear probe: only the last layer is fitted, to convergence, after one forward pass.
PROBE = Training(1 / 3, 32, "probe", "", 0, 0, 0, 0, None, "auto", revision=2)
NO_OPTIMIZER = "none"  # the network takes no steps, and its method only collects


@dataclass(frozen=True)
class NetworkSpec:
    """A description of a network, with no weights."""

    problem: str  # the digest of the architecture, the training data and its augmentation
    role: str  # with the seed and the index, it names this network's random streams
    index: int
    seed: int
    training: Training | None  # None for the user's own weights, which are taken as they are
    parent: NetworkSpec | None = None  # whose weights it starts from
    widths: dict[str, int] = field(default_factory=dict)
    noise: float = 0.0
    keep: float = 1.0  # how much of the starting weights is kept; the rest is drawn afresh
    match: str | None = None  # the digest of the held-out images that stop it, under stop=match
    _: KW_ONLY  # new fields go below, here and in Training: see `_key_fields`
    method: Method = field(default=Method())
    common_batches: bool = False  # see `TaskInfo`
    groups: str | None = None  # a digest of what decides its folds, if it has any
    fold: int | None = None  # of the training samples, which it leaves out
    teachers: tuple[NetworkSpec, ...] = ()  # trained before it, for its method's loss to call
    peers: tuple[NetworkSpec, ...] = ()  # the networks that it consists of: see `Planner.together`

    def __post_init__(self) -> None:
        object.__setattr__(self, "teachers", tuple(self.teachers))  # a plan may give a list

    @cached_property
    def description(self) -> dict[str, object]:
        values = _key_fields(self) | {"version": TRAINING_VERSION}
        values["parent"] = self.parent and self.parent.key
        values["training"] = self.training and _key_fields(self.training)
        for name in values.keys() & {"teachers", "peers"}:
            values[name] = [spec.key for spec in getattr(self, name)]
        values.pop("method", None)
        source = {"source": self.method.source} if self.method.source else {}
        return values | self.method.key_fields() | source

    @cached_property
    def key(self) -> str:
        return digest(self.description)

    @property
    def lineage(self) -> list[NetworkSpec]:
        """Its ancestors, oldest first, and itself."""
        return [*(self.parent.lineage if self.parent else []), self]

    @property
    def needs(self) -> list[NetworkSpec]:
        """The trained networks whose weights its training reads."""
        parents = [spec.parent for spec in self.peers or (self,) if spec.parent]
        return [*parents, *self.teachers]

    @cached_property
    def prerequisites(self) -> dict[str, NetworkSpec]:
        """By key, every network that must be trained before it. Each comes after those it needs."""
        found: dict[str, NetworkSpec] = {}
        for spec in self.needs:
            found |= spec.prerequisites | {spec.key: spec}
        return found

    def stream(self, *purpose: str | int) -> int:
        """The seed of one of this network's own random streams."""
        return seed_from([self.seed, self.role, self.index, *purpose])


def rewritten(
    spec: NetworkSpec, change: Callable[[NetworkSpec], NetworkSpec], done: dict[str, NetworkSpec]
) -> NetworkSpec:
    """`spec` with `change` applied to it and to all that it refers to.

    `done` remembers the results, so that a network which several others need is changed once.
    """
    if spec.key not in done:
        parent = spec.parent and rewritten(spec.parent, change, done)
        teachers, peers = (
            tuple(rewritten(x, change, done) for x in each) for each in (spec.teachers, spec.peers)
        )
        done[spec.key] = change(replace(spec, parent=parent, teachers=teachers, peers=peers))
    return done[spec.key]


def _key_fields(spec: Any) -> dict[str, Any]:
    """Keyword-only fields are left out while they have their default, so that old keys hold."""
    values = ((each, getattr(spec, each.name)) for each in fields(spec))
    return {each.name: x for each, x in values if not (each.kw_only and x == each.default)}


@dataclass(frozen=True)
class Plan:
    """The networks of one ensemble."""

    members: list[NetworkSpec]
    existed: bool = False  # the SeedNet is taken as given, so only the members are an extra cost
    samples: int = 0  # if set, the method draws this many members from the networks

    def __post_init__(self) -> None:
        if not 0 < len(self.members) == len({member.key for member in self.members}):
            raise HatchrunError("A plan needs at least one member, and no two may be the same.")

    @property
    def method(self) -> Method:
        return self.members[-1].method

    @property
    def single(self) -> NetworkSpec:
        """The network that the ensemble came from, or else its first member, to compare it with."""
        lineage = [spec for spec in self.members[0].lineage if not spec.peers]
        sources = [*lineage[-2::-1], *self.members[0].teachers]
        return next((x for x in sources if x.role == "independent"), lineage[0])

    @cached_property
    def networks(self) -> dict[str, NetworkSpec]:
        """Every network that the ensemble needs, by name. The members come after the others."""
        members = {member.key: member for member in self.members}
        needed = {k: x for member in self.members for k, x in member.prerequisites.items()}
        others = {key: spec for key, spec in needed.items() if key not in members}
        teachers = {x.key for spec in (needed | members).values() for x in spec.teachers}
        titles = ["teacher" if key in teachers else _title(x) for key, x in others.items()]
        named = {
            f"{title} {titles[: i + 1].count(title)}" if titles.count(title) > 1 else title: spec
            for i, (title, spec) in enumerate(zip(titles, others.values(), strict=True))
        }
        return named | {f"member {i + 1}": member for i, member in enumerate(self.members)}


def _title(ancestor: NetworkSpec) -> str:
    if not (ancestor.parent or ancestor.peers):
        return "SeedNet"
    return "network" if ancestor.role == "independent" else ancestor.role
