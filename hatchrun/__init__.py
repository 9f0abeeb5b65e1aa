"""Cheap neural-network ensembles: train one SeedNet, widen it into members, fine-tune, average."""

import importlib
from typing import TYPE_CHECKING, Any

from hatchrun.utils.errors import HatchrunError, TrainingError

if TYPE_CHECKING:
    from hatchrun import metrics
    from hatchrun.api.ensembles import Ensemble, load
    from hatchrun.api.training import ensemble, fit, hatch
    from hatchrun.widening import widen

__version__ = "0.3.0"
__all__ = [
    "Ensemble",
    "HatchrunError",
    "TrainingError",
    "ensemble",
    "fit",
    "hatch",
    "load",
    "metrics",
    "widen",
]

# Imported on first use, so that `hatchrun --help` does not wait for PyTorch.
_HOMES = {
    "Ensemble": "api.ensembles",
    "ensemble": "api.training",
    "fit": "api.training",
    "hatch": "api.training",
    "load": "api.ensembles",
    "widen": "widening",
}
_PUBLIC_MODULES = ("methods", "runfolder", "widening")


def __getattr__(name: str) -> Any:
    if name not in __all__ and name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'hatchrun' has no attribute {name!r}")
    module = importlib.import_module(f"hatchrun.{_HOMES.get(name, name)}")
    return getattr(module, name, module)


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES, "__version__"]
