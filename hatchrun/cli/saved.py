"""The arguments with which `predict` and `export` name a saved ensemble."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hatchrun.inference.predictor import Predictor

log = logging.getLogger(__name__)


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"hatchrun {command}", description=description)
    parser.add_argument("ensemble", metavar="ENSEMBLE_DIR", type=Path)
    parser.add_argument(
        "--model",
        metavar="module:function",
        action="append",
        help="builds a custom class; repeat it for each of several",
    )
    parser.add_argument(
        "--method", metavar="FILE.py:Class", help="your own method, if it is needed"
    )
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="RATE",
        help="add a decision, accept, review or unfamiliar, with at most this share of the "
        "accepted images wrong, such as 0.05",
    )
    return parser


def open_ensemble(options: argparse.Namespace, device: str) -> Predictor:
    from hatchrun.inference.loading import load_predictor
    from hatchrun.inference.saving import read_manifest
    from hatchrun.models.zoo.catalog import build

    manifest = read_manifest(options.ensemble)
    classes, shape = manifest.output_shape[-1] if manifest.output_shape else 1, manifest.input_shape
    models = [build(name, classes, shape[0], shape[-1]) for name in options.model or []]
    model = models[0] if len(models) == 1 else models or None
    ensemble = load_predictor(options.ensemble.expanduser(), model, device, options.method)
    if (ensemble.check(None, options.max_error) or 0) > 1:
        log.warning(
            "Nothing will be accepted: the held-out images had too many mistakes, overall or in "
            f"one class, for an error rate of {options.max_error:g}. The report shows which rates "
            "can be promised."
        )
    return ensemble
