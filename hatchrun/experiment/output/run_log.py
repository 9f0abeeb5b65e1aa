"""The files that a run's folder has from its start: its config, its environment and its log."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import yaml

from hatchrun.experiment.output.output_dir import ENSEMBLE
from hatchrun.experiment.output.overview import overview
from hatchrun.experiment.runs import Run
from hatchrun.train.store import MemoryStore
from hatchrun.utils import machine
from hatchrun.utils.files import write_json

log = logging.getLogger("hatchrun")


class _RunLogs(logging.Handler):
    """Appends each line to the log of every run that it concerns."""

    def __init__(self, runs: Sequence[Run], folder: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self.folder = folder
        self.keys = {run.name: [x.key for x in run.plan.networks.values()] for run in runs}
        # A library caller's own handlers go on getting the levels that they got before.
        self.passed_on = log.getEffectiveLevel() if log.propagate else logging.CRITICAL

    def emit(self, record: logging.LogRecord) -> None:
        subject = getattr(record, "run", None) or getattr(record, "network", None)
        for name, keys in self.keys.items():
            if subject in (None, name, *keys):
                path = self.folder / name / "run.log"
                # A lost line must not stop the training. A full disk is reported with the results.
                with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
                    print(self.format(record), file=file)
        if record.levelno >= self.passed_on:
            logging.root.handle(record)


def describe_run(folder: Path, run: Run, devices: list[torch.device]) -> None:
    write_json(folder / run.name / "environment.json", machine.environment(devices))
    config = yaml.safe_dump(run.settings.model_dump(), sort_keys=False, allow_unicode=True)
    (folder / run.name / "config.yaml").write_text(config, encoding="utf-8")


@contextmanager
def logging_to(
    folder: Path | None, runs: Sequence[Run], store: MemoryStore, devices: list[torch.device]
) -> Iterator[None]:
    if folder is None:
        yield
        return
    handler, level, propagate = _RunLogs(runs, folder), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        for run in runs:
            # An earlier result keeps its description until there is a new one.
            if not (folder / run.name / ENSEMBLE).exists():
                describe_run(folder, run, devices)
            log.debug(overview([run], store), extra={"run": run.name})
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
