"""`ensemble`, `fit` and `hatch`: the command line's engine, on a model and data from Python."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict, Unpack, cast

import torch
from torch import Tensor, nn

from hatchrun import machine, methods, pooling, samples
from hatchrun.calibration import Calibration, HeldOut
from hatchrun.ensembles import Ensemble
from hatchrun.errors import HatchrunError
from hatchrun.files import digest
from hatchrun.models.describe import describe
from hatchrun.models.probe import evaluating, head_of, probe
from hatchrun.models.reinit import clone, reinitialise
from hatchrun.recipes import Facts, Planner
from hatchrun.regression import ScaledError
from hatchrun.saving import Manifest
from hatchrun.settings import MAX_MEMBERS, Settings, preset, validate
from hatchrun.store import Shelf
from hatchrun.train.feeds import Feed, in_order
from hatchrun.train.host import borrowed_process
from hatchrun.train.planned import check_plan, jobs_of
from hatchrun.train.problem import Problem
from hatchrun.train.scheduler import train
from hatchrun.train.start import restored

HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 5000


class Options(TypedDict, total=False):
    """What `fit` and `hatch` also take. `docs/python.md` has the defaults."""

    validation_data: Any
    validation: int | None
    loss: Callable[[Tensor, Tensor], Tensor] | None
    lr: float | None
    batch_size: int | None
    device: str | torch.device
    seed: int
    recipe: str
    layers: list[str] | None
    noise: float | None
    precision: str
    workers: int | None
    progress: bool


def ensemble(model: nn.Module, num_members: int = 5, seed: int | None = None) -> nn.ModuleList:
    """Untrained copies of `model`, each re-initialised. Without a seed, torch's is drawn on."""
    if not isinstance(num_members, int) or not 1 <= num_members <= MAX_MEMBERS:
        raise HatchrunError(f"num_members must be a whole number from 1 to {MAX_MEMBERS}.")
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    seeds = (int(digest([seed, index])[:15], 16) for index in range(num_members))
    return nn.ModuleList(reinitialise(model, each) for each in seeds)


def fit(
    model: nn.Module,
    train_data: Any,
    method: str = "hatch_b",
    ensemble_size: int = 5,
    epochs: float = 10,
    **options: Unpack[Options],
) -> Ensemble:
    """Train an ensemble from scratch. `model` gives the architecture, and is not changed.

    Args:
        train_data: A Dataset or an (x, y) pair. Float targets mean regression.
        epochs: How long each member trains. A SeedNet's training comes on top.
    """
    return _train(model, train_data, "scratch", method, ensemble_size, epochs, options)


def hatch(
    model: nn.Module,
    train_data: Any,
    ensemble_size: int = 5,
    epochs: float = 3,
    method: str = "hatch_b",
    **options: Unpack[Options],
) -> Ensemble:
    """Turn a trained model into an ensemble. It is the SeedNet, and is not changed.

    The result is calibrated only with `validation_data`, since the model may have seen all of
    `train_data`.
    """
    return _train(model, train_data, "checkpoint", method, ensemble_size, epochs, options)


def _train(
    model: nn.Module, data: Any, weights: str, method: str, size: int, epochs: float, o: Options
) -> Ensemble:
    settings = _settings(method, size, epochs, o)
    devices = machine.devices(settings.device)
    with borrowed_process():  # reading a Dataset draws on the caller's generators
        problem, conformal = _problem(model, data, weights, o)
        layers = partial(problem.layers, settings.task.layers)
        plan = _plan(settings, Facts(problem.key, len(problem.train), None, weights, layers))
        check_plan(plan, problem)
        shelf = Shelf()
        quiet = not o.get("progress", True)
        failures = train(
            jobs_of(plan, problem, shelf), shelf, devices, workers=settings.workers, quiet=quiet
        )
        if failures:
            raise HatchrunError(next(iter(failures.values())).replace("train.", ""))
        trained = _assemble(method, plan, problem, shelf).to(devices[0])
        if problem.classifies:
            held_out = (
                _held_out(trained, feed, devices[0]) for feed in (problem.tuning, conformal)
            )
            update = {"calibration": Calibration.fit(*held_out).to_json()}
            trained.manifest = trained.manifest.model_copy(update=update)
    return trained


def _settings(method: str, size: int, epochs: float, o: Options) -> Settings:
    if unknown := sorted(o.keys() - Options.__annotations__.keys()):
        raise TypeError(f"Unexpected argument {unknown[0]}; see hatchrun.api.Options.")
    recipe, choices = preset("recipe", o.get("recipe", "fast"))
    values = {
        "task": {"layers": o.get("layers")},
        "method": {"name": method, "noise": o.get("noise")},
        "recipe": recipe,
        "widening": preset("widening", choices.get("widening", "paper"))[0],
        "train": {
            "epochs": epochs,
            "lr": o.get("lr"),
            "batch_size": o.get("batch_size"),
            "precision": o.get("precision", "auto"),
        },
        "ensemble_size": size,
        "device": str(o.get("device", "auto")),
    }
    return validate(
        Settings, values | {k: o.get(k) for k in ("seed", "validation", "workers") if k in o}
    )


def _plan(settings: Settings, facts: Facts) -> methods.Plan:
    """With the unit of cost set so that each member trains for the epochs asked."""
    training = methods.plan(Planner(settings, facts)).members[-1].training
    asked = settings.train.epochs or 1
    unit = asked * asked / training.epochs if training else asked
    scaled = settings.model_copy(
        update={"train": settings.train.model_copy(update={"epochs": unit})}
    )
    return methods.plan(Planner(scaled, facts))


def _problem(model: nn.Module, data: Any, weights: str, o: Options) -> tuple[Problem, Feed | None]:
    """The problem, and the held-out samples that are kept for conformal sets."""
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise HatchrunError("model must be an nn.Module with parameters to train.")
    template = clone(model).cpu()
    dtype = torch.float64 if next(model.parameters()).dtype == torch.float64 else torch.float32
    feed = samples.feed_of(data, "train_data", dtype)
    example, targets = samples.look(feed, "train_data")
    example = example.contiguous()
    measured = probe(template.to(dtype), example)
    classifies = not targets.is_floating_point()
    loss = o.get("loss") or nn.functional.cross_entropy
    held_out = None
    if classifies:
        _check_labels(targets, measured.output_shape, "train_data")
        feed, held_out = _hold_out(feed, weights, dtype, o)
    elif not o.get("loss"):
        head = None if measured.head is None else head_of(template, measured.head)
        loss = ScaledError(targets, measured.output_shape, head)
    tuning = conformal = None
    if held_out:
        _check_labels(
            samples.look(held_out, "validation_data")[1], measured.output_shape, "validation_data"
        )
        conformal, tuning = samples.divide(held_out, len(held_out) // 2)
    build = partial(reinitialise, template, strict=False)
    return Problem("library", template, build, example, feed, tuning, loss, classifies), conformal


def _hold_out(feed: Feed, weights: str, dtype: torch.dtype, o: Options) -> tuple[Feed, Feed | None]:
    if o.get("validation_data") is not None:
        return feed, samples.feed_of(o["validation_data"], "validation_data", dtype)
    count = o.get("validation")
    if count is None:
        count = min(HELD_OUT_MOST, int(HELD_OUT_SHARE * len(feed))) if weights == "scratch" else 0
    elif count and weights != "scratch":
        raise HatchrunError("The model may have seen all of train_data: pass validation_data.")
    if count > len(feed) - 2:
        raise HatchrunError(f"validation={count} leaves too little of {len(feed)} samples.")
    return samples.divide(feed, count)[::-1] if count else (feed, None)


def _check_labels(labels: Tensor, output_shape: tuple[int, ...], name: str) -> None:
    if len(output_shape) != 1 or labels.ndim != 1 or output_shape[0] < 2:
        raise HatchrunError(
            f"Whole-number targets in {name} mean one class for each sample, and the model must "
            f"give a logit for each class, not shape {[*output_shape]}. For regression, use floats."
        )
    if labels.min() < 0 or labels.max() >= output_shape[0]:
        raise HatchrunError(
            f"{name} has labels from {labels.min()} to {labels.max()}, but the model's "
            f"{output_shape[0]} outputs are the classes 0 to {output_shape[0] - 1}."
        )


def _assemble(method: str, plan: methods.Plan, problem: Problem, shelf: Shelf) -> Ensemble:
    members = [restored(problem, network, shelf.weights(network)) for network in plan.members]
    head = problem.probe.head
    if isinstance(problem.loss, ScaledError) and problem.loss.standardised:
        for member in members:
            problem.loss.restore_units(head_of(member, head))
    manifest = Manifest(
        method=method,
        architecture=describe(problem.template, problem.example),
        input_shape=list(problem.example.shape[1:]),
        input_dtype=cast(Any, str(problem.example.dtype).removeprefix("torch.")),
        outputs=(problem.probe.output_shape or (1,))[-1],
        widths=[network.widths for network in plan.members],
        calibration=Calibration().to_json() if problem.classifies else None,
        sampled_head=head if plan.samples else None,
    )
    masks = None
    if plan.samples:
        masks = pooling.dropout_masks(plan.members[0], plan.samples, head_of(members[0], head))
    return Ensemble(members, manifest, masks)


def _held_out(trained: Ensemble, feed: Feed | None, device: torch.device) -> HeldOut | None:
    if not feed:
        return None
    with evaluating(trained):
        batches = [
            (pooling.pool(trained.member_outputs(x).double())[0], y)
            for x, y in in_order(feed.to(device), trained.batch_size)
        ]
    log_probs, labels = (torch.cat(part).cpu().numpy() for part in zip(*batches, strict=True))
    return log_probs, labels
