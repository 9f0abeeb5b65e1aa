"""Which layers of a model can be widened, and widening them."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hatchrun.models.reinit import check_shaped, clone
from hatchrun.models.trace import Trace, describe, is_mask_test, record, state
from hatchrun.utils.errors import HatchrunError, suggest
from hatchrun.widening.check import structure_mismatch, value_mismatch
from hatchrun.widening.coupling import Coupling, Segment
from hatchrun.widening.resize import Growth, generator
from hatchrun.widening.rules import Flow

# Tolerances, as fractions of a tensor's largest value. Float32 rounding is usually far below the
# first. A larger difference is checked again in float64 against the second, where neither the
# model's depth, TF32 nor half precision matters.
_TOLERANCE, _DOUBLE_TOLERANCE = 1e-4, 1e-7


class WideningError(HatchrunError):
    """A widening that would change the model's function."""


def widen(
    model: nn.Module,
    widths: Mapping[str, int],
    example_input: Any,
    noise: float = 0.0,
    seed: int = 0,
    *,
    uneven: float = 0.0,
) -> nn.Module:
    """A copy of `model` whose named Conv and Linear layers have the given output widths.

    New units are copies of randomly chosen ones, and share their outgoing weights with them, so
    the function is unchanged. Layers coupled to a named one grow with it.

    Args:
        model: Any module. It is not changed.
        widths: The new number of output channels or features, by layer name.
        example_input: What the model is called with; a tuple is several arguments.
        noise: Standard deviation of Gaussian noise on the copies' incoming weights, in units of
            the standard deviation of that layer's weights.
        seed: Decides which units are copied, and the noise.
        uneven: From 0, for equal shares of each outgoing weight, to 1, for random shares.

    Raises:
        WideningError: The result would compute something else.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> widen(model, {"0": 12}, torch.randn(1, 4))[0].out_features
        12
    """
    return Channels(model, example_input).widen(model, widths, noise, seed, uneven)


class Channels:
    """A model's coupled channels. One trace serves every model of the same structure."""

    def __init__(self, model: nn.Module, example_input: Any) -> None:
        check_shaped(model)
        self._model = clone(model)
        self._inputs = example_input if isinstance(example_input, tuple) else (example_input,)
        self._shapes = _shapes(model)
        self.coupling = Coupling()
        self.flows: list[Flow] = []  # in eval mode, then in training mode
        for training in (False, True):
            trace = _run(self._model, self._inputs, training=training)
            self.flows.append(Flow(trace.graph, self.coupling))
        # Transformers skip a mask that hides nothing. A widening must then suit both paths.
        flows = list(self.flows)
        for training, flow in zip((False, True), self.flows, strict=True):
            if any(map(is_mask_test, flow.graph.nodes)):
                trace = record(self._model, self._inputs, training=training, other_way=True)
                flows += [] if trace.error else [Flow(trace.graph, self.coupling)]
        if branch := next((flow.branch for flow in flows if flow.branch), None):
            for group in self.coupling.groups.values():
                group.obstacle = (
                    f"{describe(branch)} hands values to Python, so other inputs may take paths "
                    "that the example does not"
                )
        keys = {id(tensor): key for key, tensor in state(self._model).items()}
        self._weights = {
            name: keys.get(id(dict(module.named_parameters()).get("weight")))
            for name, module in self._model.named_modules(remove_duplicate=False)
            if isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
        }
        self._written = {
            key: slot.segments
            for (key, _), slot in self.coupling.slots.items()
            if slot.role == "writes"
        }

    @cached_property
    def widenable(self) -> dict[str, int]:
        """One layer of each group that can be widened, with its width, in order from the input."""
        layers: dict[str, str] = {}
        for key, segments in self._written.items():
            root = self.coupling.root(segments[0].group or "")
            name = next((name for name in self._weights if self._weights[name] == key), None)
            if name is not None and not self._obstacle(name):
                layers.setdefault(root, name)
        # Only a trial widening shows whether a width is hard-coded in the model.
        groups = self.coupling.groups
        passed = self.passing({root: groups[root].width + groups[root].blocks for root in layers})
        units = {layers[root]: self._units(layers[root]) for root in passed}
        return {name: unit.width * unit.repeat for name, unit in units.items()}

    def step(self, name: str) -> int:
        """A layer's width must be a multiple of this: 1, except with grouped convolutions."""
        return self.coupling.groups[self._root(name)].blocks * self._units(name).repeat

    def group(self, name: str) -> str | None:
        """The key of a layer's group in `coupling`, or None if its width is fixed."""
        return None if self._obstacle(name) else self._root(name)

    def widen(
        self,
        model: nn.Module,
        widths: Mapping[str, int],
        noise: float = 0.0,
        seed: int = 0,
        uneven: float = 0.0,
    ) -> nn.Module:
        """As `hatchrun.widen`, without tracing again."""
        if not 0 <= noise < math.inf:
            raise HatchrunError(f"noise must be a finite number, 0 or more; got {noise}.")
        if not 0 <= uneven <= 1:
            raise HatchrunError(f"uneven must be between 0 and 1; got {uneven}.")
        if _shapes(model) != self._shapes:
            raise HatchrunError("This model's structure is not that of the one that was traced.")
        targets = self.targets(widths)
        wide = clone(model)
        if not targets:
            return wide
        growth = Growth(self.coupling, targets, seed)
        if fault := self._grow(wide, model, growth, uneven):
            failed = targets.keys() - self.passing(targets).keys() or targets.keys()
            raise self._refusal(sorted(x for x in widths if self.group(x) in failed), fault)
        if noise:
            growth.add_noise(wide, model, noise)
        return wide

    def passing(self, targets: dict[str, int]) -> dict[str, int]:
        """The entries of `targets`, new widths by group, that preserve the model's function."""
        growth = Growth(self.coupling, targets, seed=0)
        if not targets or not self._grow(clone(self._model), self._model, growth, uneven=0):
            return targets
        if len(targets) == 1:
            return {}
        items, half = list(targets.items()), len(targets) // 2
        return self.passing(dict(items[:half])) | self.passing(dict(items[half:]))

    def _grow(self, copy: nn.Module, model: nn.Module, growth: Growth, uneven: float) -> str | None:
        """Widen `copy`, a copy of `model`, and say what is wrong with the result, if anything."""
        evaluation, training = ({x.name: y for x, y in f.channel_axes.items()} for f in self.flows)
        examples = self._examples()
        befores = [_run(copy, inputs, record_values=True) for inputs in examples]
        ops, training_ops = ([describe(node) for node in flow.graph.nodes] for flow in self.flows)
        in_training = _run(copy, self._inputs, training=True) if ops != training_ops else None
        growth.copy_units(copy, uneven)
        for inputs, before in zip(examples, befores, strict=True):
            after = record(copy, inputs, record_values=True)
            if fault := structure_mismatch(before, after, evaluation, growth):
                return fault
            if fault := value_mismatch(before, after, evaluation, growth, _TOLERANCE):
                exact = clone(model).to("cpu", torch.float64)
                before = record(exact, inputs, record_values=True, double=True)
                growth.copy_units(exact, uneven)
                after = record(exact, inputs, record_values=True, double=True)
                if before.error or after.error:
                    return fault
                if fault := value_mismatch(before, after, evaluation, growth, _DOUBLE_TOLERANCE):
                    return fault
        if in_training is None:
            return None
        after = record(copy, self._inputs, training=True)
        return structure_mismatch(in_training, after, training, growth)

    def _examples(self) -> list[tuple[Any, ...]]:
        """The inputs to test a widening on: the example, and a random one if that is constant.

        A constant input would hide many faults.
        """
        constant: list[Tensor] = []

        def vary(x: Tensor) -> Tensor:
            if not x.is_floating_point() or (x != x.flatten()[:1]).any():
                return x
            constant.append(x)
            return x + torch.rand(x.shape, generator=generator(0, "example")).to(x)

        varied = tree_map_only(Tensor, vary, self._inputs)
        return [self._inputs, varied] if constant else [self._inputs]

    def targets(self, widths: Mapping[str, int]) -> dict[str, int]:
        """The new width of each group that grows."""
        asked: dict[str, tuple[str, int]] = {}
        for name, width in sorted(widths.items()):
            obstacle = self._obstacle(name)
            layer = self._model.get_submodule(name)
            current = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
            if not isinstance(width, Integral) or width < current:
                raise WideningError(
                    f"The width of {name} must be a whole number, at least its present "
                    f"{current}; got {width!r}."
                )
            if obstacle and width == current:
                continue
            if width % (step := self.step(name)):
                raise WideningError(
                    f"The width of {name} must be a multiple of {step}, because of a grouped "
                    f"convolution; got {width}."
                )
            units = int(width) // self._units(name).repeat
            other, agreed = asked.setdefault(self._root(name), (name, units))
            if agreed != units:
                raise WideningError(
                    f"{other} and {name} share their channels, so cannot have the widths "
                    f"{widths[other]} and {width}. Name only one of them."
                )
        groups = self.coupling.groups
        return {root: units for root, (_, units) in asked.items() if units > groups[root].width}

    def _obstacle(self, name: str) -> str | None:
        if name not in self._weights:
            raise WideningError(
                f"The model has no Conv or Linear layer named {name!r}. "
                + suggest(str(name), self.widenable or self._weights)
            )
        key = self._weights[name]
        if key is None:
            return "its weight is computed from other parameters"
        if key not in self._written:
            return "the model does not call it as a plain convolution or linear layer"
        first, *others = self._written[key]
        if others or first.group is None:
            return "it is a depthwise convolution whose channels do not come from one layer"
        return self.coupling.groups[self.coupling.root(first.group)].obstacle

    def _units(self, name: str) -> Segment:
        """The channels that a layer writes. Raises WideningError if they cannot grow."""
        if obstacle := self._obstacle(name):
            raise self._refusal([name], obstacle)
        return self._written[str(self._weights[name])][0]

    def _root(self, name: str) -> str:
        return self.coupling.root(str(self._units(name).group))

    def _refusal(self, names: Iterable[str], reason: str) -> WideningError:
        return WideningError(
            f"Cannot widen {', '.join(names)}: {reason}. "
            f"Layers that can be widened: {', '.join(self.widenable) or 'none'}."
        )


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in state(model).items()}


def _run(model: nn.Module, inputs: tuple[Any, ...], **options: bool) -> Trace:
    """Record a model that has not been widened, and so is expected to work."""
    trace = record(model, inputs, **options)
    if trace.error:
        mode = "training" if options.get("training") else "eval"
        raise WideningError(
            f"The model fails on the example input in {mode} mode: {trace.error}"
        ) from trace.error
    return trace
