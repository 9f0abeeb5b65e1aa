"""`ensemble`, `fit` and `hatch`: the command line's engine, on a model and data from Python."""

import re
from numbers import Integral
from typing import Any, TypedDict, Unpack, cast

import torch
from torch import nn

from hatchrun import methods
from hatchrun.data.batches import BatchSource, in_order
from hatchrun.experiment.regression import ScaledLoss
from hatchrun.experiment.tensor_task import Posed, pose
from hatchrun.inference import pooling
from hatchrun.inference.calibration import Calibration, HeldOut
from hatchrun.inference.ensembles import Ensemble
from hatchrun.inference.saving import Manifest
from hatchrun.methods.planner import Planner, TaskInfo
from hatchrun.methods.widths import Layer
from hatchrun.models.describe import describe
from hatchrun.models.inspection import evaluating, head_of
from hatchrun.models.reinit import reinitialise
from hatchrun.settings import MAX_MEMBERS, Settings, preset, validate
from hatchrun.train.initial import load_network
from hatchrun.train.parallel.device_worker import restoring_process_state
from hatchrun.train.parallel.scheduler import train
from hatchrun.train.plan_jobs import check_plan, jobs_of
from hatchrun.train.problem import Loss
from hatchrun.train.store import MemoryStore
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import seed_from


class Options(TypedDict, total=False):
    """What `fit` and `hatch` also take. `docs/python.md` has the defaults."""

    validation_data: Any
    validation: int | None
    loss: Loss | None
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


def ensemble(
    model: nn.Module, num_members: int = 5, seed: int | None = None, *, strict: bool = True
) -> nn.ModuleList:
    """Untrained copies of `model`, each re-initialised. Without a seed, torch's is drawn on.

    Args:
        strict: False lets parameters that nothing resets, such as a class token, keep their values.
    """
    if not isinstance(num_members, Integral) or not 1 <= num_members <= MAX_MEMBERS:
        raise HatchrunError(f"num_members must be a whole number from 1 to {MAX_MEMBERS}.")
    seed = int(torch.randint(2**31, ()) if seed is None else seed)
    seeds = (seed_from([seed, index]) for index in range(num_members))
    return nn.ModuleList(reinitialise(model, each, strict=strict) for each in seeds)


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
    devices, store = machine.devices(settings.device), MemoryStore()
    with restoring_process_state(), torch.inference_mode(False):
        held_out = o.get("validation_data"), settings.validation
        posed = pose(model, data, weights != "scratch", o.get("loss"), *held_out)
        problem, names = posed.problem, settings.task.layers

        def layers() -> dict[str, Layer]:
            found = problem.layers(names)
            return {name: found[name] for name in names or found}

        info = TaskInfo(
            problem.key, len(problem.train), None, weights, layers, reshapes=bool(names)
        )
        plan = _plan(settings, info)
        check_plan(plan, problem)
        jobs, quiet = jobs_of(plan, problem, store), not o.get("progress", True)
        for failure in train(jobs, store, devices, workers=settings.workers, quiet=quiet).values():
            raise HatchrunError(_in_arguments(failure))
        trained = _assemble(method, plan, posed, store).to(devices[0])
        if problem.classifies:
            parts = (_held_out(trained, x, devices[0]) for x in posed.held_out)
            update = {"calibration": Calibration.fit(*parts).to_json()}
            trained.manifest = trained.manifest.model_copy(update=update)
    return trained


def _in_arguments(message: str) -> str:
    """The command line's `train.lr` is the library's `lr`."""
    return re.sub(r"\b(train|task|method)\.(?!py\b)(?=[a-z])", "", message)


def _settings(method: str, size: int, epochs: float, o: Options) -> Settings:
    if unknown := sorted(o.keys() - Options.__annotations__.keys()):
        raise TypeError(f"Unexpected argument {unknown[0]}; see hatchrun.api.Options.")
    recipe, choices = preset("recipe", o.get("recipe", "fast"))
    values: dict[str, Any] = {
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
    values |= {key: o.get(key) for key in ("seed", "validation", "workers") if key in o}
    try:
        return validate(Settings, values)
    except HatchrunError as error:
        raise HatchrunError(_in_arguments(str(error))) from None


def _plan(settings: Settings, info: TaskInfo) -> methods.Plan:
    """With the unit of cost set so that each member trains for the epochs asked."""
    training = methods.plan(Planner(settings, info)).members[-1].training
    asked = settings.train.epochs or 1
    unit = asked * asked / training.epochs if training else asked
    scaled = settings.model_copy(
        update={"train": settings.train.model_copy(update={"epochs": unit})}
    )
    return methods.plan(Planner(scaled, info))


def _assemble(method: str, plan: methods.Plan, posed: Posed, store: MemoryStore) -> Ensemble:
    problem = posed.problem
    members = [load_network(problem, network, store.weights(network)) for network in plan.members]
    head = problem.model_info.head
    for member in members:
        if posed.units:
            posed.units.restore(member)
        if isinstance(problem.loss, ScaledLoss) and problem.loss.rewrites:
            problem.loss.restore_units(head_of(member, head))
    manifest = Manifest(
        method=method,
        architecture=describe(problem.template, problem.example),
        input_shape=list(problem.example.shape[1:]),
        input_dtype=cast(Any, str(problem.example.dtype).removeprefix("torch.")),
        output_shape=list(problem.model_info.output_shape),
        classes=posed.classes,
        columns=posed.columns,
        widths=[network.widths for network in plan.members],
        calibration=Calibration().to_json() if problem.classifies else None,
        sampled_head=head if plan.samples else None,
    )
    masks = None
    if plan.samples:
        masks = pooling.dropout_masks(plan.members[0], plan.samples, head_of(members[0], head))
    return Ensemble(members, manifest, masks)


def _held_out(
    trained: Ensemble, source: BatchSource | None, device: torch.device
) -> HeldOut | None:
    if not source:
        return None
    with evaluating(trained):
        batches = [
            (pooling.pool(trained.member_outputs(x).double())[0], y)
            for x, y in in_order(source.to(device), trained.batch_size)
        ]
    log_probs, labels = (torch.cat(part).cpu().numpy() for part in zip(*batches, strict=True))
    return log_probs, labels
