"""Running one measurement in a process of its own, and printing tables."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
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
        start, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", *map(str, arguments)]
        process = psutil.Popen(command, stdout=output, stderr=errors)
        next_look = start + 1
        while process.poll() is None:
            time.sleep(0.01)
            if time.perf_counter() > next_look:  # seldom, since looking takes a core too
                next_look += 1
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    infos = [member.memory_full_info() for member in family]
                    peak = max(peak, sum(getattr(info, "pss", info.rss) for info in infos))
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if check and process.returncode:
            raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{errors.read()}")
        return Measured(seconds, peak / 1e6, output.read())


def run_contender(**trial: Any) -> dict[str, Any]:
    measured = measure("benchmark.contenders", json.dumps(trial))
    return json.loads(measured.output.splitlines()[-1]) | {"megabytes": measured.megabytes}


def show(title: str, rows: list[dict[str, Any]]) -> None:
    print(f"\n{title}\n{pd.DataFrame(rows).fillna('').to_string(index=False)}", flush=True)
