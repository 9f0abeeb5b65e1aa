import logging
import multiprocessing
import os
import sys
import threading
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
def in_workers(monkeypatch):
    """Train in worker processes, although a test's networks are too small to be worth it."""
    monkeypatch.setattr("hatchrun.train.parallel.scheduler.MIN_PROCESS_WORK", 0)


@pytest.fixture
def in_one_process(monkeypatch):
    """Train in the test's own process, so that it sees what its model or its loss records."""
    monkeypatch.setattr("hatchrun.train.parallel.scheduler.MIN_PROCESS_WORK", float("inf"))


@pytest.fixture
def start_method(request):
    """Give hatchrun a real reason to start its workers by "spawn" or by "forkserver"."""
    before, done = multiprocessing.get_start_method(allow_none=True), threading.Event()
    thread = threading.Thread(target=done.wait)  # a second thread rules out a fork
    thread.start()
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
    done.set()
    thread.join()


@pytest.fixture
def forked_workers(monkeypatch):
    """A fork starts at once, but pytest's own threads would rule it out."""
    monkeypatch.setattr("hatchrun.utils.processes.start_method", lambda: "fork")


@pytest.fixture
def small_backbone(monkeypatch):
    """A small, untrained stand-in for the download."""
    monkeypatch.setattr("timm.create_model", small_transformer())
