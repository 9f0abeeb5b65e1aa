"""Run a DeviceWorker in this process, or in a process of its own."""

import logging
import multiprocessing
import sys
from collections.abc import Collection
from contextlib import suppress
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

import torch

from hatchrun.train.job import JobRequest
from hatchrun.train.parallel.device_worker import DeviceWorker, JobStatus
from hatchrun.train.problem import Problem
from hatchrun.utils import processes
from hatchrun.utils.errors import warn_once
from hatchrun.utils.machine import free_memory, retain_freed_memory

log = logging.getLogger("hatchrun")


class Worker:
    """Trains in the caller's process, when its statuses are asked for."""

    connection: Connection | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._device_worker = DeviceWorker(device)
        self._requests: list[JobRequest] = []

    def run_slice(self, requests: list[JobRequest]) -> None:
        self._requests = requests

    def statuses(self) -> list[JobStatus]:
        return self._device_worker.run_slice(self._requests)

    def close(self) -> None:
        self._device_worker.trainers.clear()


class ProcessWorker(Worker):
    """Trains in another process.

    The process starts when the first jobs arrive, so that a fork inherits them without a copy.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run_slice(self, requests: list[JobRequest]) -> None:
        inherited = None
        if self.connection is None:
            method = processes.start_method()
            inherited = requests if method == "fork" else None
            # The worker is not a daemon, since a daemon could not start a Dataset's readers.
            self._process, self.connection = processes.start(method, _serve, self.device, inherited)
        if inherited is None:
            pickled = ForkingPickler.dumps(requests)  # an error in this must not be suppressed
            with suppress(OSError):  # if the process has died, `statuses` reports it
                self.connection.send_bytes(pickled)

    def statuses(self) -> list[JobStatus]:
        """Raises ChildProcessError if the process has died."""
        assert self.connection
        try:
            statuses, messages = self.connection.recv()
        except (EOFError, OSError) as error:
            self._process.join()
            raise ChildProcessError(f"exit code {self._process.exitcode}") from error
        for level, message in messages:
            if level == logging.WARNING:  # every worker may send the same warning
                warn_once(log, message)
            else:
                log.log(level, message)
        return statuses

    def close(self) -> None:
        if self.connection:
            self._process.kill()
            self._process.join()
            self.connection.close()


def workers_can_train(problems: Collection[Problem], count: int) -> bool:
    """Whether `count` worker processes can train these problems.

    Unless the workers are forked, each needs a copy of the model and the data, which must fit in
    memory and behave like the original.
    """
    if multiprocessing.current_process().daemon:  # a daemon may not start processes
        return False
    if processes.start_method() == "fork":
        return True
    if any(count * problem.copied_bytes() > free_memory() for problem in problems):
        reason = "cannot be pickled, or is too large to copy"
    elif not all(processes.is_the_same_elsewhere(problem.trial) for problem in problems):
        reason = "fails or gives other values in a new process"
    else:
        return True
    warn_once(log, f"Training in one process, which is slower: the model or the data {reason}.")
    return False


def _serve(connection: Connection, device: torch.device, requests: list[JobRequest] | None) -> None:
    retain_freed_memory()
    worker, unsent = DeviceWorker(device), BufferingHandler(sys.maxsize)
    log.handlers, log.propagate = [unsent], False  # the parent tells the user
    requests = connection.recv() if requests is None else requests
    while True:
        statuses = worker.run_slice(requests)
        connection.send((statuses, [(x.levelno, x.getMessage()) for x in unsent.buffer]))
        unsent.flush()
        requests = connection.recv()
