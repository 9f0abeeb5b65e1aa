"""Run a DeviceWorker in this process, or in a process of its own."""

import logging
import multiprocessing
import os
import signal
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch

from hatchrun.train.job import JobRequest
from hatchrun.train.parallel.device_worker import DeviceWorker, JobStatus
from hatchrun.utils.errors import warn_once
from hatchrun.utils.machine import keep_freed_memory

log = logging.getLogger("hatchrun")

ENVIRONMENT = {
    # Threads that spin while they wait stall each other whenever something else takes a core.
    "GOMP_SPINCOUNT": "10000",
    "PYTHONSAFEPATH": "1",  # nothing is imported from the working folder while Python starts
}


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
    """Its process starts with its first jobs, which a fork then inherits without a copy."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device, self._threads = device, threads
        self._process: Any = None

    def run_slice(self, requests: list[JobRequest]) -> None:
        inherited = self.connection is None and self._start(requests)
        assert self.connection
        if not inherited:
            pickled = ForkingPickler.dumps(requests)  # an error in this must not be suppressed
            with suppress(OSError):  # if it has died, `statuses` says so
                self.connection.send_bytes(pickled)

    def _start(self, requests: list[JobRequest]) -> bool:
        """True if the process has inherited the requests."""
        context = self._context()
        method = context.get_start_method()
        self.connection, theirs = context.Pipe()
        # Large arguments would block `start` for ever if the process died before it read them.
        first = requests if method == "fork" else None
        arguments = theirs, self.device, first, method, sys.path, dict(os.environ)
        # No daemon, since that could not start a Dataset's readers. It ends with its parent anyway.
        self._process = context.Process(target=_serve, args=arguments)
        with _starting_worker():
            self._process.start()
        theirs.close()
        return method == "fork"

    def statuses(self) -> list[JobStatus]:
        """Raises ChildProcessError if the process has died."""
        assert self.connection
        try:
            statuses, messages = self.connection.recv()
        except (EOFError, OSError) as error:
            self._process.join()
            raise ChildProcessError(f"exit code {self._process.exitcode}") from error
        for level, message in messages:
            if level == logging.WARNING:  # every worker may have the same one
                warn_once(log, message)
            else:
                log.log(level, message)
        return statuses

    def close(self) -> None:
        if self.connection and self._process.pid:
            self._process.kill()
            self._process.join()
            self.connection.close()

    def _context(self) -> Any:
        if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn":
            return multiprocessing.get_context("spawn")
        if self._threads == 1 and not torch.cuda.is_available() and not _autograd_has_threads():
            return multiprocessing.get_context("fork")
        # The threads of OpenMP, autograd and a GPU do not survive a fork. A server that has started
        # none imports PyTorch once for all workers.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        return context


def _autograd_has_threads() -> bool:
    """Even without a GPU it can, as after the caller has trained with `torch.compile`."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # a thread may end meanwhile
            if name.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


@contextmanager
def _starting_worker() -> Iterator[None]:
    """Keep a spawned worker from running the user's script again: cloudpickle brings its parts.

    Nor may a file of theirs, such as `random.py`, replace a standard module while it starts.
    """
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    stand_in = types.ModuleType("__main__")
    stand_in.__dict__.update(vars(main), __spec__=None, __file__=None)
    path, added = sys.path, {name: x for name, x in ENVIRONMENT.items() if name not in os.environ}
    sys.modules["__main__"], sys.path = stand_in, [sysconfig.get_path("stdlib"), *path]
    os.environ.update(added)
    try:
        yield
    finally:
        sys.modules["__main__"], sys.path = main, path
        multiprocessing.set_start_method(method, force=True)  # spawning fixes it, if it was unset
        for name in added:
            del os.environ[name]


def _serve(
    connection: Connection,
    device: torch.device,
    requests: list[JobRequest] | None,
    start_method: str,
    path: list[str],
    environment: dict[str, str],
) -> None:
    sys.path = path  # with the next two lines, as it was before `_starting_worker`
    os.environ.clear()
    os.environ.update(environment)
    if start_method != "spawn":  # for the readers
        multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    # Ctrl-C and Slurm's warning reach every process. They are the parent's to act on.
    for name in ("SIGINT", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    keep_freed_memory()
    worker, unsent = DeviceWorker(device), BufferingHandler(sys.maxsize)
    log.handlers, log.propagate = [unsent], False  # the parent tells the user
    with suppress(EOFError, ConnectionError):
        requests = connection.recv() if requests is None else requests
        while True:
            statuses = worker.run_slice(requests)
            connection.send((statuses, [(x.levelno, x.getMessage()) for x in unsent.buffer]))
            unsent.flush()
            requests = connection.recv()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
