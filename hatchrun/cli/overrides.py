"""`key=value` arguments in Hydra's grammar, except that paths are taken as they are typed."""

import itertools
import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from hatchrun.cli import COMMANDS
from hatchrun.cli.configs import GROUPS
from hatchrun.settings import Columns
from hatchrun.utils.errors import HatchrunError, did_you_mean

FOLDERS = ("data_dir", "store_dir", "output_dir")
AS_TYPED: tuple[str, ...] = (
    *GROUPS,
    *FOLDERS,
    "task.name",
    "task.path",
    "task.checkpoint",
    "task.model",
    "method.name",
    "ood",
)
AS_TYPED += (
    "task.labels",
    "task.group_pattern",
    "task.label_separator",
    *(f"task.columns.{x}" for x in Columns.model_fields),
)
MAX_RUNS = 10_000


def parse(argument: str, sweeping: bool) -> tuple[str, list[Any]]:
    """A key, and the values that it takes in turn."""
    key, equals, text = argument.partition("=")
    if not equals:
        hint = did_you_mean(argument, COMMANDS) if argument.isalpha() else ""
        hint = hint or "Quote a value that has spaces."
        raise HatchrunError(f"Expected KEY=VALUE, not {argument}. {hint}")
    key = key.lstrip("+")
    is_list = re.fullmatch(r"\[.*\]", text) and not (key == "task.labels" and Path(text).exists())
    if key in ("task.columns.label", "task.labels") and is_list:
        values = _lists_of_names(text)
    elif key in AS_TYPED and not text.startswith(("'", '"')):
        whole = (
            not sweeping
            or key in (*FOLDERS, "task.group_pattern", "task.label_separator")
            or Path(text).expanduser().exists()
        )
        if key in GROUPS and "," in text and not Path(text).exists():
            whole = False
        values = [None if x == "null" else x for x in ([text] if whole else text.split(","))]
    else:
        values = _in_hydras_grammar(key, text)
    if len(values) > 1 and not sweeping:
        raise HatchrunError(f"{argument} lists several values. Add -m to run them all.")
    return key, values


def _lists_of_names(text: str) -> list[Any]:
    """`[a,b]` or `[a,b],[c,d]`. A name may have spaces, and needs quotes only around a comma."""
    name = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+?))\s*(?:,|$)""")
    return [["".join(x) for x in name.findall(each)] for each in text[1:-1].split("],[")]


def _in_hydras_grammar(key: str, text: str) -> list[Any]:
    try:
        parser = OverridesParser.create()
        override = parser.parse_override(f"key={text}")
        if not override.is_sweep_override():
            return [override.value()]
        texts = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
        if len(texts) > MAX_RUNS:
            raise HatchrunError(f"{key}={text} makes more than {MAX_RUNS:,} runs.")
        return [parser.parse_override(f"key={each}").value() for each in texts]
    except HydraException as error:
        raise HatchrunError(
            f"Cannot read {key}={text}. If it is text, quote it twice: \"{key}='{text}'\""
        ) from error
