"""Telling default weights from custom-initialised or trained ones, and drawing new weights."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hatchrun.models.inspection import WEIGHTED
from hatchrun.models.reinit import reinitialise, seeded

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)


def initialised_by_model(model: nn.Module) -> list[str]:
    """The trainable parameters that the modules' `reset_parameters` cannot have drawn."""
    small = sum(x.numel() for x in model.parameters()) < 10**6  # a large model needs fewer draws
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about parameters that nothing resets
        draws = [reinitialise(model, seed, strict=False) for seed in range(8 if small else 3)]
    return [
        name
        for name, value in model.named_parameters()
        if value.requires_grad
        and not _could_be_drawn(
            value.detach().float(),
            torch.stack([each.get_parameter(name).detach() for each in draws]).float(),
            model.get_submodule(name.rpartition(".")[0]),
        )
    ]


def _could_be_drawn(value: Tensor, draws: Tensor, module: nn.Module) -> bool:
    """Whether `value` looks like one of `draws`, which are default initialisations.

    The margins are wide, so that default weights are never taken for custom ones by chance.
    """
    if torch.equal(draws[0], draws[1]):
        return torch.equal(value, draws[0])
    if isinstance(module, WEIGHTED) and type(module).__module__.startswith("torch."):
        bound = 1.001 / math.sqrt(module.weight[0].numel())  # of the default uniform distribution
        if draws.abs().max() <= bound < value.abs().max() and value.numel() > 8:
            return False
    count, ratio = value.numel(), (value.square().mean() / draws.square().mean()).sqrt()
    return bool(math.exp(-14 / count - 5 / count**0.5) < ratio < 1 + 8 / count + 5 / count**0.5)


def redraw(
    model: nn.Module, seed: int, initialised: Sequence[str], *, strict: bool = False
) -> nn.Module:
    """A copy with fresh weights, in which the `initialised` parameters have their original scale.

    `initialised` names the parameters that the model initialises itself. Their matrices are
    shuffled, which preserves the distribution of the values. Their vectors and embeddings stay as
    they are, since each entry may have a meaning, such as a class's prior.
    """
    fresh = reinitialise(model, seed, strict=strict)
    with seeded(seed), torch.no_grad():
        for name in initialised:
            value: Tensor = model.get_parameter(name)
            module = model.get_submodule(name.rpartition(".")[0])
            if value.ndim > 1 and not isinstance(module, nn.Embedding | nn.EmbeddingBag):
                # Use the default draw, since equal units would all learn the same.
                if _is_constant(value) and value.any():
                    continue
                value = value.flatten()[torch.randperm(value.numel())].view(value.shape)
            fresh.get_parameter(name).copy_(value)
    return fresh


def looks_trained(model: nn.Module, initialised: Sequence[str]) -> bool:
    """Whether the trainable weights have a structure that only training gives them."""
    for module in model.modules():
        # No initialisation gives a normalisation layer both varied scales and varied shifts.
        if isinstance(module, NORMS) and all(
            x is not None and x.requires_grad and not _is_constant(x)
            for x in (module.weight, module.bias)
        ):
            return True
    layers = {
        f"{k}.weight".lstrip(".") for k, x in model.named_modules() if isinstance(x, WEIGHTED)
    }
    matrices = [
        model.get_parameter(name).detach().flatten(1) for name in initialised if name in layers
    ]
    found = [_has_main_direction(x[:256, :1024]) for x in matrices if min(x.shape) >= 8]
    return any(found) and sum(found) >= len(found) / 2


def _has_main_direction(matrix: Tensor) -> bool:
    """Whether the largest singular value is too large for a random matrix.

    A random m × n matrix has no singular value far above its std × (√m + √n).
    """
    centred = (matrix - matrix.mean()).float().nan_to_num()
    edge = centred.std() * sum(map(math.sqrt, centred.shape))
    return not _is_constant(matrix) and bool(torch.linalg.matrix_norm(centred, 2) > 1.25 * edge)


def _is_constant(values: Tensor) -> bool:
    return bool(values.min() == values.max())
