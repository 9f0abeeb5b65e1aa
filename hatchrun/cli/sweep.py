"""A checked sweep from its plan to its tables."""

import sys
from pathlib import Path

from hatchrun.cli.compose import Sweep
from hatchrun.experiment import output_dir, pipeline
from hatchrun.experiment.overview import overview
from hatchrun.experiment.runs import plan_runs
from hatchrun.runfolder import RUN_FILE
from hatchrun.train.store import Store
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError


def run_sweep(sweep: Sweep, plan_only: bool) -> int:
    shared = sweep.settings[0]
    # A launcher's jobs find their own devices: a cluster's login node has none.
    device = None if sweep.launcher else machine.describe(machine.devices(shared.device))
    store = Store(Path(shared.store_dir))
    output_dir.check_writable("store_dir", store.root)
    output_dir.check_writable("output_dir", Path(shared.output_dir or "outputs"))
    machine.keep_freed_memory()

    runs, failures = plan_runs(sweep.settings)
    if not runs:
        raise HatchrunError("\n".join(failures))
    print(overview(runs, store), f"Device: {device or 'chosen by each job'}", sep="\n", flush=True)
    for failure in failures:
        print(f"Left out of this sweep: {failure}", file=sys.stderr)
    if plan_only:
        return int(bool(failures))

    with output_dir.claimed(shared.output_dir, {run.name for run in runs}) as folder:
        if sweep.launcher:
            from hatchrun.cli.launch import launch

            failed = launch(runs, sweep.launcher, folder)
        else:
            failed = pipeline.execute(runs, store, folder)
        failures += [f"{run.name}: {failed[run.name]}" for run in runs if run.name in failed]
        if finished := [folder / run.name for run in runs if run.name not in failed]:
            _report(folder, [path for path in finished if (path / RUN_FILE).exists()])
    for failure in failures:
        print(f"hatchrun: {failure}", file=sys.stderr)
    return int(bool(failures))


def _report(folder: Path, finished: list[Path]) -> None:
    from hatchrun import report  # late, so that no worker carries pandas and matplotlib

    print(f"\n{report.build(folder, finished)}\n\nReport:   {folder / 'report.html'}")
    if len(finished) == 1:
        print(f"Ensemble: {finished[0] / 'ensemble'}")
