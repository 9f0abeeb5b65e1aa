"""Decides which networks train when, so that no core or GPU waits while there is work."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

import safetensors.torch
import torch

from hatchrun.methods.spec import PROBE
from hatchrun.train.failure import explain
from hatchrun.train.job import Execution, Job, JobRequest
from hatchrun.train.margins import MARGINS
from hatchrun.train.parallel.device_worker import JobStatus, restoring_process_state
from hatchrun.train.parallel.progress import PendingJob, Progress
from hatchrun.train.parallel.workers import ProcessWorker, Worker, workers_can_train
from hatchrun.train.probe_jobs import train_probes
from hatchrun.train.store import MemoryStore
from hatchrun.utils import machine
from hatchrun.utils.checksummed import read_or_discard

log = logging.getLogger(__name__)

STREAMS = 8  # networks that share one GPU
MIN_PROCESS_WORK = 2e9  # multiply-adds; less is done before a worker would have started
POLL = 0.2  # seconds between checks on networks that another command is training


@dataclass(eq=False)
class WorkerSlot:
    """A worker and its networks: one on a CPU, several on a GPU."""

    worker: Worker
    jobs: dict[str, PendingJob] = field(default_factory=dict)
    requests: list[JobRequest] = field(default_factory=list)
    busy: bool = False


def train(
    jobs: Sequence[Job],
    store: MemoryStore,
    devices: list[torch.device],
    *,
    optional: Sequence[Job] = (),
    workers: int | None = None,
    compiled: bool | None = None,
    graphs: bool = True,
    quiet: bool = False,
    on_change: Callable[[set[str], dict[str, str]], None] = lambda unfinished, failures: None,
    on_history: Callable[[str, list[dict[str, float]]], None] = lambda key, history: None,
) -> dict[str, str]:
    """Train the jobs that `store` lacks. Return why each one that failed did, by key.

    While other commands hold the locks on all of `jobs`, `optional` ones train in the meantime.
    Whenever a job ends, `on_change` gets the keys of those still to come, and the failures so far.
    `on_history` gets a job's key and its epochs so far.
    """
    failures = _train_probes(jobs, store, devices[0])
    queue = {
        job.network.key: PendingJob(job, job.execution(devices[0], compiled), required)
        for required, group in ((False, optional), (True, jobs))
        for job in group
        if store.record(job.network) is None
        and job.training.optimizer != PROBE.optimizer
        and failures.keys().isdisjoint(job.network.prerequisites)
    }
    if not any(pending.required for pending in queue.values()):
        return failures
    scheduler = Scheduler(queue, store, devices, workers, graphs)
    progress = Progress(list(queue.values()), scheduler.capacity, quiet)
    with restoring_process_state(), progress:
        try:
            unfinished = set(queue)
            while scheduler.advance():
                progress.show()
                while scheduler.histories:
                    on_history(*scheduler.histories.popitem())
                if ended := {key for key in unfinished if queue[key].done}:
                    unfinished -= ended
                    on_change(unfinished, failures | scheduler.failures)
        finally:
            scheduler.close()
    return failures | scheduler.failures


def _train_probes(jobs: Sequence[Job], store: MemoryStore, device: torch.device) -> dict[str, str]:
    """Train the missing probes. Return why each one that failed did, by key."""
    failures, siblings = dict[str, str](), defaultdict(list)
    for job in {job.network.key: job for job in jobs}.values():
        if job.training.optimizer == PROBE.optimizer and store.record(job.network) is None:
            siblings[replace(job.network, fold=None).key].append(job)
    for group in siblings.values():
        try:
            train_probes(group, store, device)
        except Exception as error:
            failures |= {job.network.key: f"{job.label}: {explain(error)}" for job in group}
        machine.release_freed_memory()
    return failures


class Scheduler:
    def __init__(
        self,
        queue: dict[str, PendingJob],
        store: MemoryStore,
        devices: list[torch.device],
        workers: int | None,
        graphs: bool,
    ) -> None:
        self.store, self.devices, self.graphs = store, list(devices), graphs
        self.waiting = dict(queue)
        self.failures: dict[str, str] = {}
        self.histories: dict[str, list[dict[str, float]]] = {}  # by key, since they were read
        self.slots: list[WorkerSlot] = []
        self.gpu = devices[0].type == "cuda"
        self.capacity = len(devices) if self.gpu else machine.cores()
        work = sum(pending.work for pending in queue.values())
        alone = len(devices) == 1 if self.gpu else work < MIN_PROCESS_WORK
        problems = {x.job.problem.key: x.job.problem for x in queue.values()}
        self.inline = alone or not workers_can_train(problems.values(), self.capacity)
        # The last few networks take turns on the cores, so more can run than there are cores.
        self.limit = workers or (STREAMS * self.capacity if self.gpu else 2 * self.capacity - 1)
        if not self.gpu:
            self.limit = 1 if self.inline else self.limit
            self.capacity = min(self.capacity, self.limit)
        self.usual_limit = self.limit
        self.memory = float("inf") if self.gpu else 0.8 * machine.free_memory()
        for pending in queue.values():
            for earlier in filter(None, map(queue.get, pending.job.network.prerequisites)):
                pending.after.append(earlier)
                earlier.descendants_work += pending.work

    def advance(self) -> bool:
        """Start ready jobs, hand out time slices and read statuses. False once all is done."""
        if self._start_ready():
            return True
        if not self._running():
            if not any(pending.required for pending in self.waiting.values()):
                return False
            time.sleep(POLL)
            return True
        self._start_slices()
        busy = [slot for slot in self.slots if slot.busy]
        pipes = [slot.worker.connection for slot in busy if slot.worker.connection]
        ready = wait(pipes, POLL) if pipes else []
        for slot in busy:
            if slot.worker.connection is None or slot.worker.connection in ready:
                self._receive(slot)
        return True

    def close(self) -> None:
        for slot in self.slots:
            slot.worker.close()
            for key in slot.jobs:
                self.store.release(key)

    def _running(self) -> list[PendingJob]:
        return [pending for slot in self.slots for pending in slot.jobs.values()]

    def _start_ready(self) -> bool:
        """Start the networks that there is room for. True if more may be ready now."""
        for pending in list(self.waiting.values()):
            if failed := [each for each in pending.after if each.key in self.failures]:
                self._close_job(pending, self.failures[failed[0].key])
        ready = [t for t in self.waiting.values() if all(each.done for each in t.after)]
        to_come = sum(pending.threads for pending in ready if pending.required)
        for pending in sorted(ready, key=lambda t: (not t.required, t.priority)):
            if not self._has_room(pending, to_come):
                break
            to_come -= pending.threads
            if not self.store.claim(pending.key):
                if pending.required and not pending.announced:
                    pending.announced = True
                    _log_job(pending, "is being trained by another command")
            elif self.store.record(pending.job.network):  # another command has trained it
                self.store.release(pending.key)
                self._close_job(pending)
                return True
            else:
                self._assign(pending)
        return False

    def _has_room(self, pending: PendingJob, to_come: int) -> bool:
        running = self._running()
        if not pending.required:
            return not running and any(each.required for each in self.waiting.values())
        if not running or self._companions(pending):
            return True
        needed = sum(each.job.memory for each in [*running, pending])
        if len(running) >= self.limit or needed > self.memory:
            return False
        # Sharing a core costs memory and cache, so it is done only at the end, to even the load.
        in_use = sum(each.threads for each in running)
        return self.gpu or in_use < self.capacity or in_use + to_come < 2 * self.capacity

    def _assign(self, pending: PendingJob) -> None:
        network = pending.job.network
        checkpoint = self.store.checkpoint(network)
        if saved := checkpoint and read_or_discard(checkpoint):
            begun = Execution(**saved[1]["execution"])
            pending.execution = pending.execution.resuming(begun)
            if begun.bf16 and not pending.execution.bf16:
                _log_job(
                    pending, "began in bf16, and goes on in fp32 on this device.", logging.WARNING
                )
        slot = self._free_slot(pending)
        slot.jobs[pending.key] = self.waiting.pop(pending.key)
        pending.running = True
        needed = {x.key: safetensors.torch.save(self.store.weights(x)) for x in network.needs}
        # Checking a graph takes memory too, so a network that failed for that alone has none.
        graphs = self.graphs and not pending.failed_alone
        slot.requests.append(JobRequest(pending.job, pending.execution, needed, checkpoint, graphs))
        _log_job(pending, "resumes" if saved else "starts", logging.DEBUG)

    def _companions(self, pending: PendingJob) -> list[WorkerSlot]:
        """The worker, if any, that already makes this job's batches for other members."""
        if pending.retried:  # for lack of memory
            return []
        alike = pending.job.has_batches_of
        return [slot for slot in self.slots if any(alike(x.job) for x in slot.jobs.values())]

    def _free_slot(self, pending: PendingJob) -> WorkerSlot:
        if companions := self._companions(pending):
            return companions[0]
        unused = [d for d in self.devices if all(slot.worker.device != d for slot in self.slots)]
        if self.gpu and (self.slots if self.inline else not unused):
            return min(self.slots, key=lambda slot: len(slot.jobs))
        device = (unused or self.devices)[0]
        worker = Worker(device) if self.inline else ProcessWorker(device)
        self.slots.append(WorkerSlot(worker))
        return self.slots[-1]

    def _start_slices(self) -> None:
        """The network with the most left goes first, so that all finish together."""
        idle = [slot for slot in self.slots if slot.jobs and not slot.busy]
        for slot in sorted(idle, key=lambda slot: min(t.priority for t in slot.jobs.values())):
            held = [s for s in self.slots if s.busy]
            threads = sum(t.threads for s in [*held, slot] for t in s.jobs.values())
            if held and not self.gpu and threads > self.capacity:
                return
            requests, slot.requests, slot.busy = slot.requests, [], True
            slot.worker.run_slice(requests)

    def _receive(self, slot: WorkerSlot) -> None:
        slot.busy, dead = False, False
        try:
            statuses = slot.worker.statuses()
        except ChildProcessError as error:
            message = f"Its worker died ({error}), perhaps for lack of memory."
            statuses = [JobStatus(key, error=message, out_of_memory=True) for key in slot.jobs]
            dead = True
        concurrent, alone = len(self._running()), len(slot.jobs) == 1
        for status in statuses:
            pending = slot.jobs[status.key]
            if status.error is None:
                pending.note(status.step, status.seconds)
                self.histories[status.key] = status.history
            if status.result:
                weights, record = status.result
                tensors = safetensors.torch.load(weights)
                self.store.put(pending.job.network, tensors, record, pending.job.label)
                if status.margins:
                    self.store.cache(
                        pending.job.network, MARGINS, safetensors.torch.load(status.margins)
                    )
                _log_job(pending, f"trained in {record.seconds:.1f} s", logging.DEBUG)
            if status.result or status.error:
                del slot.jobs[status.key]
                self.store.release(status.key)
                if status.out_of_memory and alone and self._gives_up_gpu(slot):
                    pending.running, self.waiting[pending.key] = False, pending
                    dead = True
                else:
                    self._end(pending, status, concurrent)
        if dead or not (self.gpu or slot.jobs):
            slot.worker.close()
            self.slots.remove(slot)

    def _gives_up_gpu(self, slot: WorkerSlot) -> bool:
        """Leave a GPU that had no room for even one network, if there are others."""
        if not self.gpu or len(self.devices) == 1 or self.inline:
            return False
        self.devices.remove(slot.worker.device)
        log.warning(f"{slot.worker.device} is full. The other GPUs take its networks.")
        return True

    def _end(self, pending: PendingJob, status: JobStatus, concurrent: int) -> None:
        pending.running = False
        alone = self.limit == concurrent == 1
        if status.out_of_memory and not (alone and pending.failed_alone):
            pending.retried, pending.failed_alone = True, pending.failed_alone or alone
            self.limit = max(1, min(self.limit, concurrent - 1))
            self.waiting[pending.key] = pending
            _log_job(pending, f"will be tried again, {self.limit} at a time. {status.error}")
        else:
            self.limit = min(self.limit + 1, self.usual_limit)  # the memory may be back
            self._close_job(pending, status.error and f"{pending.job.label}: {status.error}")

    def _close_job(self, pending: PendingJob, error: str | None = None) -> None:
        self.waiting.pop(pending.key, None)
        pending.done = True
        if error:
            self.failures[pending.key] = error


def _log_job(pending: PendingJob, news: str, level: int = logging.INFO) -> None:
    log.log(level, f"{pending.job.label} {news}", extra={"network": pending.key})
