import logging
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import small_transformer

from hatchrun.cli import run

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def real_data():
    """Where the full suite finds the real data sets, or downloads them to."""
    return Path(os.environ.get("HATCHRUN_TEST_DATA", "data")).resolve()


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    """Loading a user's file adds its folder, which a later test's spawned worker would inherit."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs hatchrun in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        capsys.readouterr()
        returned = run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    yield call
    logger = logging.getLogger("hatchrun")
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def no_figures(monkeypatch):
    """Figures take most of a small run's time, and have tests of their own."""
    monkeypatch.setattr("hatchrun.report.figures.charts.draw", lambda *_: [])


@pytest.fixture
def forked_workers(monkeypatch):
    """So that they inherit a test's patches. pytest's own threads would rule out a fork."""
    monkeypatch.setattr("hatchrun.utils.processes.start_method", lambda: "fork")


@pytest.fixture
def small_backbone(monkeypatch):
    """A small, untrained stand-in for the download."""
    monkeypatch.setattr("timm.create_model", small_transformer())
