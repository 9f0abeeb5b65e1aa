from pathlib import Path

import pandas as pd
import pytest
from support import table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hatchrun.experiment.output.tensorboard import TensorBoard


def scalars(folder, name):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


def test_the_curves_are_written_during_training_and_again_from_the_store(
    cli, no_figures, monkeypatch
):
    close, before_closing = TensorBoard.close, []
    monkeypatch.setattr(
        TensorBoard,
        "close",
        lambda x, store: before_closing.append(len(x._writers)) or close(x, store),
    )
    for _ in range(2):
        cli("train.epochs=3", "ensemble_size=2", "report.tensorboard=true", "output_dir=out")
        (board,) = Path("out").glob("*/tensorboard")
        for name, rows in pd.read_csv(board.parent / "history.csv").groupby("network"):
            assert scalars(board / name, "val_nll") == pytest.approx(list(rows["val_nll"]))
        assert scalars(board, "ensemble/nll") == pytest.approx(list(table("out")["nll"]))
    assert before_closing == [3, 0]
