"""Starting other processes, from a script without a main guard or from a notebook too."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import sysconfig
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

ENVIRONMENT = {
    # Threads that spin while they wait stall each other whenever something else takes a core.
    "GOMP_SPINCOUNT": "10000",
    "PYTHONSAFEPATH": "1",  # nothing is imported from the working folder while Python starts
}
SLOW_IMPORTS = ("torchvision", "timm")  # the fork server imports these once, if they are in use
OMP_PAUSE_HARD = 2  # from omp.h


def start_method() -> str:
    """The quickest way to start a process that is safe now.

    A fork is instant and shares this process's memory. But it copies only the calling thread, so a
    lock that another thread holds would stay locked. CUDA and autograd's threads do not survive a
    fork either.
    """
    if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn":
        return "spawn"
    if threading.active_count() > 1 or torch.cuda.is_available() or _autograd_has_threads():
        return "forkserver"
    return "fork"


def start(
    method: str, serve: Callable[..., None], *arguments: Any, daemon: bool = False
) -> tuple[BaseProcess, Connection]:
    """Run `serve(connection, *arguments)` in a new process, which ends with this one.

    Unless the method is "fork", the arguments must be small. Large ones would block this call for
    ever if the process died before it read them.
    """
    context: Any = multiprocessing.get_context(method)
    if method == "forkserver":
        in_use = [name for name in SLOW_IMPORTS if name in sys.modules]
        context.set_forkserver_preload([serve.__module__, *in_use])
    ours, theirs = context.Pipe()
    arguments = sys.path, dict(os.environ), serve, theirs, *arguments
    process = context.Process(target=_run, args=arguments, daemon=daemon)
    with _ready_to_fork() if method == "fork" else _without_users_code():
        process.start()
    theirs.close()
    return process, ours


def is_the_same_elsewhere(compute: Callable[[], Any]) -> bool:
    """Whether a new process gets the same tensors from `compute` as this one does.

    A process that is not forked imports every module afresh, so it misses any change that the user
    has made to a module since importing it. If `compute` gives different results on two calls here,
    it only has to run without error there.
    """
    if (method := start_method()) == "fork":
        return True
    process, connection = start(method, _send_result, daemon=True)
    try:
        connection.send(compute)
        there = pickle.loads(connection.recv_bytes())
    except EOFError, OSError:
        return False
    finally:
        process.kill()
        process.join()
        connection.close()
    here = compute()
    return _are_close(here, there) or not _are_close(here, compute())


def _send_result(connection: Connection) -> None:
    with suppress(Exception):  # the parent sees the connection close
        connection.send_bytes(pickle.dumps(connection.recv()()))


def _are_close(first: Any, second: Any) -> bool:
    ours, theirs = ([x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (first, second))
    try:
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
    except AssertionError:
        return False
    return True


def _autograd_has_threads() -> bool:
    """Whether autograd has started threads.

    That can happen even without a GPU, for example after training with `torch.compile`.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # a thread may end meanwhile
            if name.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


@contextmanager
def _ready_to_fork() -> Iterator[None]:
    """End OpenMP's idle threads, or a forked child would wait for them for ever.

    They restart on demand.
    """
    with suppress(AttributeError):  # a PyTorch without OpenMP has no such function
        ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_HARD)
    with warnings.catch_warnings():
        # Python warns about forking with threads, because PyTorch has a second idle thread pool
        # that cannot be ended. That is safe: PyTorch replaces the pool in a forked child.
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
        yield


@contextmanager
def _without_users_code() -> Iterator[None]:
    """Stop a new Python process from running the user's code while it starts.

    It must not run the user's script again; cloudpickle sends what is needed from it. And a user's
    file such as `random.py` must not shadow a standard module.
    """
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    stand_in = types.ModuleType("__main__")
    vars(stand_in).update(vars(main), __spec__=None)
    vars(stand_in).pop("__file__", None)
    path, added = sys.path, {name: x for name, x in ENVIRONMENT.items() if name not in os.environ}
    sys.modules["__main__"], sys.path = stand_in, [sysconfig.get_path("stdlib"), *path]
    os.environ.update(added)
    try:
        yield
    finally:
        sys.modules["__main__"], sys.path = main, path
        # Spawning sets the start method if it was unset, so undo that.
        multiprocessing.set_start_method(method, force=True)
        for name in added:
            del os.environ[name]


def _run(
    path: list[str], environment: dict[str, str], serve: Callable[..., None], *arguments: Any
) -> None:
    sys.path = path  # this and the next two lines undo `_without_users_code`
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    # Ctrl-C and Slurm's time-limit warning reach every process, but only the parent should act on
    # them.
    for name in ("SIGINT", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent has closed its end
        serve(*arguments)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
