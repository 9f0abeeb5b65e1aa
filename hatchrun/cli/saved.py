"""The arguments with which a command names a saved ensemble."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hatchrun.inference.predictor import Predictor

log = logging.getLogger(__name__)

_DECISION = (
    "add a decision, accept, review or unfamiliar, with at most this share of the accepted images "
    "wrong"
)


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
    return parser


def add_max_error(parser: argparse.ArgumentParser, purpose: str = _DECISION) -> None:
    parser.add_argument("--max-error", type=float, metavar="RATE", help=f"{purpose}, such as 0.05")


def open_ensemble(
    options: argparse.Namespace, device: str, folder: Path | None = None
) -> Predictor:
    """The command's ensemble, or the one in `folder`."""
    from hatchrun.inference.loading import load_predictor
    from hatchrun.inference.saving import read_manifest
    from hatchrun.models.zoo.catalog import build

    manifest = read_manifest(path := (folder or options.ensemble).expanduser())
    # Of two ensembles, perhaps only one has a custom class.
    is_custom = manifest.mixed or any(
        "custom" in x.architecture for x in (manifest, *manifest.models)
    )
    classes, shape = manifest.output_shape[-1] if manifest.output_shape else 1, manifest.input_shape
    models = [build(name, classes, shape[0], shape[-1]) for name in options.model or []]
    models *= bool(is_custom or not getattr(options, "against", None))
    model = models[0] if len(models) == 1 else models or None
    return load_predictor(path, model, device, options.method)


def warn_if_none_is_accepted(ensemble: Predictor, max_error: float | None) -> None:
    from hatchrun.calibration.acceptance import AFTER_MANY_MISTAKES

    if (ensemble.check(None, max_error) or 0) > 1:
        log.warning(
            "Nothing will be accepted: the held-out images had too many mistakes, overall or in "
            f"one class, for an error rate of {max_error:g}. The report shows which rates "
            f"can be promised. {AFTER_MANY_MISTAKES}"
        )
