"""Messages on standard error, clear of the progress bars."""

import logging
import sys

from hatchrun.utils.bars import Bar


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        Bar.write(record.getMessage(), file=sys.stderr)


def to_terminal() -> None:
    root = logging.getLogger("hatchrun")
    root.setLevel(logging.INFO)
    root.propagate = False
    root.handlers = [_Terminal(logging.INFO)]
