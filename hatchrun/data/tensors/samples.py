"""The library's data, a Dataset, a DataLoader or an (x, y) pair, read and checked."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from hatchrun.data.batches import ArraySource, Batch, BatchSource, DatasetSource
from hatchrun.data.tensors import conversion, datasets
from hatchrun.data.tensors.arguments import Arguments, Shape
from hatchrun.data.tensors.conversion import Label, as_label, as_tensor, check_finite
from hatchrun.utils.checksummed import tensors_digest
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import digest
from hatchrun.utils.text import abbreviate

MOST_TABLE_VALUES = 2**27  # a Dataset of rows is held in memory if it has at most this many values
BATCH = 32


@dataclass(frozen=True)
class Samples:
    """One of `train_data`, `validation_data` and `test_data`."""

    source: BatchSource  # its targets are numbers, in the type that they were given in
    inputs: list[Tensor]  # the first few inputs, as a tensor for each of the model's arguments
    names: tuple[str, ...]  # those arguments' names
    shapes: set[tuple[Shape, ...]]  # the inputs' shapes for one sample, in each of the batches
    are_flags: bool = False  # the targets were True and False
    classes: list[Label] | None = None  # the name of each label, if the data has names
    is_text: bool = False  # the labels were strings or categorical, and hatchrun numbered them
    columns: list[str] | None = None  # the inputs' column names, if they were a DataFrame
    target_columns: list[Label] | None = None  # the same for the targets
    # If the inputs came in a dict, its keys that are neither an input nor the target.
    unused: list[str] | None = None
    hashes: list[int] = field(default_factory=list)  # empty if the inputs are in memory
    origins: list[Hashable] = field(default_factory=list)  # see `datasets.origins`

    @property
    def is_named(self) -> bool:
        return self.unused is not None

    def labelled_like(self, train: Samples, name: str) -> Self:
        """The same samples, with each class numbered as in the training data."""
        names, classes = ([*map(str, x.classes or [])] for x in (self, train))
        if (self.is_text or train.is_text) and not (names and classes):
            raise HatchrunError(
                f"One of train_data and {name} has named or categorical labels, and the other "
                "numbers. Give them in one form."
            )
        if not names or not classes or names == classes:
            return self
        if unknown := sorted({names[i] for i in self.source.targets.unique()} - set(classes)):
            raise HatchrunError(
                f"{name} has classes that train_data lacks: {abbreviate(unknown)}. Remove them, "
                f"or name them as train_data does: {abbreviate(classes)}."
            )
        table = torch.tensor([classes.index(x) if x in classes else -1 for x in names])
        source = converted(self.source, lambda x, y: (x, table[y.long()]), classes)
        return replace(self, source=source, classes=train.classes)


def read(
    data: Any,
    name: str,
    arguments: Arguments = Arguments(),  # noqa: B008
    train: Samples | None = None,
    key: str | None = None,
) -> Samples:
    """Read the data, and check every sample.

    Args:
        name: The data's name in messages.
        arguments: What the model can be given.
        train: The training data, whose columns and classes are matched by name.
        key: The caller's name for the data, which replaces its digest if its samples are random.
    """
    data, collate = datasets.unwrap_loader(data, name)
    if collate is conversion.collate and type(data) is TensorDataset:
        data = data.tensors
    elif collate is conversion.collate and type(data) is Subset:
        whole = data.dataset  # as `random_split` gives it
        data = whole[list(data.indices)] if type(whole) is TensorDataset else data
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if not indexed or hasattr(data, "ndim") or isinstance(data, IterableDataset):
        raise HatchrunError(
            f"{name} must be an (x, y) pair, a Dataset that can be indexed, or a DataLoader of "
            "one. Collect an iterable's samples in a list."
        )
    arguments = replace(arguments, trained_on=train.names) if train else arguments
    # A pair is (x, y). A longer sequence is a list of samples, or (x1, x2, y) if it holds arrays.
    in_order = isinstance(data, Sequence) and data and (len(data) == 2 or hasattr(data[0], "shape"))
    if collate is conversion.collate and (in_order or isinstance(data, Mapping)):
        samples = _from_arrays(data, name, arguments, train)
    elif len(data) >= 2:
        samples = _from_dataset(data, collate, name, arguments, key)
    if len(data) < 2 or len(samples.source) < 2:
        raise HatchrunError(f"{name} needs at least two samples.")
    return samples.labelled_like(train, name) if train else samples


def _unused(batch: Any, inputs: dict[str, Any], targets: Any) -> list[str] | None:
    fields = batch if isinstance(batch, Mapping) else batch[0]
    if not isinstance(fields, Mapping):
        return None
    used = {*map(id, inputs.values()), id(targets)}
    return [str(key) for key, values in fields.items() if id(values) not in used]


def _shapes(inputs: list[Tensor]) -> tuple[Shape, ...]:
    return tuple(tuple(x.shape[1:]) for x in inputs)


def _from_arrays(data: Any, name: str, arguments: Arguments, train: Samples | None) -> Samples:
    named, targets = arguments.inputs_and_targets(data, name)
    given, unused = list(named.values()), _unused(data, named, targets)
    columns = train.columns if train else conversion.column_names(given[0])
    headings = [*map(as_label, getattr(targets, "columns", []))] or None
    headings = train.target_columns if train else headings
    columns = columns if len(given) == 1 else None
    given = [conversion.in_columns(x, columns, name) for x in given]
    targets = conversion.in_columns(targets, headings, name)
    inputs = [as_tensor(x, f"The inputs in {name}").cpu() for x in given]
    x, classes = conversion.side_by_side([*map(torch.atleast_1d, inputs)]), _names_in(targets, name)
    y = _numbered(targets, classes, name)
    if x.ndim < 2 or y.ndim < 1 or len(x) != len(y):
        raise HatchrunError(
            f"{name} needs x of shape [N, ...] and N targets, not {[*x.shape]} and {[*y.shape]}."
            + (" For a single column, use x[:, None]." if x.ndim == 1 else "")
        )
    check_finite(x, name)
    check_finite(y, name)
    found = [each[:BATCH] for each in inputs], tuple(named), {_shapes(inputs)}, _are_flags(targets)
    return Samples(_in_memory(x, y), *found, classes, bool(classes), columns, headings, unused)


def _from_dataset(
    data: Any,
    collate: Callable[[list[Any]], Any],
    name: str,
    arguments: Arguments,
    key: str | None,
) -> Samples:
    """Reads every sample once, for the targets and the digest."""

    def split(samples: list[Any]) -> tuple[list[Tensor], Any]:
        inputs, targets = arguments.inputs_and_targets(collate(samples), name)
        return [as_tensor(x, f"The inputs in {name}") for x in inputs.values()], targets

    def batch(samples: list[Any]) -> Batch:
        inputs, targets = split(samples)
        return conversion.side_by_side(inputs), _numbered(targets, words, name)

    rows = torch.arange(len(data))
    source = DatasetSource(data, rows, split)
    digests, hashes, targets, table, shapes = [], [], [], [], set()
    try:
        pair = next(DatasetSource(data, rows, collate).read(rows, 2))
        named, y = arguments.inputs_and_targets(pair, name)
        unused, arguments = _unused(pair, named, y), replace(arguments, trained_on=tuple(named))
        again = conversion.side_by_side(first := next(source.read(rows, BATCH, seed=len(data)))[0])
        is_table = again.ndim == 2 and len(data) * again.shape[1] <= MOST_TABLE_VALUES
        for inputs, y in source.read(rows, BATCH):
            check_finite(x := conversion.side_by_side(inputs).cpu(), name, torch.float32)
            digests.append(tensors_digest({"x": x}))
            hashes += conversion.row_hashes(x.float())
            targets.append(y)
            shapes.add(_shapes(inputs))
            is_table = is_table and len(shapes) == 1
            table += [x] if is_table else []
        every = torch.cat(targets) if torch.is_tensor(y) else [x for y in targets for x in y]
        words = _names_in(every, name)
        y = _numbered(every, words, name)
        # A table is cheap to read twice, which also finds a transform that seldom applies.
        if is_table:
            reread = source.read(rows, BATCH, seed=len(data))
            again = torch.cat([conversion.side_by_side(inputs).cpu() for inputs, _ in reread])
    except HatchrunError:
        raise
    except (TypeError, AttributeError, RuntimeError, ValueError, LookupError) as error:
        raise HatchrunError(
            f"{name} must give an input, always of one shape, and a target. Images of different "
            f"sizes need a transform such as Resize. ({type(error).__name__}: {error})"
        ) from error
    check_finite(y, name)
    names = datasets.class_names(data, name)
    if y.is_floating_point() or y.ndim > 1 or not 0 <= y.min() <= y.max() < len(names or []):
        names = None
    found = [x.cpu() for x in first], tuple(named), shapes, _are_flags(every)
    samples = Samples(source, *found, words or names, bool(words), unused=unused)
    if is_table and torch.equal(again, torch.cat(table)):
        return replace(samples, source=_in_memory(again, y))
    is_random = is_table or tensors_digest({"x": again}) != digests[0]
    contents = [key, name] if is_random and key is not None else [digests, tensors_digest({"y": y})]
    source = DatasetSource(data, rows, batch, y, digest([len(data), contents]), is_random)
    return replace(samples, source=source, hashes=hashes, origins=datasets.origins(data))


def _in_memory(x: Tensor, y: Tensor) -> ArraySource:
    return ArraySource(x, y, digest=tensors_digest({"x": x, "y": y}))


def _are_flags(targets: Any) -> bool:
    if isinstance(targets, Sequence) and targets:
        return not isinstance(targets[0], str) and _are_flags(targets[0])
    return isinstance(targets, bool) or "bool" in str(getattr(targets, "dtype", ""))


def _names_in(targets: Any, name: str) -> list[Label] | None:
    """The class names: sorted for string labels, and as declared for categorical ones."""
    if isinstance(targets, Tensor) or (
        isinstance(targets, Sequence) and targets and not isinstance(targets[0], str)
    ):
        return None
    values = np.asarray(targets).ravel()
    categories = getattr(getattr(targets, "dtype", None), "categories", None)
    if categories is None and not (
        values.dtype.kind in "OU" and any(isinstance(x, str) for x in values)
    ):
        return None
    known = {x for x in values if isinstance(x, str)} if categories is None else set(categories)
    if not all(x in known for x in values):
        raise HatchrunError(f"Some labels in {name} are missing. Remove those samples.")
    return [as_label(x) for x in (sorted(known) if categories is None else categories)]


def _numbered(targets: Any, classes: list[Label] | None, name: str) -> Tensor:
    if classes is None:
        y = as_tensor(targets, f"The targets in {name}").cpu()
        return y if y.is_floating_point() else y.long()
    labels = {str(each): label for label, each in enumerate(classes)}
    return torch.tensor([labels[str(x)] for x in np.asarray(targets).ravel()])


def converted(
    source: BatchSource, convert: Callable[[Tensor, Tensor], Batch], description: Any
) -> BatchSource:
    """A source whose batches pass through `convert`, which `description` names in its digest."""
    name = digest([source.digest, description])
    if isinstance(source, ArraySource):
        return ArraySource(*convert(torch.as_tensor(source.inputs), source.targets), digest=name)
    assert isinstance(source, DatasetSource)
    collate = source.collate
    _, targets = convert(torch.zeros(0), source.targets)
    return replace(source, collate=lambda x: convert(*collate(x)), targets=targets, digest=name)


def take(source: BatchSource, rows: Tensor) -> BatchSource:
    name = digest([source.digest, rows.tolist()])
    if isinstance(source, DatasetSource):
        return replace(source, rows=source.rows[rows], targets=source.targets[rows], digest=name)
    assert isinstance(source, ArraySource)
    return ArraySource(torch.as_tensor(source.inputs)[rows], source.targets[rows], digest=name)


def spread(source: BatchSource, most: int) -> Tensor:
    """The indices of at most `most` random samples, which are always the same."""
    return torch.randperm(len(source), generator=torch.Generator().manual_seed(0))[:most]
