"""`hatchrun [-m] KEY=VALUE ...`: read the arguments, and check them before PyTorch is imported."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import yaml

from hatchrun.cli.compose import compose
from hatchrun.utils.errors import HatchrunError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise HatchrunError(f"{message}. Settings are typed as KEY=VALUE; see hatchrun --help.")


def main(arguments: Sequence[str]) -> int:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-cn", "--config-name", default="config")
    parser.add_argument("-c", "--cfg", action="store_true")
    parser.add_argument("--plan", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    # Hydra's users type `--cfg job`, so accept and ignore the `job`.
    overrides = [word for word in options.overrides if not (options.cfg and word == "job")]
    sweep = compose(overrides, options.multirun, options.config_dir, options.config_name)
    if options.cfg:
        values = (settings.model_dump() for settings in sweep.settings)
        print(yaml.safe_dump_all(values, sort_keys=False, allow_unicode=True), end="")
        return 0

    from hatchrun.cli.sweep import run_sweep

    return run_sweep(sweep, plan_only=options.plan)
