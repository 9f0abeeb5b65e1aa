"""The `hatchrun` command. Each subcommand imports what it needs, so that --help is instant."""

import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib import resources
from typing import NoReturn

from hatchrun import __version__
from hatchrun.utils.errors import HatchrunError, is_out_of_memory

COMMANDS = ("predict", "evaluate", "calibrate", "explain", "pick", "export", "report", "store")
GC_THRESHOLD = 10_000  # new objects between two collections


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _interrupt)
    # Threads that spin while they wait stall each other whenever something else takes a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # As in UTF-8 mode: class names and paths print the same in any locale.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    # Importing PyTorch makes many objects that live for ever. Looking for garbage among them
    # again and again would slow the start.
    gc.set_threshold(GC_THRESHOLD)
    finished: list[int] = []
    atexit.register(_exit_at_once, finished)  # before any library's handler, so that it runs last
    finished.append(run(sys.argv[1:]))
    sys.exit(finished[0])


def _exit_at_once(finished: list[int]) -> None:
    """Skip Python's freeing of every object, which takes over a second once PyTorch is loaded.

    The user's code may rely on that clean-up, for example to flush a file that it left open. So the
    exit is normal if any user code was loaded.
    """
    user_code = sys.modules.get("hatchrun.utils.user_code")
    if finished and not (user_code and user_code.LOADED):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(finished[0])


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    name, rest = "train", arguments
    if arguments and arguments[0] in COMMANDS:
        name, rest = arguments[0], arguments[1:]
    elif {"-h", "--help", "help"} & set(arguments):
        print((resources.files(__package__) / "help.txt").read_text(encoding="utf-8"), end="")
        return 0
    elif "--version" in arguments:
        print(f"hatchrun {__version__}")
        return 0
    try:
        importlib.import_module("hatchrun.cli.logs").to_terminal()
        return importlib.import_module(f"hatchrun.cli.{name}").main(rest)
    except KeyboardInterrupt as stop:
        print("\nStopped. The same command carries on from here.", file=sys.stderr)
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HatchrunError, OSError, MemoryError, RuntimeError) as error:
        print(f"hatchrun: {_explain(error)}", file=sys.stderr)
        return 1


def _explain(error: Exception) -> str:
    if isinstance(error, HatchrunError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Close other programs, or lower task.image_size or the widths."
    if isinstance(error, OSError):
        return f"{error}. Fix that and repeat the command; nothing that was finished is lost."
    raise error


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)
