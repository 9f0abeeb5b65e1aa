"""Processes that read a Dataset's batches ahead, so that a GPU does not wait for them.

A DataLoader's workers would serve one network for one epoch, and each new worker would get another
copy of the Dataset. These readers start once, and serve every network that trains on it.
"""

import logging
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any

from hatchrun.utils import pickling, processes
from hatchrun.utils.errors import warn_once
from hatchrun.utils.machine import cores, free_memory

log = logging.getLogger(__name__)

MAX_READERS = 4
AHEAD = 2  # batches that each reader prepares for each network


class Readers:
    """Calls `read` in other processes, which end when this object is no longer used."""

    def __init__(self, read: Callable[..., Any], example: tuple[Any, ...]) -> None:
        """`example` holds arguments with which to try `read` in another process first."""
        self.read = read
        copies_that_fit = int(free_memory() / 2 / pickling.pickled_size(read))
        count = min(MAX_READERS, cores(), copies_that_fit)
        if multiprocessing.current_process().daemon:  # a daemon may not start processes
            count = 0
        elif not count:
            _warn("it cannot be pickled, or is too large to copy")
        elif not processes.is_the_same_elsewhere(pickling.Portable(read, *example)):
            count = 0
            _warn("it fails or gives other samples in a new process")
        self._readers = [_Reader() for _ in range(count)]
        pickled = pickling.dumps(read) if count else b""
        for reader in self._readers:
            with suppress(OSError):
                reader.connection.send_bytes(pickled)

    def map(self, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """What `read` returns for each tuple of arguments, in order."""
        if not self._readers:
            yield from (self.read(*arguments) for arguments in calls)
            return
        asked: deque[tuple[_Reader, Future[Any], tuple[Any, ...]]] = deque()
        for reader, arguments in zip(cycle(self._readers), calls):
            asked.append((reader, reader.ask(arguments), arguments))
            if len(asked) > AHEAD * len(self._readers):
                yield self._result(*asked.popleft())
        while asked:
            yield self._result(*asked.popleft())

    def _result(self, reader: _Reader, answer: Future[Any], arguments: tuple[Any, ...]) -> Any:
        if (batch := reader.wait_for(answer)) is None:
            batch = self.read(*arguments)  # this raises if the Dataset itself is at fault
            _warn("it fails in other processes")
        return batch


class _Reader:
    """One reader process. It answers requests in order, and with None once it has failed."""

    def __init__(self) -> None:
        _, self.connection = processes.start(processes.start_method(), _serve, daemon=True)
        self._unanswered: deque[Future[Any]] = deque()

    def ask(self, arguments: tuple[Any, ...]) -> Future[Any]:
        self._unanswered.append(Future())
        with suppress(OSError):
            self.connection.send(arguments)
        return self._unanswered[-1]

    def wait_for(self, answer: Future[Any]) -> Any:
        while not answer.done():  # other networks' batches may come first
            batch = None
            with suppress(EOFError, OSError):
                batch = self.connection.recv()
            self._unanswered.popleft().set_result(batch)
        return answer.result()


def _serve(connection: Connection) -> None:
    with suppress(Exception):  # the parent then reads the batch itself, and sees any error
        read = connection.recv()
        while True:
            connection.send(read(*connection.recv()))


def _warn(reason: str) -> None:
    warn_once(log, f"The Dataset is read between training steps, which is slower: {reason}.")
