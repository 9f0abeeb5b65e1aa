from pathlib import Path

import pandas as pd
import pytest
from support import table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hatchrun.methods import Method


def scalars(folder, name):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


class Watching(Method):
    """While its members train, it reads their SeedNet's curve."""

    def plan(self, planner):
        return planner.hatched(range(planner.size))

    def collect(self, network, batches, progress):
        (folder,) = Path("out").glob("*/tensorboard/SeedNet")
        Path("epochs seen").write_text(str(len(scalars(folder, "val_nll"))))


def test_the_curves_are_written_during_training_and_again_from_the_store(cli, no_figures):
    typed = f"method.name={__name__}:Watching", "train.epochs=3", "ensemble_size=2"
    for plan in ("3 to train", "0 to train"):
        assert plan in cli(*typed, "report.tensorboard=true", "output_dir=out").out
        (board,) = Path("out").glob("*/tensorboard")
        for name, rows in pd.read_csv(board.parent / "history.csv").groupby("network"):
            assert scalars(board / name, "val_nll") == pytest.approx(list(rows["val_nll"]))
        assert scalars(board, "ensemble/nll") == pytest.approx(list(table("out")["nll"]))
    assert Path("epochs seen").read_text() == "3"
