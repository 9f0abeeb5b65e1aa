"""Running one measurement in a process of its own, and printing tables."""

import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import Any

import pandas as pd
import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float  # the peak over all its processes, with shared pages counted once
    output: str


def measure(*arguments: object, check: bool = True) -> Measured:
    """Run `python -m arguments...`."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
        process, done = subprocess.Popen(command, stdout=output, stderr=errors), Event()
        with ThreadPoolExecutor(1) as watcher:
            peak = watcher.submit(_peak_memory, psutil.Process(process.pid), done)
            try:
                process.wait()
            finally:
                seconds = time.perf_counter() - start
                done.set()
        output.seek(0)
        errors.seek(0)
        if check and process.returncode:
            raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{errors.read()}")
        return Measured(seconds, peak.result() / 1e6, output.read())


def _peak_memory(process: psutil.Process, done: Event) -> int:
    peak = 0
    while not done.wait(2):  # seldom, since looking takes a core too
        with suppress(psutil.Error):
            infos = [each.memory_full_info() for each in [process, *process.children(True)]]
            peak = max(peak, sum(getattr(info, "pss", info.rss) for info in infos))
    return peak


def run_contender(options: Namespace, **trial: Any) -> dict[str, Any]:
    trial |= {
        key: vars(options)[key] for key in ("loader_workers", "data_dir", "device", "precision")
    }
    measured = measure("benchmark.contenders", json.dumps(trial))
    return json.loads(measured.output.splitlines()[-1]) | {"megabytes": measured.megabytes}


def show(title: str, rows: list[dict[str, Any]]) -> None:
    print(f"\n{title}\n{pd.DataFrame(rows).fillna('').to_string(index=False)}", flush=True)
