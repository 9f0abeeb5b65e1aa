"""Progress bars that start no thread or process, so that workers can still be forked."""

import threading
from typing import Any

from tqdm import tqdm


class Bar(tqdm):
    """A tqdm bar that by default shows only at a terminal, and disappears when it is done."""

    monitor_interval = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # With `miniters=1`, a bar whose steps slow down needs no monitor thread to redraw it.
        options = {"leave": False, "disable": None, "miniters": 1} | options
        super().__init__(*arguments, **options)


Bar.set_lock(threading.RLock())
