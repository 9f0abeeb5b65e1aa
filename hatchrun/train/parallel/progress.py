"""How far each network has come, and how long the whole job will take."""

import logging
import sys
import time
from dataclasses import dataclass, field
from typing import Self

from hatchrun.train.job import Execution, Job
from hatchrun.utils.bars import Bar

log = logging.getLogger(__name__)

# Seconds until the first progress line, and between later ones, when not at a terminal.
FIRST_LINE, NEXT_LINE = 15, 60
OVERALL = "{percentage:3.0f}%|{bar}| {desc}"


@dataclass(eq=False)
class PendingJob:
    """A job's place in the queue."""

    job: Job
    execution: Execution
    # False for a job that is trained only while other processes have locked the required ones.
    required: bool
    after: list[PendingJob] = field(default_factory=list)  # its untrained ancestors
    descendants_work: float = 0.0  # the multiply-adds of the networks that wait for this one
    step: int = 0
    step_seconds: float | None = None
    running: bool = False
    done: bool = False
    announced: bool = False
    retried: bool = False
    failed_alone: bool = False
    _first_report: tuple[int, float] | None = None

    @property
    def key(self) -> str:
        return self.job.network.key

    @property
    def threads(self) -> int:
        return self.execution.threads

    @property
    def work(self) -> float:
        """The multiply-adds that the job has left."""
        return 0.0 if self.done else (self.job.steps - self.step) * self.job.step_work

    @property
    def priority(self) -> tuple[float, float]:
        """A sort key: most threads first, then most work left in the job and its descendants."""
        return -self.threads, -(self.work + self.descendants_work)

    def note(self, step: int, seconds: float) -> None:
        # The pace is measured from the first report, which leaves out the warm-up.
        if self._first_report is None or step < self._first_report[0]:
            self._first_report = step, seconds
        elif step > self._first_report[0]:
            self.step_seconds = (seconds - self._first_report[1]) / (step - self._first_report[0])
        self.step = step


def seconds_left(queue: list[PendingJob], capacity: int) -> float | None:
    """An estimate of the time left, or None until some job's pace is known.

    It is the work spread over all cores or GPUs, or the longest chain of dependent networks if that
    takes longer.
    """
    paces = {  # core-seconds for each multiply-add
        t.job.problem.key: t.step_seconds * t.threads / t.job.step_work
        for t in queue
        if t.step_seconds
    }
    if not paces:
        return None
    usual = sum(paces.values()) / len(paces)
    left = {t: t.work * paces.get(t.job.problem.key, usual) for t in queue if t.required}
    chains = {t: sum(left.get(a, 0) / a.threads for a in t.after) for t in left}
    longest = max(chains[t] + left[t] / t.threads for t in left)
    # Members cannot keep every core busy until their SeedNet has finished.
    descendants = [t for t in left if t.after and not t.done]
    staged = (
        min((chains[t] for t in descendants), default=0)
        + sum(left[t] for t in descendants) / capacity
    )
    return max(sum(left.values()) / capacity, longest, staged)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


class Progress:
    """Bars at a terminal; elsewhere, as in a batch job's log, a line now and then."""

    def __init__(self, queue: list[PendingJob], capacity: int, quiet: bool) -> None:
        self.queue, self.capacity = queue, capacity
        self.total = sum(pending.work for pending in queue if pending.required)
        self.bars: dict[PendingJob, Bar] = {}
        self.overall = None
        self.next_line = time.monotonic() + FIRST_LINE
        if not quiet and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self.overall = Bar(total=1.0, bar_format=OVERALL, leave=True, disable=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for bar in self.bars.values():
            bar.close()
        if self.overall is not None:
            self.show()
            self.overall.close()

    def show(self) -> None:
        if self.overall is None and time.monotonic() < self.next_line:
            return
        required = [pending for pending in self.queue if pending.required]
        fraction = 1 - sum(pending.work for pending in required) / self.total
        left = seconds_left(self.queue, self.capacity)
        text = f"{sum(pending.done for pending in required)} of {len(required)} networks"
        text += f", about {duration(left)} left" if left else ""
        if self.overall is None:
            self.next_line = time.monotonic() + NEXT_LINE
            log.info(f"{fraction:4.0%} trained: {text}")
            return
        self.overall.n = fraction
        self.overall.set_description_str(text)
        for pending in self.queue if sys.stderr.isatty() else []:
            if pending.running:
                self._bar(pending).update(pending.step - self._bar(pending).n)
            elif pending in self.bars:
                self.bars.pop(pending).close()

    def _bar(self, pending: PendingJob) -> Bar:
        if pending not in self.bars:
            self.bars[pending] = Bar(
                desc=pending.job.label,
                total=pending.job.steps,
                bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
            )
        return self.bars[pending]
