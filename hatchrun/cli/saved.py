"""The arguments with which `predict` and `export` name a saved ensemble."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hatchrun.inference.ensembles import Ensemble


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"hatchrun {command}", description=description)
    parser.add_argument("ensemble", metavar="ENSEMBLE_DIR", type=Path)
    parser.add_argument("--model", metavar="module:function", help="builds a custom class")
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="RATE",
        help="add a decision, accept, review or unfamiliar, with at most this share of the "
        "accepted images wrong, such as 0.05",
    )
    return parser


def open_ensemble(options: argparse.Namespace, device: str) -> "Ensemble":
    from hatchrun.inference.ensembles import load
    from hatchrun.inference.saving import read_manifest
    from hatchrun.models.catalog import build

    manifest, model = read_manifest(options.ensemble), None
    if options.model:
        model = build(
            options.model,
            manifest.output_shape[-1] if manifest.output_shape else 1,
            manifest.input_shape[0],
            manifest.input_shape[-1],
        )
    return load(options.ensemble, model, device)
