"""The library's data, a Dataset, a DataLoader or an (x, y) pair, read and checked."""

from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from hatchrun.data.batches import ArraySource, Batch, BatchSource, DatasetSource
from hatchrun.data.tensors import conversion, datasets
from hatchrun.data.tensors.conversion import as_tensor, check_finite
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
    classes: list[str] | None = None  # the name of each label, if the data has names
    is_text: bool = False  # the labels were strings or categorical, and hatchrun numbered them
    columns: list[str] | None = None  # the inputs' column names, if they were a DataFrame
    target_columns: list[str] | None = None  # the same for the targets
    hashes: list[int] = field(default_factory=list)  # empty if the inputs are in memory
    origins: list[Hashable] = field(default_factory=list)  # see `datasets.origins`

    def labelled_like(self, train: Samples, name: str) -> Self:
        """The same samples, with each class numbered as in the training data."""
        names, classes = self.classes, train.classes
        if (self.is_text or train.is_text) and None in (names, classes):
            raise HatchrunError(
                f"One of train_data and {name} has named or categorical labels, and the other "
                "numbers. Give them in one form."
            )
        if names is None or classes is None or names == classes:
            return self
        if unknown := sorted({names[i] for i in self.source.targets.unique()} - set(classes)):
            raise HatchrunError(
                f"{name} has classes that train_data lacks: {abbreviate(unknown)}. Remove them, "
                f"or name them as train_data does: {abbreviate(classes)}."
            )
        table = torch.tensor([classes.index(x) if x in classes else -1 for x in names])
        source = converted(self.source, lambda x, y: (x, table[y.long()]), classes)
        return replace(self, source=source, classes=classes)


def read(
    data: Any, name: str, arguments: int, train: Samples | None = None, key: str | None = None
) -> Samples:
    """Read the data, and check every sample.

    Args:
        name: The data's name in messages.
        arguments: How many inputs the model needs.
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
    if not indexed or hasattr(data, "shape") or isinstance(data, IterableDataset | dict):
        raise HatchrunError(
            f"{name} must be an (x, y) pair, a Dataset that can be indexed, or a DataLoader of "
            "one. Collect an iterable's samples in a list."
        )
    # A pair is (x, y). A longer sequence is a list of samples, or (x1, x2, y) if it holds arrays.
    if isinstance(data, Sequence) and data and (len(data) == 2 or hasattr(data[0], "shape")):
        samples = _from_arrays(data, name, arguments, train)
    elif len(data) >= 2:
        samples = _from_dataset(data, collate, name, arguments, key)
    if len(data) < 2 or len(samples.source) < 2:
        raise HatchrunError(f"{name} needs at least two samples.")
    return samples.labelled_like(train, name) if train else samples


def _inputs_and_targets(batch: Any, name: str, arguments: int) -> tuple[list[Any], Any]:
    *inputs, targets = conversion.fields_of(batch)
    if len(inputs) == 1 and conversion.is_several(inputs[0], arguments):  # ((x1, x2), y)
        return list(inputs[0]), targets
    if isinstance(batch, dict) and (
        len(batch) > 2 or not batch.keys() & set(conversion.TARGET_KEYS)
    ):
        raise HatchrunError(
            f"A sample of {name} is a dict of {abbreviate([*map(str, batch)])}. Make it a tuple: "
            "the model's inputs in their order, and then the target."
        )
    if not inputs:
        raise HatchrunError(f"A sample of {name} must be an input and a target, not one alone.")
    if len(inputs) != arguments:
        raise HatchrunError(
            f"A sample of {name} has {len(inputs) + 1} items, but the model takes "
            f"{'one input' if arguments == 1 else f'{arguments} inputs'}. Give exactly the inputs "
            "and then the target, with no ids or weights."
        )
    return inputs, targets


def _from_arrays(data: Any, name: str, arguments: int, train: Samples | None) -> Samples:
    given, targets = _inputs_and_targets(data, name, arguments)
    columns = train.columns if train else conversion.column_names(given[0])
    target_columns = train.target_columns if train else conversion.column_names(targets)
    columns = columns if len(given) == 1 else None
    given = [conversion.in_columns(x, columns, name) for x in given]
    targets = conversion.in_columns(targets, target_columns, name)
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
    first = [each[:BATCH] for each in inputs]
    return Samples(_in_memory(x, y), first, classes, bool(classes), columns, target_columns)


def _from_dataset(
    data: Any, collate: Callable[[list[Any]], Any], name: str, arguments: int, key: str | None
) -> Samples:
    """Reads every sample once, for the targets and the digest."""

    def split(samples: list[Any]) -> tuple[list[Tensor], Any]:
        inputs, targets = _inputs_and_targets(collate(samples), name, arguments)
        return [as_tensor(x, f"The inputs in {name}") for x in inputs], targets

    def batch(samples: list[Any]) -> Batch:
        inputs, targets = split(samples)
        return conversion.side_by_side(inputs), _numbered(targets, words, name)

    rows = torch.arange(len(data))
    source = DatasetSource(data, rows, split)
    digests, hashes, targets, table = [], [], [], []
    try:
        again = conversion.side_by_side(first := next(source.read(rows, BATCH, seed=len(data)))[0])
        is_table = again.ndim == 2 and len(data) * again.shape[1] <= MOST_TABLE_VALUES
        for inputs, y in source.read(rows, BATCH):
            check_finite(x := conversion.side_by_side(inputs).cpu(), name, torch.float32)
            digests.append(tensors_digest({"x": x}))
            hashes += conversion.row_hashes(x.float())
            targets.append(y)
            is_table = is_table and x.shape[1:] == again.shape[1:]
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
    samples = Samples(source, [x.cpu() for x in first], words or names, bool(words))
    if is_table and torch.equal(again, torch.cat(table)):
        return replace(samples, source=_in_memory(again, y))
    is_random = is_table or tensors_digest({"x": again}) != digests[0]
    contents = [key, name] if is_random else [digests, tensors_digest({"y": y})]
    source = DatasetSource(data, rows, batch, y, digest([len(data), contents]), is_random)
    return replace(samples, source=source, hashes=hashes, origins=datasets.origins(data))


def _in_memory(x: Tensor, y: Tensor) -> ArraySource:
    return ArraySource(x, y, digest=tensors_digest({"x": x, "y": y}))


def _names_in(targets: Any, name: str) -> list[str] | None:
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
    return [str(x) for x in (sorted(known) if categories is None else categories)]


def _numbered(targets: Any, classes: list[str] | None, name: str) -> Tensor:
    if classes is None:
        y = as_tensor(targets, f"The targets in {name}").cpu()
        return y if y.is_floating_point() else y.long()
    labels = {each: label for label, each in enumerate(classes)}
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
