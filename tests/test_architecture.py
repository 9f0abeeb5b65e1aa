import ast
import re

import pytest
from support import ROOT, planned

from hatchrun import methods
from hatchrun.recipes import Planner

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| \w+ \| (`.*?) \|", PAGE, re.MULTILINE)
ORDER = [name for row in ROWS for name in re.findall(r"`(\w+)/?`", row)]
SOURCES = [file for file in (ROOT / "hatchrun").rglob("*.py") if file.parent.name != "hatchrun"]
SOURCES += (ROOT / "hatchrun").glob("[!_]*.py")


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", SOURCES, ids=lambda file: str(file.relative_to(ROOT)))
def test_imports_point_one_way(file):
    own = file.relative_to(ROOT / "hatchrun").parts[0].removesuffix(".py")
    below = {*ORDER[ORDER.index(own) :], "__version__"}
    assert {name[1] for name in imports(file) if name[0] == "hatchrun"} <= below
    assert own == "cli" or not {name[0] for name in imports(file)} & {"hydra", "omegaconf"}


def test_the_manuals_new_method_runs_through_to_its_tables(cli, monkeypatch, no_figures):
    scope = vars(methods) | {"Planner": Planner}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope)
    monkeypatch.setitem(methods.METHODS, "seed_and_members", scope["seed_and_members"])
    typed = ("method.name=seed_and_members", "train.epochs=1", "ensemble_size=2")
    assert len(planned(*typed).plan.networks) == 3
    assert "seed_and_members ×3" in cli(*typed).out.partition("Table 1")[2]
