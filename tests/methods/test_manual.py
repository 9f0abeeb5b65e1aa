import re

from support import ROOT, planned

from hatchrun import methods

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_the_manuals_new_method_runs_through_to_its_tables(cli, monkeypatch, no_figures):
    scope = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope)
    monkeypatch.setitem(methods.METHODS, "seed_and_members", scope["SeedAndMembers"])
    typed = ("method.name=seed_and_members", "train.epochs=1", "ensemble_size=2")
    assert len(planned(*typed).plan.networks) == 3
    assert "seed_and_members ×3" in cli(*typed).out.partition("Table 1")[2]
