"""Which parts of a sample go to which parameters of a model's `forward`."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

type Shape = tuple[int, ...]

TARGET_KEYS = ("label", "labels", "target", "targets", "y")  # the keys of a dict sample's target
ANY_LENGTH = -1


class Input(NamedTuple):
    """One of a model's several inputs, which hatchrun carries side by side in one tensor."""

    # For one sample. A sequence starts with `ANY_LENGTH`. In a batch, all sequences are as long.
    shape: Shape
    indices: bool  # it is given to the model as whole numbers
    mask: bool = False  # it is given as True and False
    keyword: str | None = None  # its parameter, if it cannot be given by position
    padding: int | None = None  # if it marks the sequences' padding, the value that does: 0 or 1


@dataclass(frozen=True)
class Arguments:
    """The parameters of `forward` that can be given a tensor."""

    positional: tuple[str, ...] = ("x",)
    required: tuple[str, ...] = ("x",)
    keywords: tuple[str, ...] = ()  # those that can be named
    any_keyword: bool = False  # it has `**kwargs`
    any_number: bool = False  # it has `*args`
    trained_on: tuple[str, ...] = ()  # once that is known, all data must give exactly these

    @classmethod
    def of(cls, forward: Callable[..., Any]) -> Self:
        """A parameter with a default other than None, such as `flatten=True`, is no input."""
        # An annotation may name what only a type checker imports, so none is evaluated.
        every = inspect.signature(forward, annotation_format=Format.STRING).parameters.values()
        named = [x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        inputs = [x for x in named if x.default is x.empty or x.default is None]
        leading = (x for x, same in zip(inputs, named, strict=False) if x is same)
        kinds = {x.kind for x in every}
        return cls(
            tuple(x.name for x in leading if x.kind != x.KEYWORD_ONLY),
            tuple(x.name for x in inputs if x.default is x.empty),
            tuple(x.name for x in inputs if x.kind != x.POSITIONAL_ONLY),
            inspect.Parameter.VAR_KEYWORD in kinds,
            inspect.Parameter.VAR_POSITIONAL in kinds,
        )

    def given(self, inputs: Sequence[Input]) -> Self:
        """For a model that was trained with this `Adapter.inputs`."""
        names = tuple(x.keyword or self._at(index) for index, x in enumerate(inputs))
        return replace(self, trained_on=names or (self._at(0),))

    def keywords_for(self, names: Sequence[str]) -> list[str | None]:
        """For each of these inputs its name, or None if it can be given by position."""
        in_place = [name == self._at(index) for index, name in enumerate(names)]
        return [None if all(in_place[: i + 1]) else name for i, name in enumerate(names)]

    def are_several(self, x: Any, targets: Any = None) -> bool:
        """Whether `x` holds the model's inputs, and is not one input or a list of samples."""
        if isinstance(x, Mapping):
            return True
        if not isinstance(x, tuple | list) or len(x) < 2:
            return False
        if self.trained_on or len(x) == len(self.required):
            return len(x) == len(self.trained_on or self.required)
        # With optional inputs, it takes arrays with a row for each target to tell.
        fits = isinstance(targets, Sized) and (len(x) <= len(self.positional) or self.any_number)
        return fits and all(getattr(each, "shape", ())[:1] == (len(targets),) for each in x)

    def inputs_and_targets(self, batch: Any, name: str) -> tuple[dict[str, Any], Any]:
        """A batch's inputs by their parameters, and its targets. `name` is the data's."""
        if isinstance(batch, Mapping):
            keys = [key for key in TARGET_KEYS if key in batch and key not in self.required]
            others = [key for key in batch if key not in self.keywords]
            if not (keys := keys or (others if len(others) == 1 < len(batch) else [])):
                raise HatchrunError(
                    f"A sample of {name} is a dict of {abbreviate([*map(str, batch)])}. Call its "
                    'target "label". Or make it a tuple: the inputs, and then the target.'
                )
            inputs = {key: batch[key] for key in batch if key != keys[0]}
            return self._by_name(inputs, name), batch[keys[0]]
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise HatchrunError(f"A sample of {name} must be an input and a target, not one alone.")
        *fields, targets = batch
        if len(fields) == 1 and self.are_several(fields[0], targets):  # ((x1, x2), y)
            fields = fields[0]
        if isinstance(fields, Mapping):
            return self._by_name(fields, name), targets
        least = len(self.trained_on or self.required)
        most = len(self.trained_on) or (math.inf if self.any_number else len(self.positional))
        if not least <= len(fields) <= max(most, 1):
            count = max(1, least if len(fields) < least else most)
            raise HatchrunError(
                f"A sample of {name} has {len(fields) + 1} items, but the model takes "
                f"{'one input' if count == 1 else f'{count} inputs'}. Give exactly the inputs "
                "and then the target, with no ids or weights."
            )
        names = self.trained_on or map(self._at, range(len(fields)))
        return dict(zip(names, fields, strict=True)), targets

    def inputs(self, batch: Any, name: str) -> list[Any]:
        """The inputs that the model was trained on, from a batch that may hold more."""
        fields = batch if isinstance(batch, tuple | list) else [batch]
        fields = fields[0] if self.are_several(fields[0]) else fields
        if isinstance(fields, Mapping):
            others = {k: x for k, x in fields.items() if k in self.required or k not in TARGET_KEYS}
            # Beside one array for each sample there may be ids, which are no inputs.
            arrays = {key: x for key, x in others.items() if len(getattr(x, "shape", ())) > 1}
            alone = len(arrays) == len(self.trained_on) == 1
            return list(self._by_name(arrays if alone else others, name).values())
        if len(fields) < len(self.trained_on):
            raise HatchrunError(f"{name} must give the inputs {abbreviate(self.trained_on)}.")
        return list(fields[: len(self.trained_on)])

    def _by_name(self, fields: Mapping[Any, Any], name: str) -> dict[str, Any]:
        known = [key for key in self.keywords if key in fields]
        needed = self.trained_on or self.required
        if len(fields) == 1 and not known and len(needed) < 2:  # its name does not matter
            return {(needed or [self._at(0)])[0]: next(iter(fields.values()))}
        if self.trained_on and (new := [key for key in known if key not in needed]):
            raise HatchrunError(
                f"{name} has {abbreviate(new)}, which the model was not given in training. Leave "
                "that out, or put it in train_data too."
            )
        others = [k for k, x in fields.items() if self.any_keyword and isinstance(x, Tensor)]
        chosen = self.trained_on or dict.fromkeys([*known, *sorted(others)])
        if not chosen or any(key not in fields for key in needed):
            raise HatchrunError(
                f"A sample of {name} has the inputs {abbreviate([*map(str, fields)])}, but the "
                f"model takes {abbreviate(needed or self.keywords)}. Name them so. Or make it a "
                "tuple: the inputs in their order, and then any target."
            )
        return {key: fields[key] for key in chosen}

    def _at(self, position: int) -> str:
        positional = self.positional
        return positional[position] if position < len(positional) else f"input {position + 1}"


def shapes_at(inputs: Sequence[Input], values: int) -> list[Shape]:
    """Each input's shape, where one sample has this many values in all."""
    fixed = sum(math.prod(x.shape) for x in inputs if ANY_LENGTH not in x.shape)
    per_step = sum(math.prod(x.shape[1:]) for x in inputs if ANY_LENGTH in x.shape)
    length = (values - fixed) // max(1, per_step)
    return [(length, *x.shape[1:]) if ANY_LENGTH in x.shape else x.shape for x in inputs]


def check_shapes(inputs: Sequence[Input], found: Sequence[Shape], name: str) -> None:
    """Refuse shapes that `shapes_at` would get wrong, which would mix up the inputs' values."""
    if len(inputs) < 2:
        return
    expected = shapes_at(inputs, sum(map(math.prod, found)))

    def squeezed(shapes: Sequence[Shape]) -> list[list[int]]:
        return [[size for size in shape if size != 1] for shape in shapes]

    if squeezed(found) != squeezed(expected):
        shown = (str(["L" if n == ANY_LENGTH else n for n in x.shape]) for x in inputs)
        raise HatchrunError(
            f"The inputs of a sample of {name} have the shapes {[[*x] for x in found]}, not "
            f"{' and '.join(shown).replace("'", '')}. Give them in that order, and pad sequences "
            "of different lengths to fixed ones."
        )
