"""How a recipe turns settings into networks: their epochs, rates, widths and starting weights."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from operator import attrgetter
from typing import Any

from hatchrun.methods.base import Method
from hatchrun.methods.spec import NO_OPTIMIZER, PROBE, NetworkSpec, Plan, Training, rewritten
from hatchrun.methods.widths import Layer, member_widths, shared_widths
from hatchrun.models.inspection import ModelInfo
from hatchrun.settings import Recipe, Settings, StartSettings, preset, validate
from hatchrun.utils.errors import HatchrunError

BUDGET_MEMBERS = 5  # `budget` is the cost of this many members; other sizes keep their epochs
# One network trains for this fraction of the task's budget. Without augmentation it then overfits.
SINGLE_LENGTH = 0.25
USUAL_BATCH = 128
ADAMW_RATE, TUNING_RATE = 1e-3, 2e-4  # from scratch, and for a million trained weights
EPOCH_STEPS, MEMBER_STEPS = 32, 1400  # a batch size should leave at least this many


class Weights(StrEnum):
    """Where a task's first weights come from."""

    SCRATCH = auto()
    PRETRAINED = auto()  # trained for another task
    CHECKPOINT = auto()  # trained by the user for this task


@dataclass(frozen=True)
class TaskInfo:
    """What planning needs to know of the model and the data."""

    problem: str  # the key of the `Problem` on which a new network is trained
    fine_tuning: str  # and of the one on which trained weights are fine-tuned
    train_size: int
    tuning: str | None  # the digest of the held-out data that may stop training
    weights: Weights
    layers: Callable[[], dict[str, Layer]]  # traces the model, so it is called only when needed
    model: ModelInfo
    multiply_adds: Callable[[NetworkSpec], int]  # of a network's forward pass on one input
    classifies: bool = True
    augmented: bool = False
    reshapes: bool = True  # whether a network that is not hatched may get the members' widths too
    has_head: bool = False  # whether it ends in a Linear layer, to which a probe can be fitted
    # Whether fine-tuning's batches take so long to make that all members get the same ones.
    common_batches: bool = False
    parameters: int = 10**6  # that are trained
    groups: str | None = None  # a digest of the training samples' groups, for a probe's folds
    folds: str | None = None  # a digest of the training samples' folds, under cross-fitting


@dataclass
class Planner:
    """Makes the networks that methods ask for, and notes which settings they depended on."""

    settings: Settings
    info: TaskInfo
    used: set[str] = field(default_factory=set)
    length: float = 1.0  # the fraction of the task's budget that is spent without a `budget`
    stretch: float = 1.0  # the factor on `unit` that `train.member_epochs` asks for
    method_keep: float | None = None  # set by a method that has its own default for `keep`

    def use(self, key: str) -> Any:
        self.used.add(key)
        return attrgetter(key)(self.settings)

    @property
    def size(self) -> int:
        return self.settings.ensemble_size

    @property
    def samples(self) -> int:
        """`method.samples`, for a method that samples its members."""
        if (samples := self.use("method.samples")) < self.size:
            raise HatchrunError("method.samples must be at least ensemble_size: raise it.")
        return samples

    @property
    def default_budget(self) -> float:
        return round(self.settings.task.budget * self.length, 9)

    @property
    def unit(self) -> float:
        """`train.epochs`. Without a task's own figure, a small data set is given more passes."""
        train = self.settings.train
        if epochs := train.member_epochs or train.epochs or self.settings.task.epochs:
            return epochs * self.stretch
        if self._tunes_with_adamw:
            each = min(10, max(2, 6 * (1000 / self.info.train_size) ** 0.4))
            return float(round(BUDGET_MEMBERS * each))
        few, many = (40, 80) if self.info.weights == Weights.SCRATCH else (10, 40)
        return float(max(few, min(many, round(many * math.sqrt(1000 / self.info.train_size)))))

    @property
    def noise(self) -> float:
        return (
            self.start.noise if self.settings.method.noise is None else self.settings.method.noise
        )

    @property
    def keep(self) -> float:
        return self.default_keep if self.settings.method.keep is None else self.settings.method.keep

    @property
    def default_keep(self) -> float:
        return self.start.keep if self.method_keep is None else self.method_keep

    @property
    def budget_epochs(self) -> float | None:
        """Of five members with their SeedNet, if the recipe has a budget."""
        return self._total if self._budgeted else None

    @property
    def given(self) -> NetworkSpec | None:
        """The user's own trained network."""
        if self.info.weights != Weights.CHECKPOINT:
            return None
        return NetworkSpec(self.info.problem, "given", 0, 0, None)

    @property
    def origin(self) -> NetworkSpec | None:
        """What every network starts from: the user's own, or a pretrained one's linear probe."""
        if self.info.weights != Weights.PRETRAINED or not self.info.has_head:
            return self.given
        training = replace(PROBE, precision=self.settings.train.precision)
        return NetworkSpec(self.info.fine_tuning, "probe", 0, 0, training, groups=self.info.groups)

    def widths(self, index: int | None, gradual: bool = False) -> dict[str, int]:
        """The widths of member `index` of an ensemble B, or with None those of an ensemble A."""
        if index is None:
            return shared_widths(self.use("widening"), self._layers)
        return member_widths(self.use("widening"), self._layers, index, gradual)

    def single(self, length: float = SINGLE_LENGTH, fraction: float = 1.0) -> NetworkSpec:
        """One network. Under a budget it has the members' widths, and `fraction` of the budget.

        Unless `budget` is given, it trains for `length` of the task's budget. From scratch on
        augmented inputs it takes the task's whole budget.
        """
        if not self._budgeted:
            return self._fresh(0, self.unit)
        if not (self.info.augmented and self.info.weights == Weights.SCRATCH):
            self.length = min(1.0, length / fraction)
        return self._widened(self._fresh(0, fraction * self._total), None)

    def derived(
        self, parent: NetworkSpec, role: str, method: Method, passes: float, index: int = 0
    ) -> NetworkSpec:
        """A network that takes no steps: `method` builds it from its parent, and collects once.

        Its cost is `passes` forward passes over the training data, each a third of an epoch.
        """
        training = replace(parent.training or self._training(1), optimizer=NO_OPTIMIZER)
        changes: dict[str, Any] = {"role": role, "index": index, "seed": self.settings.seed}
        changes |= {"training": replace(training, epochs=round(passes / 3, 9))}
        changes |= {"keep": 1.0, "match": None, "teachers": (), "peers": ()}
        return replace(parent, parent=parent, method=method, **changes)

    def together(self, networks: Iterable[NetworkSpec], method: Method) -> Plan:
        """Members that are trained on the same batches, by one loss that sees them all.

        `method.loss` gets a list of the networks. The first one's `training` serves for all.
        """
        peers = tuple(replace(spec, method=method) for spec in networks)
        if not peers or method.overrides("collect", "tune", "body", "member_outputs"):
            raise HatchrunError(
                "planner.together needs at least one network, and a method that overrides only "
                "`build`, `check` and `loss`."
            )
        joint = replace(peers[0], role="joint", parent=None, widths={}, peers=peers)
        members = (
            replace(self.derived(joint, "peer", method, 0, i), widths=peer.widths)
            for i, peer in enumerate(peers)
        )
        return Plan(list(members))

    def at_cost_of(self, plain: NetworkSpec, network: NetworkSpec) -> NetworkSpec:
        """Under a budget, `network` with the epochs that take as many multiply-adds as `plain`."""
        if not (self._budgeted and plain.training and network.training):
            return network
        ratio = self.info.multiply_adds(plain) / self.info.multiply_adds(network)
        epochs = round(plain.training.epochs * ratio, 9)
        return replace(network, training=replace(network.training, epochs=epochs))

    def independent(self, index: int) -> NetworkSpec:
        """A Deep Ensemble's member. Under a budget it gets a HatchNet's widths, to compare."""
        if not self._budgeted:
            return self._fresh(index, self.unit)
        return self._widened(self._fresh(index, self._total / BUDGET_MEMBERS), index)

    def hatched(self, places: Iterable[int | None]) -> Plan:
        """A member from the SeedNet for each place in the widening schedule: see `widths`."""
        seednet, existed = self.seednet()
        members = [self.hatchnet(seednet, i, self.widths(x)) for i, x in enumerate(places)]
        return Plan(members, existed=existed)

    def seednet(self) -> tuple[NetworkSpec, bool]:
        """The SeedNet, and whether it is taken to exist already."""
        if self.origin:
            return self.origin, bool(self.given)
        if self.use("method.seednet") == "paper":
            train = copy.replace(self.settings.train, lr=None, batch_size=None)
            recipe = validate(Recipe, preset("recipe", "paper")[0])
            paper = copy.replace(self.settings, recipe=recipe, train=train)
            return Planner(paper, self.info).single(), True
        fraction = self.start.seednet_share
        return self._fresh(0, fraction * self._total if fraction else self.unit), False

    def hatchnet(self, seednet: NetworkSpec, index: int, widths: dict[str, int]) -> NetworkSpec:
        recipe, match = self.settings.recipe, self._match()
        if fraction := self.start.seednet_share:
            exists = self.origin or self.settings.method.seednet == "paper"
            epochs = self._total * (1 if exists else 1 - fraction) / BUDGET_MEMBERS
        else:
            epochs = self.unit * (1 if match else recipe.hatch_epochs)
        training = self._training(epochs)
        clip = self.start.hatch_clip or recipe.hatch_clip or training.clip
        self.used |= {"method.noise", "method.keep"}
        return NetworkSpec(
            self.info.fine_tuning,
            "hatchnet",
            index,
            self.settings.seed,
            replace(training, lr=training.lr * recipe.hatch_lr, clip=clip),
            seednet,
            seednet.widths | widths,
            noise=self._noise_at(widths),
            keep=self.keep,
            match=match,
            common_batches=self.info.common_batches,
        )

    def with_member_epochs(self, plan: Plan) -> Plan:
        """`plan` with all training stretched alike, until a member has `train.member_epochs`."""
        trainings = [spec.training for spec in plan.members[-1].lineage if spec.training]
        stepping = [each for each in trainings if each.takes_steps]
        if not (stepping and (asked := self.settings.train.member_epochs)):
            return plan
        given = self.settings.train.batch_size
        # If the members take no steps, it is the first network that they come from that trains.
        batch_size, optimizer = self._batch_size(), self._training(1).optimizer
        self.stretch = asked / stepping[-1 if trainings[-1].takes_steps else 0].epochs

        def stretched(spec: NetworkSpec) -> NetworkSpec:
            if (training := spec.training) and training.takes_steps:
                training = replace(training, epochs=round(training.epochs * self.stretch, 9))
            # The recipe's batch size depends on the length, so it is chosen again.
            usual = training and training.optimizer in (optimizer, NO_OPTIMIZER)
            if training and usual and training.batch_size == batch_size and not given:
                training = replace(training, batch_size=self._batch_size())
            return replace(spec, training=training)

        done: dict[str, NetworkSpec] = {}
        return replace(plan, members=[rewritten(x, stretched, done) for x in plan.members])

    def _noise_at(self, widths: dict[str, int]) -> float:
        """Less noise for a member whose copied units outnumber its own, or it may collapse."""
        if self.settings.method.noise is not None or self.keep < 1:
            return self.noise
        copies = [widths[name] / x.width - 1 for name, x in self._layers.items() if name in widths]
        return round(self.noise / math.sqrt(max([1, *copies])), 9)

    @property
    def start(self) -> StartSettings:
        recipe = self.settings.recipe
        return recipe.scratch if self.info.weights == Weights.SCRATCH else recipe.trained

    @property
    def _layers(self) -> dict[str, Layer]:
        # Doubling every MLP block of a large pretrained network would cost more than it gives.
        linear = self.settings.widening.linear > 1 and self.info.weights == Weights.SCRATCH
        return {name: x for name, x in self.info.layers().items() if x.chosen or linear}

    @property
    def _tunes_with_adamw(self) -> bool:
        optimizer = self.start.optimizer or self.settings.recipe.optimizer
        return optimizer == "adamw" and self.info.weights != Weights.SCRATCH

    @property
    def _budgeted(self) -> bool:
        return self.start.seednet_share is not None

    @property
    def _total(self) -> float:
        return (self.use("budget") or self.default_budget) * self.unit

    def _match(self) -> str | None:
        if self.use("method.stop") != "match":
            return None
        if not self.info.classifies:
            raise HatchrunError("method.stop=match compares accuracies, so it needs classes.")
        if self.info.tuning is None:
            raise HatchrunError("method.stop=match needs held-out images: set validation above 0.")
        if self.settings.recipe.schedule != "steps":
            raise HatchrunError("method.stop=match waits for a drop in rate: use recipe=paper.")
        return self.info.tuning

    def _fresh(self, index: int, epochs: float) -> NetworkSpec:
        info, training = self.info, self._training(epochs)
        spec = NetworkSpec(info.problem, "independent", index, self.settings.seed, training)
        if origin := self.origin:
            spec = replace(spec, problem=info.fine_tuning, common_batches=info.common_batches)
            return replace(spec, parent=origin)
        return spec

    def _widened(self, network: NetworkSpec, index: int | None) -> NetworkSpec:
        free = self.info.reshapes and self.info.weights == Weights.SCRATCH
        if not free or not (self.settings.widening.widths or self._layers):
            return network
        return replace(network, widths=self.widths(index), keep=0.0)

    def _adamw_rate(self) -> float:
        """The more trained weights there are, the lower it is: each adds to a step's effect."""
        rate = TUNING_RATE * math.sqrt(1e6 / self.info.parameters)
        return (
            ADAMW_RATE
            if self.info.weights == Weights.SCRATCH
            else float(f"{min(rate, ADAMW_RATE):.1e}")
        )

    def _batch_size(self) -> int:
        images, most = (
            self.info.train_size,
            self.start.batch_size or self.settings.recipe.batch_size,
        )
        refines = self._tunes_with_adamw and self.info.weights == Weights.CHECKPOINT
        steps = 2 * EPOCH_STEPS if refines else EPOCH_STEPS
        fitting = max(16, _power_of_two(images / steps))
        if most is None:
            return self.settings.task.batch_size or min(USUAL_BATCH, fitting)
        # Large batches are faster, but only a long run has steps to spare for them.
        epochs = self._total / BUDGET_MEMBERS if self._budgeted else self.unit
        return min(most, fitting, max(USUAL_BATCH, _power_of_two(epochs * images / MEMBER_STEPS)))

    def _training(self, epochs: float) -> Training:
        task, recipe, train = self.settings.task, self.settings.recipe, self.settings.train
        start = self.start
        optimizer = start.optimizer or recipe.optimizer
        usual_rates = {"adamw": self._adamw_rate(), "muon": recipe.muon_lr}
        training = Training(
            epochs=round(epochs, 9),
            batch_size=train.batch_size or self._batch_size(),
            optimizer=optimizer,
            schedule=recipe.schedule,
            lr=train.lr or start.lr or usual_rates.get(optimizer) or task.lr,
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            warmup=recipe.warmup if start.warmup is None else start.warmup,
            clip=start.clip or recipe.clip,
            precision=train.precision,
            frozen_statistics=self._tunes_with_adamw,
            label_smoothing=train.label_smoothing,
            mixup=train.mixup,
        )
        normalised = recipe.normalised
        large = self.info.train_size >= (normalised.min_images or math.inf)
        if optimizer != "muon" or not (large and self.info.model.normalised):
            return training
        rate, momentum = train.lr or normalised.lr, normalised.momentum
        return replace(training, lr=rate, momentum=momentum, weight_decay=0.0, normalised=True)


def _power_of_two(at_most: float) -> int:
    return 2 ** max(0, int(math.log2(at_most)))
