"""From the command line and the YAML files to the checked settings of every run."""

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hatchrun.cli.configs import GROUPS, ConfigFolder
from hatchrun.cli.overrides import AS_TYPED, FOLDERS, MAX_RUNS, parse
from hatchrun.settings import MethodSettings, Settings, is_user_method, validate
from hatchrun.utils.errors import HatchrunError

type Grid = dict[str, list[Any]]

SWEEP_WIDE = (*FOLDERS, "device", "workers")  # these have one value for a whole sweep


@dataclass(frozen=True)
class Sweep:
    settings: list[Settings]
    launcher: DictConfig | None  # a launcher plugin's settings, if one was chosen


def compose(
    arguments: Sequence[str], multirun: bool, config_dir: Path | None, config_name: str
) -> Sweep:
    for_hydra = [x for x in arguments if x.lstrip("+").startswith(("hydra.", "hydra/"))]
    for word in for_hydra:
        if word.lstrip("+").startswith(("hydra.run.", "hydra.sweep.")):
            raise HatchrunError(f"{word} has no effect here. Use output_dir=DIR.")
    typed = dict(parse(x, multirun) for x in arguments if x not in for_hydra)
    with tempfile.TemporaryDirectory() as root:
        folder = ConfigFolder(Path(root), config_dir)
        try:
            with hydra.initialize_config_dir(root, version_base="1.3"):
                sweep = _Composer(folder, Path(config_name).stem, for_hydra).sweep(typed)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise HatchrunError(_explain(folder.in_users_words(str(error)))) from error
    for key in SWEEP_WIDE:
        if len({getattr(settings, key) for settings in sweep.settings}) > 1:
            raise HatchrunError(f"A sweep has one {key}. Run a command for each.")
    return sweep


class _Composer:
    def __init__(self, folder: ConfigFolder, config_name: str, for_hydra: list[str]) -> None:
        self.folder, self.config_name, self.for_hydra = folder, config_name, for_hydra
        # Hydra takes a tenth of a second for each call. So it only composes the files, once for
        # each combination of them, and `_values` applies the other overrides.
        self._files = cache(self._compose_files)

    def sweep(self, typed: Grid) -> Sweep:
        runs: list[dict[str, Any]] = []
        for experiment in typed.pop("experiment", [None]):
            chosen = {"experiment": [experiment]} if experiment else {}
            first = next(_points(chosen | typed))
            config, hydras = self._files(_choices(first))
            grids = config.get("grids") or [hydras.sweeper.get("params") or {}]
            for grid in grids:  # a key on the command line overrides that key in the grid
                runs += map(self._values, _points(chosen | _grid(grid) | typed))
        basic = hydras.runtime.choices["hydra/launcher"] == "basic"
        return Sweep(_checked(runs), None if basic else hydras.launcher)

    def _compose_files(self, choices: tuple[tuple[str, Any], ...]) -> tuple[DictConfig, DictConfig]:
        if ".py:" in str(name := dict(choices).get("method")):
            raise HatchrunError(f"A method of your own is typed as method.name={name}.")
        overrides = [f"{group}={self.folder.choose(group, str(x))}" for group, x in choices]
        config = hydra.compose(self.config_name, overrides + self.for_hydra, True)
        OmegaConf.set_struct(config, False)
        hydras = config.pop("hydra")
        for group in ("task", "widening", "recipe"):
            if isinstance(config.get(group), DictConfig) and "name" not in config[group]:
                config[group].name = self.folder.title(group, hydras.runtime.choices.get(group))
        return config, hydras

    def _values(self, point: dict[str, Any]) -> Any:
        config = self._files(_choices(point))[0].copy()
        config.pop("grids", None)
        for key, value in point.items():
            if key not in GROUPS:
                literal = key in AS_TYPED and isinstance(value, str)
                value = value.replace("${", r"\${") if literal else value
                OmegaConf.update(config, key, value, force_add=True)
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _checked(runs: list[dict[str, Any]]) -> list[Settings]:
    """Validate each run, after removing a user's method's settings from the built-in methods."""
    methods = [run["method"] for run in runs if isinstance(run.get("method"), dict)]
    user_keys = {key for method in methods if is_user_method(method.get("name")) for key in method}
    for method in (method for method in methods if not is_user_method(method.get("name"))):
        for key in user_keys - MethodSettings.model_fields.keys():
            method.pop(key, None)
    return [validate(Settings, run) for run in runs]


def _choices(point: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((g, "null" if point[g] is None else point[g]) for g in GROUPS if g in point)


def _grid(grid: Any) -> Grid:
    if not isinstance(grid, DictConfig | dict):
        raise HatchrunError("`grids` must be a list, each entry with lines of `key: a,b,c`.")
    texts = {k: ",".join(map(str, v)) if OmegaConf.is_list(v) else v for k, v in grid.items()}
    return dict(parse(f"{key!s}={text}", sweeping=True) for key, text in texts.items())


def _points(grid: Grid) -> Iterator[dict[str, Any]]:
    count = math.prod(map(len, grid.values()))
    if not 0 < count <= MAX_RUNS:
        raise HatchrunError(f"That sweep has {count:,} runs; it may have 1 to {MAX_RUNS:,}.")
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def _explain(message: str) -> str:
    for launcher in ("submitit", "joblib"):
        if f"Could not find 'hydra/launcher/{launcher}" in message:
            return f"That launcher needs its plugin: pip install hydra-{launcher}-launcher"
    return message
