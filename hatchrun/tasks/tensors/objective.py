"""The one place that decides what is learnt, from a model's outputs, the targets and the loss."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hatchrun.data.tensors.conversion import Label
from hatchrun.methods.base import Loss
from hatchrun.models.adapter import Adapter
from hatchrun.targets import Classes, MultiLabel, Regression, Target
from hatchrun.tasks.model_outputs import ModelOutputs, read_outputs
from hatchrun.tasks.tensors import losses
from hatchrun.tasks.tensors.losses import AdaptedLoss, first_that_works
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.text import abbreviate

log = logging.getLogger(__name__)

YES_OR_NO = ({0, 1}, {-1, 1}, {1, 2})  # float targets with only these values are two classes
FEW_CLASSES = 5  # whole numbers from 0 to fewer than this could be labels as well as counts
IGNORED = -100  # PyTorch's `ignore_index`, which is no class


@dataclass(frozen=True)
class Objective:
    target: Target
    adapter: Adapter  # makes the model give a logit for each class, or else the targets' values
    loss: Loss | None  # None for a regression's default
    values: list[float] | None = None  # for a classifier, the target that stands for each class
    classes: list[Label] | None = None  # and the user's label for each
    soft: bool = False  # it trains on class probabilities
    rescales: bool = False  # a regression whose outputs are in the targets' units

    def labels(self, targets: Tensor) -> Tensor:
        """Each sample's class from 0. For probabilities, that is the likeliest."""
        rows = targets.unsqueeze(-1).flatten(1).double()
        if rows.shape[1] > 1:
            return rows.argmax(1)
        return torch.searchsorted(rows.new_tensor(self.values), rows[:, 0].contiguous())


def infer_objective(
    model: nn.Module,
    example: Tensor,
    targets: dict[str, Tensor],
    names: list[Label] | None,
    loss: Loss | None,
) -> Objective:
    """Decide, or refuse.

    Args:
        targets: By the data's argument name, the training targets first.
        names: Of the labels, if the data has any.
    """
    given = next(iter(targets.values()))
    y = given.reshape(len(given), -1)
    for name, other in targets.items():
        if other[0].numel() != y.shape[1]:
            raise HatchrunError(
                f"A target of {name} has shape {[*other.shape[1:]]}, but one of train_data has "
                f"{[*given.shape[1:]]}. Give them in one form."
            )
    is_whole = y.shape[1] == 1 and bool((y == y.long()).all())
    present: list[float] = []  # the labels in any of the data, if the targets could be labels
    if is_whole:
        present = torch.cat([x.double().unique() for x in targets.values()]).unique().tolist()
    sizes = [len(present), int(present[-1]) + 1] if is_whole else []
    outputs = read_outputs(model, example, [*sizes, y.shape[1]])
    calls = losses.calls_of(loss, outputs.shape, given[:7])
    for_classes, for_values = (
        bool(x & set(calls)) for x in (losses.FOR_CLASSES, losses.FOR_VALUES)
    )
    # A loss such as MSELoss is how a caller says that targets of 0 and 1 are plain values.
    regresses = for_values and not for_classes and outputs.ending == "logits" and not names
    same_size = outputs.size == y.shape[1]

    if is_whole and outputs.size == 1 and not regresses:
        two = next((x for x in YES_OR_NO if set(present) <= x), None)
        if two or (len(present) == 2 and not given.is_floating_point()):
            return _classifier(outputs, sorted(two or present), names, loss, calls, given)
        few = present == list(range(min(len(present), FEW_CLASSES)))
        if names or for_classes or (few and not given.is_floating_point() and loss is None):
            raise HatchrunError(
                f"The targets look like {len(present)} classes, but the model has one output. Give "
                "it one for each class. For a regression, use float targets."
            )
    elif is_whole and outputs.size > 1 and outputs.is_vector:
        # With a loss of the caller's own, floats may be values to be given several quantiles.
        if not given.is_floating_point() or loss is None or for_classes:
            _check_ignore_index(loss, present, outputs.size)
            values = _class_values(present, names, outputs.size)
            return _classifier(outputs, values, names, loss, calls, given)
    elif same_size and not regresses and y.min() >= 0 and y.max() <= 1:
        is_hard = bool(((y == 0) | (y == 1)).all())
        if outputs.size > 1 and outputs.is_vector and (y.sum(1) - 1).abs().max() < 0.02:
            values = [*map(float, range(outputs.size))]
            return _classifier(outputs, values, names, loss, calls, given, soft=not is_hard)
        if is_hard or losses.BINARY & set(calls):
            return _independent_labels(outputs, loss, calls, given)
    return _regression(outputs, loss, given, for_classes)


def _check_ignore_index(loss: Loss | None, present: list[float], count: int) -> None:
    """The loss sees the labels numbered from 0, so its `ignore_index` must mean the same there."""
    ignored = getattr(loss, "ignore_index", None)
    if ignored is None or (present[0] >= 0 and present[-1] < count):
        return
    if ignored in present or 0 <= ignored < count:
        raise HatchrunError(
            f"loss has ignore_index={ignored}, and the labels run from {present[0]:g} to "
            f"{present[-1]:g}. Every sample needs a class, so leave out any with the label "
            f"{ignored}, and give the loss no ignore_index."
        )


def _class_values(present: list[float], names: list[Label] | None, count: int) -> list[float]:
    """The label that each of the model's `count` outputs stands for."""
    whole = all(x == int(x) for x in present)
    if whole and present[0] >= 0 and present[-1] < count:
        return [*map(float, range(count))]
    if whole and len(present) == count and IGNORED not in present:
        return present
    found = f"labels from {present[0]:g} to {present[-1]:g}"
    found = f"the classes {abbreviate([*map(str, names)])}" if names else found
    raise HatchrunError(
        f"The data has {found}, {len(present):,} in all, but the model has {count} outputs. Give "
        f"it one for each class, or number the classes from 0 to {count - 1}. For a regression, "
        "give it one output."
    )


def _classifier(
    outputs: ModelOutputs,
    values: list[float],
    names: list[Label] | None,
    loss: Loss | None,
    calls: list[str],
    given: Tensor,
    soft: bool = False,
) -> Objective:
    count, renumbered = len(values), values != list(range(len(values)))
    kind = float if given.is_floating_point() and given[0].numel() == 1 else int
    classes = [(names or [])[int(x)] if 0 <= x < len(names or []) else kind(x) for x in values]
    if renumbered and not names:
        log.warning(
            f"The labels are {abbreviate([*map(str, classes)])}. Predictions number them from 0: "
            "label i, and column i of probs, stand for ensemble.classes[i]."
        )
    objective = Objective(Classes(), outputs.as_logits(), None, values, classes, soft)
    if loss is None:
        return replace(objective, loss=Classes.loss)
    form = losses.form_taken(calls, outputs.ending)
    candidates: list[Loss]
    if outputs.size == 1 and not {"cross_entropy", "nll_loss"} & set(calls):
        signed = values == [-1, 1] and not losses.BINARY & set(calls)
        codes, form = torch.tensor([-1.0 * signed, 1.0]), "sigmoid" if form == "softmax" else form
        shapes = [given.shape[1:], outputs.shape]  # the targets' own shape is tried first
        candidates = [AdaptedLoss(loss, form, outputs.shape, codes.view(2, *x)) for x in shapes]
    else:
        form = "softmax" if form == "sigmoid" and outputs.ending == "softmax" else form
        candidates = [loss if form == "logits" else AdaptedLoss(loss, form)]
        if not soft:  # or one-hot targets, first if they were given so
            one_hot = AdaptedLoss(loss, form, codes=torch.eye(count))
            candidates.insert(0 if given[0].numel() > 1 else 1, one_hot)
    rows = 5 if count == 7 else 7  # as many rows as classes could broadcast by accident
    logits = torch.zeros(rows, count, dtype=_dtype_of(loss))
    sample = logits + 1 / count if soft else torch.arange(rows) % count
    return replace(objective, loss=first_that_works(candidates, logits, sample))


def _independent_labels(
    outputs: ModelOutputs, loss: Loss | None, calls: list[str], given: Tensor
) -> Objective:
    """Multi-label targets, or masks. The outputs become logits."""
    if outputs.ending in ("softmax", "log_softmax"):
        raise HatchrunError(
            "A sample of the data can have several labels or none, but the model's softmax "
            "chooses exactly one. Remove the softmax."
        )
    log.warning("Each output is learnt as a yes or no of its own.")
    form = "logits" if loss is None else losses.form_taken(calls, outputs.ending)
    loss = loss or MultiLabel.loss
    adapted = AdaptedLoss(loss, "logits" if form == "logits" else "sigmoid")
    adapter = outputs.adapter
    if adapter.eval_only:
        raise HatchrunError("The model applies its sigmoid only in eval mode. Remove it.")
    adapter = replace(adapter, function="logit" if outputs.ending == "sigmoid" else None)
    names: list[Label] | None = [*range(outputs.size)] if outputs.is_vector else None
    return Objective(MultiLabel(), adapter, _checked(adapted, outputs, given), classes=names)


def _regression(
    outputs: ModelOutputs, loss: Loss | None, given: Tensor, for_classes: bool
) -> Objective:
    if outputs.size != given[0].numel():
        if loss is None or not given.is_floating_point():
            raise HatchrunError(
                f"Cannot tell what to learn: a target has shape {[*given.shape[1:]]}, and the "
                f"model's output {[*outputs.shape]}. A classifier needs one whole-number label for "
                "each sample and an output for each class. A regression needs an output for each "
                "value. Anything else needs float targets and a loss of your own."
            )
        # Such as a likelihood, from a mean and a variance for each target.
        return Objective(Regression(), outputs.adapter, _checked(loss, outputs, given))
    if for_classes:
        raise HatchrunError(
            "loss is one for classes, but the targets are not labels or probabilities. Leave loss "
            "out for a regression."
        )
    if isinstance(loss, nn.PoissonNLLLoss) and loss.log_input:  # the model gives log-rates
        adapter = replace(outputs.adapter, function="exp")
        return Objective(Regression(), adapter, AdaptedLoss(loss, "log"))
    if loss is not None:
        _checked(AdaptedLoss(loss, "logits"), outputs, given)
    return Objective(Regression(), outputs.adapter, loss, rescales=True)


def _checked(loss: Loss, outputs: ModelOutputs, given: Tensor) -> Loss:
    targets = given[:7].to(_dtype_of(loss))
    return first_that_works([loss], targets.new_full((len(targets), *outputs.shape), 0.5), targets)


def _dtype_of(loss: Loss) -> torch.dtype:
    """That of its class weights, if it has any."""
    buffers = loss.buffers() if isinstance(loss, nn.Module) else []
    return next((x.dtype for x in buffers if x.is_floating_point()), torch.float32)
