"""`fit`, `hatch` and `ensemble`: the library's way into the pipeline."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Unpack

import torch
from torch import nn

from hatchrun.api.ensembles import Ensemble
from hatchrun.api.options import FitOptions, Options, Request
from hatchrun.api.run import TRAINING_LOCK, train
from hatchrun.models.initialisation import initialised_by_model, looks_trained, redraw
from hatchrun.settings import MAX_MEMBERS
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import seed_from


def fit(
    model: nn.Module | Callable[[], nn.Module] | str,
    train_data: Any,
    method: str = "auto",
    ensemble_size: int = 5,
    epochs: float | None = None,
    **options: Unpack[FitOptions],
) -> Ensemble:
    """Train an ensemble. Nothing is written unless `store_dir` or `output_dir` is given.

    Args:
        model: A module, which is not changed, or a function that builds one. Its own
            initialisation or trained weights are kept. Or a name, as for `task.model`.
        train_data: An (x, y) pair, a Dataset or a DataLoader. What is learnt follows from the
            targets and the model's outputs. For a name, a folder of images, as for `task.path`.
        method: "hatch_chain", "hatch_b", "hatch_a", "deep_ens", "snapshot", "mc_dropout",
            "batch_ensemble", "mimo", "swag", "laplace", "vanilla", or your own as
            "mine.py:MyMethod". "auto" is a chain for an untrained convolutional network with
            5,000 training samples or more, and otherwise "hatch_b".
        ensemble_size: The number of members, up to 100.
        epochs: How long each member trains: by default 10, or for a folder as on the command line.
            A SeedNet's training comes on top.
        validation_data: Calibrates the ensemble.
        validation: Without `validation_data`, how many samples to hold out for that. By default a
            fifth up to 100, and from 1,000 samples a tenth, up to 5,000. With "folds", each member
            leaves out another fifth instead. That is the default for a pretrained classifier.
        groups: The patient, site or video of each training sample. A group is never both trained
            on and held out. Or a dict of those by argument name, such as "test_data".
        test_data: Is only scored. The scores are in the result's `scores`.
        loss: `loss(outputs, targets)`. By default cross-entropy, or squared error.
        recipe: "fast" or "paper".
        lr: The learning rate. By default the recipe's.
        batch_size: By default 16 to 512, by the size of the data.
        layers: The names of the layers to widen. By default the first three that can be.
        noise: On the copied units' weights, in standard deviations. By default the recipe's.
        share: The last module of a frozen trunk that the members share, "auto" or "none".
        seed: Decides every random draw of the networks.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "fp32" or "bf16".
        workers: The most networks that train at once. By default it follows the cores.
        store_dir: Keeps the trained networks, so that a repeated call resumes or trains nothing.
        output_dir: Gets the run's folder with the ensemble and, given test data, the tables and the
            report.
        data_key: With `store_dir`, your name for a Dataset whose samples are random. Change it
            whenever the data or its transforms change.
        settings: Any other of the command line's settings, such as `{"method.samples": 64}`.
        progress: Show a progress bar in a terminal or a notebook.

    Example:
        >>> x = torch.randn(200, 4)
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> fit(model, (x, x[:, 0] > 0), ensemble_size=2).predict(x).probs.shape
        torch.Size([200, 2])
    """
    return train(Request(model, train_data, method, ensemble_size, epochs, options, False))


def hatch(
    model: nn.Module,
    train_data: Any,
    ensemble_size: int = 5,
    epochs: float | None = None,
    method: str = "hatch_b",
    **options: Unpack[Options],
) -> Ensemble:
    """Turn a trained model into an ensemble, by fine-tuning widened copies of it.

    Args:
        model: The SeedNet. It is not changed.
        train_data: An (x, y) pair, a Dataset or a DataLoader, as for `fit`.
        ensemble_size: The number of members, up to 100.
        epochs: How long each member trains: by default 3.
        method: As for `fit`, except mimo. Each starts from the model's weights.
        validation_data: Calibrates the ensemble. The model must not have been trained on it.
        options: The others are those of `fit`, but for `validation`. No sample of `train_data` is
            held out, since the model may have seen them all.

    Example:
        >>> x = torch.randn(200, 4)
        >>> y = x[:, 0] > 0
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))  # trained, really
        >>> len(hatch(model, (x[:150], y[:150]), 2, validation_data=(x[150:], y[150:])))
        2
    """
    return train(Request(model, train_data, method, ensemble_size, epochs, options, True))


def ensemble(
    model: nn.Module, num_members: int = 5, seed: int | None = None, *, strict: bool = True
) -> nn.ModuleList:
    """Untrained copies of `model`, each re-initialised, for a training loop of your own.

    Args:
        model: Gives the architecture, and the scale of any weights that it initialises itself.
        num_members: How many copies, up to 100.
        seed: Decides their weights. By default it is drawn from torch's global generator.
        strict: False lets parameters that nothing resets, such as a class token, keep their values.

    Example:
        >>> len(ensemble(nn.Linear(4, 2), num_members=3))
        3
    """
    if not isinstance(num_members, Integral) or not 1 <= num_members <= MAX_MEMBERS:
        raise HatchrunError(f"num_members must be a whole number from 1 to {MAX_MEMBERS}.")
    with TRAINING_LOCK:
        seed = int(torch.randint(2**31, ()) if seed is None else seed)
        initialised = initialised_by_model(model)
        initialised = [] if looks_trained(model, initialised) else initialised
        seeds = (seed_from([seed, index]) for index in range(num_members))
        return nn.ModuleList(redraw(model, each, initialised, strict=strict) for each in seeds)
