"""`report.tensorboard`: each network's curves as it trains, and each run's test scores."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hatchrun import runfolder
from hatchrun.experiment.runs import Run
from hatchrun.train.store import MemoryStore
from hatchrun.utils.errors import HatchrunError, warn_once
from hatchrun.utils.files import remove

log = logging.getLogger(__name__)

FOLDER = "tensorboard"  # in a run's folder


class TensorBoard:
    def __init__(self, runs: Sequence[Run], folder: Path | None) -> None:
        self.runs = [run for run in runs if run.settings.report.tensorboard]
        if self.runs and folder is None:
            raise HatchrunError("report.tensorboard needs an output_dir to write to.")
        if self.runs and not find_spec("tensorboard"):
            raise HatchrunError("report.tensorboard needs TensorBoard: pip install tensorboard")
        self._folders = {run: Path(folder or "", run.name, FOLDER) for run in self.runs}
        self._writers: dict[Path, Any] = {}
        self._epochs = Counter[Path]()  # that have been written
        for each in self._folders.values():  # a repeated command writes them all again
            for file in each.glob("**/events.out.tfevents.*"):
                remove(file)

    def add_history(self, key: str, history: list[dict[str, float]]) -> None:
        """Of the network with this key, so far."""
        for run, folder in self._folders.items():
            for path in (folder / name for name, x in run.plan.networks.items() if x.key == key):
                for row in history[self._epochs[path] :]:
                    self._epochs[path] += 1
                    self._write(path, row, self._epochs[path])

    def close(self, store: MemoryStore) -> None:
        """Add the networks that were stored already, and the scores."""
        for run, folder in self._folders.items():
            for spec in run.plan.networks.values():
                if record := store.record(spec):
                    self.add_history(spec.key, record.history)
            if (folder.parent / runfolder.RUN_FILE).exists():
                scores = runfolder.read_run(folder.parent).scores
                self._write(folder, {f"ensemble/{k}": x for k, x in scores.items()}, 0)
        for writer in self._writers.values():
            with suppress(OSError):  # `_write` has warned of it
                writer.close()

    def _write(self, path: Path, values: dict[str, float], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        try:
            if path not in self._writers:
                self._writers[path] = SummaryWriter(str(path))
            for name, value in values.items():
                self._writers[path].add_scalar(name, value, step)
            self._writers[path].flush()
        except OSError as error:  # the networks matter more than their curves
            warn_once(log, f"Cannot write TensorBoard's files: {error.strerror or error}.")
