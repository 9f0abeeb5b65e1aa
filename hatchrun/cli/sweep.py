"""A checked sweep from its plan to its tables."""

import sys
from functools import partial
from pathlib import Path

from hatchrun.cli.compose import Sweep
from hatchrun.cli.launch import launch
from hatchrun.experiment import pipeline
from hatchrun.experiment.output import output_dir
from hatchrun.experiment.output.overview import overview
from hatchrun.experiment.planning import plan_runs
from hatchrun.train.store import Store
from hatchrun.utils import machine
from hatchrun.utils.errors import HatchrunError
from hatchrun.utils.files import check_writable

LISTED_ENSEMBLES = 10  # of a sweep on the user's own images


def run_sweep(sweep: Sweep, plan_only: bool) -> int:
    shared = sweep.settings[0]
    # A launcher's jobs find their own devices: a cluster's login node has none.
    device = None if sweep.launcher else machine.describe(machine.devices(shared.device))
    store = Store(Path(shared.store_dir))
    check_writable("store_dir", store.root)
    check_writable("output_dir", Path(shared.output_dir or "outputs"))
    machine.retain_freed_memory()

    runs, failures = plan_runs(sweep.settings)
    if not runs:
        raise HatchrunError("\n".join(failures))
    print(overview(runs, store), f"Device: {device or 'chosen by each job'}", sep="\n", flush=True)
    for failure in failures:
        print(f"Left out of this sweep: {failure}", file=sys.stderr)
    if plan_only:
        return int(bool(failures))

    folder = Path(shared.output_dir) if shared.output_dir else output_dir.new_folder()
    executor = partial(launch, sweep.launcher) if sweep.launcher else pipeline.execute
    outcome = pipeline.run_all(runs, store, folder, executor)
    if outcome.summary:
        print(f"\n{outcome.summary}\n\nReport:   {folder / 'report.html'}")
    if len(finished := [run for run in runs if run.name not in outcome.failures]) == 1:
        print(f"Ensemble: {folder / finished[0].name / output_dir.ENSEMBLE}")
    elif len(finished) <= LISTED_ENSEMBLES and all(run.settings.task.path for run in finished):
        for run in finished:
            models = ", ".join(str(part.task.model_name) for part in run.parts)
            print(f"Ensemble: {folder / run.name / output_dir.ENSEMBLE} ({models})")
    failures += [f"{name}: {message}" for name, message in outcome.failures.items()]
    failures += filter(None, [outcome.report_failure])
    for failure in failures:
        print(f"hatchrun: {failure}", file=sys.stderr)
    return int(bool(failures))
