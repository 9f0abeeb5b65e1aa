"""Decides which networks train when, so that no core or GPU waits while there is work."""

import logging
import multiprocessing
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import safetensors.torch
import torch

from hatchrun import machine
from hatchrun.store import Shelf, read_or_discard
from hatchrun.train.host import Report, borrowed_process
from hatchrun.train.job import Execution, Job, Order
from hatchrun.train.progress import Progress, Ticket
from hatchrun.train.workers import ProcessWorker, Worker

log = logging.getLogger(__name__)

STREAMS = 8  # networks that share one GPU
WORTH_A_PROCESS = 2e9  # multiply-adds; less is done before a worker would have started
POLL = 0.2  # seconds between looks at networks that another command is training


@dataclass(eq=False)
class Seat:
    """A worker and its networks: one on a CPU, several on a GPU."""

    worker: Worker
    tickets: dict[str, Ticket] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    busy: bool = False


def train(
    jobs: Sequence[Job],
    shelf: Shelf,
    devices: list[torch.device],
    *,
    spare: Sequence[Job] = (),
    workers: int | None = None,
    compiled: bool | None = None,
    quiet: bool = False,
) -> dict[str, str]:
    """Train the jobs that `shelf` lacks. Return why each one that failed did, by key.

    `spare` jobs are taken up only while another command holds all those that could start.
    """
    tickets = {
        job.network.key: Ticket(job, job.execution(devices[0], compiled), wanted)
        for wanted, group in ((False, spare), (True, jobs))
        for job in group
        if shelf.record(job.network) is None
    }
    if not any(ticket.wanted for ticket in tickets.values()):
        return {}
    scheduler = Scheduler(tickets, shelf, devices, workers)
    with borrowed_process(), Progress(list(tickets.values()), scheduler.lanes, quiet) as progress:
        try:
            while scheduler.advance():
                progress.show()
        finally:
            scheduler.close()
    return scheduler.failures


class Scheduler:
    def __init__(
        self,
        tickets: dict[str, Ticket],
        shelf: Shelf,
        devices: list[torch.device],
        workers: int | None,
    ) -> None:
        self.shelf, self.devices = shelf, devices
        self.waiting = dict(tickets)
        self.failures: dict[str, str] = {}
        self.seats: list[Seat] = []
        self.gpu = devices[0].type == "cuda"
        self.lanes = len(devices) if self.gpu else machine.cores()
        work = sum(ticket.work for ticket in tickets.values())
        alone = len(devices) == 1 if self.gpu else work < WORTH_A_PROCESS
        self.inline = alone or multiprocessing.current_process().daemon
        # With up to twice as many under way as there are cores, the last few can take turns.
        self.limit = workers or (STREAMS * self.lanes if self.gpu else 2 * self.lanes - 1)
        if not self.gpu:
            self.limit = 1 if self.inline else self.limit
            self.lanes = min(self.lanes, self.limit)
        self.memory = float("inf") if self.gpu else 0.8 * machine.free_memory()
        for ticket in tickets.values():
            for ancestor in ticket.job.network.lineage[:-1]:
                if ancestor.key in tickets:
                    ticket.after.append(tickets[ancestor.key])
                    tickets[ancestor.key].heirs_work += ticket.work

    def advance(self) -> bool:
        """Start what can start, hand out turns and hear from a worker. False once all is done."""
        if self._admit():
            return True
        if not self._running():
            if not any(ticket.wanted for ticket in self.waiting.values()):
                return False
            time.sleep(POLL)
            return True
        self._give_turns()
        busy = [seat for seat in self.seats if seat.busy]
        pipes = [seat.worker.connection for seat in busy if seat.worker.connection]
        ready = wait(pipes, POLL) if pipes else []
        for seat in busy:
            if seat.worker.connection is None or seat.worker.connection in ready:
                self._hear(seat)
        return True

    def close(self) -> None:
        for seat in self.seats:
            seat.worker.close()
            for key in seat.tickets:
                self.shelf.release(key)

    def _running(self) -> list[Ticket]:
        return [ticket for seat in self.seats for ticket in seat.tickets.values()]

    def _admit(self) -> bool:
        """Start the networks that there is room for. True if a second look may find more."""
        for ticket in list(self.waiting.values()):
            if failed := [each for each in ticket.after if each.key in self.failures]:
                self._settle(ticket, self.failures[failed[0].key])
        ready = [t for t in self.waiting.values() if all(each.over for each in t.after)]
        to_come = sum(ticket.threads for ticket in ready if ticket.wanted)
        for ticket in sorted(ready, key=lambda t: (not t.wanted, t.urgency)):
            if not self._has_room(ticket, to_come):
                break
            to_come -= ticket.threads
            if not self.shelf.claim(ticket.key):
                if ticket.wanted and not ticket.announced:
                    ticket.announced = True
                    _tell(ticket, "is being trained by another command")
            elif self.shelf.record(ticket.job.network):  # another command has trained it
                self.shelf.release(ticket.key)
                self._settle(ticket)
                return True
            else:
                self._seat(ticket)
        return False

    def _has_room(self, ticket: Ticket, to_come: int) -> bool:
        running = self._running()
        if not ticket.wanted:
            return not running and any(each.wanted for each in self.waiting.values())
        if not running:
            return True
        needed = sum(each.job.memory for each in [*running, ticket])
        if len(running) >= self.limit or needed > self.memory:
            return False
        # Taking turns costs memory and cache, so it is kept for the end, where it evens the load.
        in_use = sum(each.threads for each in running)
        return self.gpu or in_use < self.lanes or in_use + to_come < 2 * self.lanes

    def _seat(self, ticket: Ticket) -> None:
        network = ticket.job.network
        checkpoint = self.shelf.checkpoint(network)
        # Before a worker is chosen, since one that was forked cannot have more threads.
        if saved := checkpoint and read_or_discard(checkpoint):
            ticket.execution = ticket.execution.resuming(Execution(**saved[1]["execution"]))
        seat = self._free_seat(ticket)
        seat.tickets[ticket.key] = self.waiting.pop(ticket.key)
        ticket.running = True
        parent = (
            safetensors.torch.save(self.shelf.weights(network.parent)) if network.parent else None
        )
        seat.orders.append(Order(ticket.job, ticket.execution, parent, checkpoint))
        _tell(ticket, "resumes" if saved else "starts", logging.DEBUG)

    def _free_seat(self, ticket: Ticket) -> Seat:
        unused = [d for d in self.devices if all(seat.worker.device != d for seat in self.seats)]
        if self.gpu and (self.seats if self.inline else not unused):
            return min(self.seats, key=lambda seat: len(seat.tickets))
        device = (unused or self.devices)[0]
        worker = Worker(device) if self.inline else ProcessWorker(device, ticket.threads)
        self.seats.append(Seat(worker))
        return self.seats[-1]

    def _give_turns(self) -> None:
        """The network with the most left goes first, so that all finish together."""
        idle = [seat for seat in self.seats if seat.tickets and not seat.busy]
        for seat in sorted(idle, key=lambda seat: min(t.urgency for t in seat.tickets.values())):
            held = [s for s in self.seats if s.busy]
            threads = sum(t.threads for s in [*held, seat] for t in s.tickets.values())
            if held and not self.gpu and threads > self.lanes:
                return
            orders, seat.orders, seat.busy = seat.orders, [], True
            seat.worker.give_turn(orders)

    def _hear(self, seat: Seat) -> None:
        seat.busy, dead = False, False
        try:
            reports = seat.worker.reports()
        except ChildProcessError as error:
            message = f"Its worker died ({error}), perhaps for lack of memory."
            reports, dead = [Report(key, error=message, starved=True) for key in seat.tickets], True
        crowd = len(self._running())
        for report in reports:
            ticket = seat.tickets[report.key]
            if report.error is None:
                ticket.note(report.step, report.seconds)
            if report.result:
                weights, record = report.result
                tensors = safetensors.torch.load(weights)
                self.shelf.put(ticket.job.network, tensors, record, ticket.job.label)
                _tell(ticket, f"trained in {record.seconds:.1f} s", logging.DEBUG)
            if report.result or report.error:
                del seat.tickets[report.key]
                self.shelf.release(report.key)
                self._end(ticket, report, crowd)
        if dead or not (self.gpu or seat.tickets):
            seat.worker.close()
            self.seats.remove(seat)

    def _end(self, ticket: Ticket, report: Report, crowd: int) -> None:
        ticket.running = False
        if report.starved and not ticket.starved_alone:
            ticket.starved_alone = self.limit == 1
            self.limit = max(1, min(self.limit, crowd - 1))
            self.waiting[ticket.key] = ticket
            _tell(ticket, f"will be tried again, {self.limit} at a time. {report.error}")
        else:
            self._settle(ticket, report.error and f"{ticket.job.label}: {report.error}")

    def _settle(self, ticket: Ticket, error: str | None = None) -> None:
        self.waiting.pop(ticket.key, None)
        ticket.over = True
        if error:
            self.failures[ticket.key] = error


def _tell(ticket: Ticket, news: str, level: int = logging.INFO) -> None:
    log.log(level, f"{ticket.job.label} {news}", extra={"network": ticket.key})
